"""Reading a topology from the output of `lscpu -p` or `lscpu -e`, with any columns."""

import codecs
import re
from collections.abc import Iterator
from typing import Final

from ..cpumanager.cpuset import MAX_ID
from ..cpumanager.topology import MAX_NODES, Cpu, Topology, TopologyError
from .core_kinds import slow_by_threads

_DEFAULT_COLUMNS: Final = ["cpu", "core", "socket", "node", "", "l1d", "l1i", "l2", "l3"]
_LIMITS: Final = {"cpu": MAX_ID, "node": MAX_NODES - 1}
_ADVICE: Final = "expected the output of `lscpu -p` or `lscpu -e`"
_NUMBER = re.compile(r"[0-9]{1,10}")

Row = dict[str, str]
"""The cells that have a value, by lower-case column name."""


def parse_lscpu(data: bytes, source: str) -> Topology:
    try:
        rows = dict(_rows(_decode(data)))
        topology = Topology(_cpus(rows))
    except TopologyError as error:
        raise TopologyError(f"{source}: {error}") from None
    return Topology(topology.cpus.values(), slow=slow_by_threads(list(topology.cores.values())))


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = "utf-8-sig"
    # Only ASCII matters, so dropping NULs also reads UTF-16 that has no byte-order mark.
    return data.decode(encoding, errors="replace").replace("\0", "")


def _rows(text: str) -> Iterator[tuple[int, Row]]:
    columns: list[str] | None = None
    comment = ""
    for number, raw in enumerate(text.splitlines(), start=1):
        line = raw.strip().lower()
        if line.startswith("#"):
            if _is_header(line[1:]) or not _is_header(comment):
                comment = line[1:]
        elif columns is None and _is_header(line):
            columns = _split(line)
        elif line:
            columns = columns or _implied_columns(comment, line, number)
            yield number, _row(columns, _split(line), number)
    if columns is None:
        raise TopologyError(f"no CPUs are listed; {_ADVICE}")


def _split(line: str) -> list[str]:
    return [cell.strip().strip('"') for cell in line.split(",")] if _is_csv(line) else line.split()


def _is_csv(line: str) -> bool:
    # A table can hold commas too, as decimal marks, but never in its first cell.
    return "," in line.strip().split(" ", 1)[0].split("\t", 1)[0]


def _is_header(line: str) -> bool:
    cells = _split(line)
    return "cpu" in cells and all(re.fullmatch(r"[a-z0-9:%-]*", cell) for cell in cells)


def _implied_columns(comment: str, line: str, number: int) -> list[str]:
    """Find the columns in the comment above the first row; failing that, assume the default."""
    if _is_header(comment):
        return _split(comment)
    if {"core", "socket", "node"} & set(_split(comment)):
        raise TopologyError("there is no CPU column; add it, as in `lscpu -p=CPU,CORE,SOCKET,NODE`")
    cells = _split(line)
    if len(cells) < 4 or any(cells[4:5]) or not _NUMBER.fullmatch(cells[0]):
        raise TopologyError(f"line {number}: no header names a CPU column; {_ADVICE}")
    return (_DEFAULT_COLUMNS + [""] * len(cells))[: len(cells)]


def _row(columns: list[str], cells: list[str], number: int) -> Row:
    if "modelname" in columns and len(cells) > len(columns):  # A name has spaces in it.
        start = columns.index("modelname")
        del cells[start : start + len(cells) - len(columns)]
    row = {
        name: value
        for column, cell in zip(columns, cells, strict=False)
        for name, value in zip(column.split(":"), cell.split(":"), strict=False)
        if value not in ("", "-")
    }
    # An offline CPU has no caches, and lscpu may leave their cells out.
    if len(cells) > len(columns) or (len(cells) < len(columns) and ("core" in row or cells[-1])):
        raise TopologyError(f"line {number}: {len(cells)} cells under {len(columns)} columns")
    return row


def _cpus(rows: dict[int, Row]) -> Iterator[Cpu]:
    # Without an ONLINE column, an offline CPU shows by having no place.
    place = {"core", "socket", "l1d"} & {name for row in rows.values() for name in row}
    cores: dict[object, int] = {}
    seen: set[int] = set()
    for number, row in rows.items():
        cpu = _number(row, "cpu", number)
        if cpu is None:
            raise TopologyError(f"line {number}: the CPU column is empty")
        if cpu in seen:
            raise TopologyError(f"line {number}: CPU {cpu} is listed twice")
        seen.add(cpu)
        if row.get("online") in ("n", "no") or (place and not place & row.keys()):
            continue
        core = _number(row, "core" if "core" in row else "l1d", number)
        # On Arm, lscpu numbers each kind of core from 0. True siblings share their L2 cache.
        identity = cpu if core is None else (core, row.get("l2"))
        yield Cpu(
            id=cpu,
            core=cores.setdefault(identity, cpu),
            socket=_number(row, "socket", number) or 0,
            node=_number(row, "node", number),
            l3=_number(row, "l3", number),
        )


def _number(row: Row, column: str, line: int) -> int | None:
    text = row.get(column)
    if text is None or (text == "-1" and column != "cpu"):
        return None
    limit = _LIMITS.get(column, 2**32)
    if not _NUMBER.fullmatch(text) or int(text) > limit:
        raise TopologyError(
            f"line {line}: {column.upper()} is {text[:40]!r}, not a number from 0 to {limit}"
        )
    return int(text)
