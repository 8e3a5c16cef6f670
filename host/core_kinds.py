"""Telling a hybrid processor's slow cores from its fast ones, where nothing names them."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Final

from ..cpumanager.cpuset import NO_CPUS, CpuSet

_ANOTHER_KIND: Final = 0.85
"""Cores of one design differ by a few percent in their top speed; two designs, by far more."""


def slow_by_capacity(capacities: Mapping[int, int]) -> CpuSet:
    """Divide the CPUs at the widest gap between their capacities, if it is a wide one."""
    levels = sorted({capacity for capacity in capacities.values() if capacity > 0})
    ratio, below = min(((low / high, low) for low, high in pairwise(levels)), default=(1.0, 0))
    if ratio > _ANOTHER_KIND:
        return NO_CPUS
    return CpuSet.of(cpu for cpu, capacity in capacities.items() if capacity <= below)


def slow_by_threads(cores: Collection[CpuSet]) -> CpuSet:
    """Find the cores that have fewer threads than the widest, but not for an offline sibling.

    Siblings are numbered in a pattern, so an offline one leaves a gap just where the pattern puts
    it. Slow cores are numbered last, so a gap among them is only another slow core, offline.
    """
    online = CpuSet.union(cores).mask
    widest = max(map(len, cores))
    patterns = {core.mask >> min(core) for core in cores if len(core) == widest}

    def lost_a_sibling(core: CpuSet) -> bool:
        return any(
            (pattern << min(core) - offset) & online == core.mask
            for pattern in patterns
            for offset in CpuSet(pattern)
            if offset <= min(core)
        )

    narrow = sorted((core for core in cores if len(core) < widest), key=min)
    first = next((i for i, core in enumerate(narrow) if not lost_a_sibling(core)), len(narrow))
    return CpuSet.union(narrow[first:])
