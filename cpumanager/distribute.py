"""`distribute-cpus-across-numa`: spread a request evenly over the fewest nodes that will do.

Each chosen node gives the same base share. The remainder is dealt round-robin, a group of CPUs at
a time, over a subset of them. The kubelet tries every set and subset, and keeps the first that
leaves the free CPUs most even. The total left is the same for all, so most even means the least
sum of squares, and that adds up node by node.
"""

from collections.abc import Sequence
from heapq import heapify, heapreplace
from itertools import cycle

from .cpuset import CpuSet
from .layout import Layout
from .packed import take_packed


def take_distributed(layout: Layout, candidates: int, count: int, group: int) -> int:
    """Choose `count` of the candidates, of which there must be enough, `group` at a time."""
    if count % group or count == candidates.bit_count():
        return take_packed(layout, candidates, count)
    nodes = [node & candidates for node in layout.nested_units(layout.nodes, candidates)]
    groups_per_node = -(-len(layout.core_of) // (group * len(layout.nodes)))
    narrowest = -(-count // (group * groups_per_node))
    shares = share_out([node.bit_count() for node in nodes], count, group, narrowest)
    if not shares:
        return take_packed(layout, candidates, count)
    base = count // len(shares) // group * group
    taken = 0
    for place, share in shares.items():
        taken |= take_packed(layout, nodes[place], base)
        for _ in range((share - base) // group):
            taken |= take_packed(layout, nodes[place] & ~taken, group)
    return taken


def share_out(counts: Sequence[int], count: int, group: int, narrowest: int) -> dict[int, int]:
    """Say how many CPUs each chosen node gives, by place in `counts`; nothing if no set will."""
    by_wealth = sorted(range(len(counts)), key=counts.__getitem__, reverse=True)
    groups = 0
    for width, place in enumerate(by_wealth[: count // group], start=1):
        groups += counts[place] // group
        base = count // width // group * group
        if width >= narrowest and counts[place] >= base and groups * group >= count:
            return _Shares(counts, width, base, group, (count - width * base) // group).best(
                by_wealth
            )
    return {}


class _Shares:
    """The choice at one width: `width` nodes give `base` CPUs each, and `rest` more groups."""

    def __init__(self, counts: Sequence[int], width: int, base: int, group: int, rest: int) -> None:
        self._counts, self._width, self._base = counts, width, base
        self._group, self._rest = group, rest

    def best(self, by_wealth: list[int]) -> dict[int, int]:
        richest = sorted(by_wealth[: self._width])
        if not self._rest:
            return dict.fromkeys(richest, self._base)
        shares = self._search(richest, set(richest))
        # Round-robin can fall short of the ideal. Only then might a poorer node do better, by
        # standing elsewhere in the round, and each CPU that it lacks costs at least 2 * base.
        shortfall = self._gain(self._ideal(richest)) - self._gain(shares)
        if not shortfall or self._width == len(by_wealth):
            return shares
        margin = shortfall // (2 * self._base)
        last_in, first_out = (self._counts[p] for p in by_wealth[self._width - 1 : self._width + 1])
        floor = max(self._base, last_in - margin)
        places = [place for place, count in enumerate(self._counts) if count >= floor]
        return self._search(places, {p for p in places if self._counts[p] > first_out + margin})

    def _gain(self, shares: dict[int, int]) -> int:
        """How far the shares lower the sum of squares."""
        return sum([share * (2 * self._counts[place] - share) for place, share in shares.items()])

    def _ideal(self, places: list[int]) -> dict[int, int]:
        """Take each group from whichever node then has most."""
        left = [(self._base - self._counts[place], place) for place in places]
        heapify(left)
        for _ in range(self._rest):
            heapreplace(left, (left[0][0] + self._group, left[0][1]))
        return {place: self._counts[place] + debt for debt, place in left}

    def _search(self, places: list[int], required: set[int]) -> dict[int, int]:
        room = {place: (self._counts[place] - self._base) // self._group for place in places}
        bits = len(places)
        most_rounds = min(self._rest, max(room.values()))
        score = max(self._score(room, required, rounds) for rounds in range(most_rounds))
        chosen, dealt_to = (
            [places[bits - 1 - bit] for bit in CpuSet(score >> shift & (1 << bits) - 1)][::-1]
            for shift in (2 * bits, 0)
        )
        shares = dict.fromkeys(chosen, self._base)
        turns, rest = cycle(dealt_to), self._rest
        while rest:
            if room[place := next(turns)]:
                room[place] -= 1
                shares[place] += self._group
                rest -= 1
        return shares

    def _score(self, room: dict[int, int], required: set[int], rounds: int) -> int:
        """Score the best deal of so many full rounds and part of another, by dynamic programming.

        From its highest bits down, a score holds the gain and then the kubelet's visiting order:
        the set (earliest nodes first), the size of the subset, and the subset.
        """
        bits = len(room)
        # A state is: nodes chosen, groups dealt, and whether the last round has stopped.
        states = {(0, 0, False): 0}
        owed = len(required)
        for step, (place, spare) in enumerate(room.items(), start=1):
            bit, count = 1 << bits - step, self._counts[place]
            short, long = min(spare, rounds), min(spare, rounds + 1)
            alone, with_short, with_long = (
                (share * (2 * count - share) << 3 * bits) + (bit << 2 * bits)
                for share in (self._base + extra * self._group for extra in (0, short, long))
            )
            in_subset = (1 << bits) + bit
            stopped_moves = [(0, alone, True), (short, with_short + in_subset, True)][: spare + 1]
            running_moves = [(0, alone, False), *stopped_moves[1:]]
            if spare:
                running_moves.append((long, with_long + in_subset, False))
            owed -= place in required
            fewest, most = self._width - (bits - step), self._width - owed
            after = {} if place in required else {s: v for s, v in states.items() if s[0] >= fewest}
            for (chosen, dealt, stopped), score in states.items():
                if chosen >= most:
                    continue
                least = self._rest - (self._width - chosen - 1) * (rounds + 1)
                for extra, points, stops in stopped_moves if stopped else running_moves:
                    if least <= dealt + extra <= self._rest:
                        state = (chosen + 1, dealt + extra, stops)
                        if after.get(state, 0) < score + points:
                            after[state] = score + points
            states = after
        return max(states.get((self._width, self._rest, stopped), 0) for stopped in (False, True))
