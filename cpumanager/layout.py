"""A topology as plain bit masks, worked out once, and the orders in which allocators walk it.

The allocators use bare integers for sets of CPUs, because they sit on every admission's path.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Final

from .cpuset import CpuSet


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def lowest_bits(mask: int, count: int) -> int:
    """Keep the lowest `count` members, a run at a time."""
    rest = mask
    while count and rest:
        first = rest & -rest
        run = rest & (first << count) - first
        rest ^= run
        count -= run.bit_count()
    return mask ^ rest


def ranked(units: Iterable[int], candidates: int) -> list[int]:
    """Order the units that have candidates: fewest first, and otherwise as given."""
    found = [unit for unit in units if unit & candidates]
    if len(found) > 1:
        found.sort(key=lambda unit: (unit & candidates).bit_count())
    return found


def touched(units: Iterable[int], cpus: int) -> int:
    """Widen `cpus` to the units that they are in. Units of one kind never overlap."""
    return sum([unit for unit in units if unit & cpus])


class Layout:
    """Each list of units is in order of id.

    Sockets and NUMA nodes nest either way round: the kind of which there are fewer is outer.
    """

    def __init__(
        self,
        *,
        cores: Mapping[int, CpuSet],
        caches: Mapping[int, CpuSet],
        l3_caches: Mapping[int, CpuSet],
        nodes: Mapping[int, CpuSet],
        sockets: Mapping[int, CpuSet],
        slow: CpuSet,
    ) -> None:
        self.caches: Final = [cpus.mask for cpus in caches.values()]
        self.nodes: Final = [cpus.mask for cpus in nodes.values()]
        self.node_ids: Final = list(nodes)
        sizes = sorted((len(cpus) for cpus in nodes.values()), reverse=True)
        self._capacities = list(accumulate(sizes))
        self.sockets: Final = [cpus.mask for cpus in sockets.values()]
        self.online: Final = sum(self.sockets)
        self.slow: Final = slow.mask
        self.core_of: Final = {cpu: core.mask for core in cores.values() for cpu in core}
        self.threads: Final = len(self.core_of) // len(cores)

        self.nodes_are_outer: Final = len(sockets) >= len(nodes)
        self.outer: Final = self.nodes if self.nodes_are_outer else self.sockets
        self.inner: Final = self.sockets if self.nodes_are_outer else self.nodes
        self.smallest_outer: Final = min(unit.bit_count() for unit in self.outer)
        self.smallest_inner: Final = min(unit.bit_count() for unit in self.inner)
        self.smallest_cache: Final = min(unit.bit_count() for unit in self.caches)
        self._inner_in = {o: [i for i in self.inner if i & o] for o in self.outer}
        self._cell_of = {
            cpu: (outer, inner)
            for outer, inners in self._inner_in.items()
            for inner in inners
            for cpu in CpuSet(outer & inner)
        }
        self.caches_in: Final = {n: [c for c in self.caches if c & n] for n in self.nodes}

        l3s = [cpus.mask for cpus in l3_caches.values()]
        l3s_within_nodes = [l3 & node for l3 in l3s for node in self.nodes if l3 & node]
        self.domains: Final[list[list[int]]] = []
        """The kinds of neighbourhood wider than a core, from the narrowest to the machine."""
        for units in (l3s_within_nodes, self.inner, self.outer, [self.online]):
            if units and units not in self.domains:
                self.domains.append(units)

        by_width: dict[int, int] = {}
        # Cores with one pattern of siblings can all be tested at once, by shifting.
        leaders_by_pattern: dict[int, int] = {}
        for leader, core in cores.items():
            by_width[len(core)] = by_width.get(len(core), 0) | core.mask
            pattern = core.mask >> leader
            leaders_by_pattern[pattern] = leaders_by_pattern.get(pattern, 0) | 1 << leader
        self.by_width: Final = dict(sorted(by_width.items()))
        """The CPUs of the cores with each number of threads, narrowest first."""
        self._leaders = sum(leaders_by_pattern.values())
        self.widest: Final = max(by_width)
        self._patterns = [
            (pattern, list(CpuSet(pattern)), leaders)
            for pattern, leaders in leaders_by_pattern.items()
        ]

    def fewest_nodes(self, count: int) -> int:
        """How many nodes `count` CPUs would need if all were free; every node, if too many."""
        return min(bisect_left(self._capacities, count) + 1, len(self.nodes))

    def whole_cores(self, cpus: int) -> int:
        """Narrow `cpus` to the cores that are wholly among them."""
        found = 0
        for pattern, offsets, leaders in self._patterns:
            for offset in offsets:
                leaders &= cpus >> offset
            found |= leaders * pattern
        return found

    def touched_cores(self, cpus: int) -> int:
        """Widen `cpus` to whole cores."""
        return self.online & ~self.whole_cores(self.online & ~cpus)

    def cores(self, cpus: int) -> Iterator[int]:
        """Yield the cores that make up `cpus`, which must be whole, in order of id."""
        while cpus:
            core = self.core_of[(cpus & -cpus).bit_length() - 1]
            yield core
            cpus ^= core

    def first_cores(self, cpus: int, count: int) -> int:
        """Keep the `count` cores of lowest id among `cpus`, which must be whole."""
        chosen = lowest_bits(cpus & self._leaders, count)
        found = 0
        for pattern, _, leaders in self._patterns:
            found |= (chosen & leaders) * pattern
        return found

    def nested(self, candidates: int) -> Iterable[tuple[int, int]]:
        """Give (outer, inner) pairs: outer units by rank, and within each its inner ones."""
        outer, inner = cell = self._cell_of[lowest(candidates)]
        if candidates & outer & inner == candidates:
            return (cell,)
        return (
            (outer, inner)
            for outer in ranked(self.outer, candidates)
            for inner in ranked(self._inner_in[outer], candidates)
        )

    def nested_units(self, units: list[int], candidates: int) -> Iterable[int]:
        """Give `self.nodes` or `self.sockets` in nested order."""
        if units is self.outer:
            return ranked(units, candidates)
        return dict.fromkeys([inner for _, inner in self.nested(candidates) if inner & candidates])
