"""What a machine has: CPUs, memory, huge pages and process ids."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from ..cpumanager.topology import Topology, TopologyError
from .kernel_files import numbered, read_number, read_text
from .lscpu import parse_lscpu
from .sysfs import read_sysfs

_LARGEST_LISTING: Final = 16 << 20


@dataclass(frozen=True, slots=True)
class Machine:
    """None stands for an amount that is unknown."""

    topology: Topology
    memory: int | None = None
    hugepages: Mapping[int, int] = field(default_factory=dict)
    """Total bytes, by page size in bytes."""
    pids: int | None = None


def read_machine(path: Path | None = None) -> Machine:
    """Read this machine, a file of lscpu output, or a folder that holds a copy of `sys/`."""
    root = Path("/") if path is None else path
    try:
        if not root.is_dir():
            return Machine(parse_lscpu(_read_listing(root), str(root)))
        if not (root / "sys").is_dir():
            raise TopologyError(f"{root}: this folder holds no sys/; name the one above sys/")
    except OSError as error:
        raise TopologyError(f"{root}: {error.strerror}") from None
    return Machine(read_sysfs(root / "sys"), _memory(root), _hugepages(root), _pids(root))


def _read_listing(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(_LARGEST_LISTING + 1)
    if len(data) > _LARGEST_LISTING:
        raise TopologyError(f"{path}: too large to be the output of lscpu")
    return data


def _memory(root: Path) -> int | None:
    nodes = numbered(root / "sys/devices/system/node", "node").values()
    return _mem_total(root / "proc") or sum(map(_mem_total, nodes)) or None


def _mem_total(folder: Path) -> int:
    match = re.search(r"MemTotal:\s*([0-9]{1,20}) kB", read_text(folder / "meminfo") or "")
    return int(match[1]) * 1024 if match else 0


def _hugepages(root: Path) -> dict[int, int]:
    sizes = numbered(root / "sys/kernel/mm/hugepages", "hugepages-", "kB")
    return {
        size * 1024: size * 1024 * (read_number(folder / "nr_hugepages") or 0)
        for size, folder in sizes.items()
    }


def _pids(root: Path) -> int | None:
    limits = (read_number(root / "proc/sys/kernel" / name) for name in ("pid_max", "threads-max"))
    return min(filter(None, limits), default=None)
