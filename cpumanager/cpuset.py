"""Sets of CPU or NUMA node ids, held as integer bit masks."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Final, final

from ..kube.errors import InputError

MAX_ID: Final = 65535
"""Eight times the kernel's largest NR_CPUS, and small enough that any mask is cheap."""

_RANGE = re.compile(r"\s*([0-9]{1,20})(?:-([0-9]{1,20}))?\s*")


class CpuSetError(InputError):
    """Text that is not a CPU list."""


@final
class CpuSet:
    """An immutable set of ids. It prints in the kernel's list format, such as `0-3,8`."""

    __slots__ = ("mask",)

    def __init__(self, mask: int = 0) -> None:
        self.mask: Final = mask

    @classmethod
    def of(cls, ids: Iterable[int]) -> "CpuSet":
        mask = 0
        for member in ids:
            if not 0 <= member <= MAX_ID:
                raise CpuSetError(f"id {member} is outside 0-{MAX_ID}")
            mask |= 1 << member
        return cls(mask)

    @classmethod
    def union(cls, sets: Iterable["CpuSet"]) -> "CpuSet":
        mask = 0
        for each in sets:
            mask |= each.mask
        return cls(mask)

    @classmethod
    def parse(cls, text: str) -> "CpuSet":
        """Read the list format. Blank text is the empty set."""
        mask = 0
        for part in text.split(",") if text.strip() else ():
            match = _RANGE.fullmatch(part)
            if match is None:
                raise _invalid(text, f"{part[:40]!r} is not a number or a range such as 0-3")
            first, last = int(match[1]), int(match[2] or match[1])
            if first > last:
                raise _invalid(text, f"the range {first}-{last} runs backwards")
            if last > MAX_ID:
                raise _invalid(text, f"{last} is above the highest id, {MAX_ID}")
            mask |= (2 << last) - (1 << first)
        return cls(mask)

    def __str__(self) -> str:
        return _as_list(self.mask)

    def __repr__(self) -> str:
        return f"CpuSet.parse('{self}')"

    def __iter__(self) -> Iterator[int]:
        rest = self.mask
        while rest:
            lowest = rest & -rest
            yield lowest.bit_length() - 1
            rest ^= lowest

    def __len__(self) -> int:
        return self.mask.bit_count()

    def __bool__(self) -> bool:
        return self.mask != 0

    def __contains__(self, member: int) -> bool:
        return member >= 0 and bool(self.mask >> member & 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CpuSet) and self.mask == other.mask

    def __hash__(self) -> int:
        return hash(self.mask)

    def __le__(self, other: "CpuSet") -> bool:
        return self.mask & ~other.mask == 0

    def __or__(self, other: "CpuSet") -> "CpuSet":
        return CpuSet(self.mask | other.mask)

    def __and__(self, other: "CpuSet") -> "CpuSet":
        return CpuSet(self.mask & other.mask)

    def __sub__(self, other: "CpuSet") -> "CpuSet":
        return CpuSet(self.mask & ~other.mask)


NO_CPUS: Final = CpuSet()


@lru_cache(maxsize=64)  # A new pool goes into the state file, the log and the reply.
def _as_list(rest: int) -> str:
    parts = []
    while rest:
        lowest = rest & -rest
        carried = rest + lowest  # The carry clears the lowest run and sets the bit above it.
        first, last = lowest.bit_length() - 1, (carried & -carried).bit_length() - 2
        parts.append(str(first) if first == last else f"{first}-{last}")
        rest &= carried
    return ",".join(parts)


def _invalid(text: str, cause: str) -> CpuSetError:
    return CpuSetError(f"invalid CPU list {text[:80]!r}: {cause}")
