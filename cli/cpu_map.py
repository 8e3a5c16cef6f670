"""The CPUs drawn by socket and NUMA node. A column is a core, and each cell is `CPU:HOLDER`."""

import itertools
import shutil
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Final, NamedTuple

import click

from ..proto.v1 import resource_manager_pb2 as api

_COLOURS: Final = ("cyan", "green", "yellow", "magenta", "blue", "red")
_INDENT: Final = "  "


class Mark(NamedTuple):
    """Stands for a holder. The letters alone tell holders apart; colour only helps."""

    letters: str
    colour: str | None = None
    dim: bool = False

    def paint(self, text: str) -> str:
        return click.style(text, fg=self.colour, bold=bool(self.colour), dim=self.dim)


SHARED: Final = Mark(".", dim=True)
RESERVED: Final = Mark("r")
ISOLATED: Final = Mark("i")


def pod_marks() -> Iterator[Mark]:
    """Yield A to Z, then AA, AB and so on."""
    names = (
        "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_uppercase, repeat=length)
    )
    return map(Mark, names, itertools.cycle(_COLOURS))


def draw_cpus(cpus: Iterable[api.Cpu], marks: Mapping[int, Mark] | None = None) -> Iterator[str]:
    """Without marks, cells hold only the CPU's id."""
    groups: dict[tuple[int, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    highest = 0
    for cpu in cpus:
        node = cpu.numa_node if cpu.HasField("numa_node") else -1
        groups[cpu.socket, node][cpu.core].append(cpu.id)
        highest = max(highest, cpu.id)
    digits = len(str(highest))
    letters = 0 if marks is None else 1 + max((len(m.letters) for m in marks.values()), default=1)

    def cell(cpu: int | None) -> str:
        if cpu is None:
            return " " * (digits + letters)
        if marks is None:
            return f"{cpu:>{digits}}"
        mark = marks.get(cpu, SHARED)
        return mark.paint(f"{cpu:>{digits}}:{mark.letters}") + " " * (
            letters - 1 - len(mark.letters)
        )

    room = max(1, (shutil.get_terminal_size().columns - len(_INDENT)) // (digits + letters + 1))
    for (socket, node), by_core in sorted(groups.items()):
        yield click.style(f"socket {socket}" + (f", node {node}" if node >= 0 else ""), bold=True)
        cores = list(by_core.values())
        bands = -(-len(cores) // room)
        per_band = -(-len(cores) // bands)
        for start in range(0, len(cores), per_band):
            threads = list(itertools.zip_longest(*cores[start : start + per_band]))
            if start and len(threads) > 1:
                yield ""
            for row in threads:
                yield (_INDENT + " ".join(map(cell, row))).rstrip()
