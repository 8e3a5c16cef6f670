"""Pod affinity inside the node: which CPUs a pod's terms, and those of others, allow and favour.

A pod is in each NUMA node, socket and L3 cache that its exclusive CPUs touch. Terms only narrow
the free CPUs that the planner is given, so the budget and the policy bind as they always do.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..cpumanager.plan import Demand, budget
from ..kube.affinity import Term
from .entry import Entry
from .host_affinity import AFFINITY_UNMET, POD_AFFINITY, REPELLED, REPELS, required_affinity
from .ledger import Ledger
from .matching import matches_all
from .neighbours import Neighbours, Pods
from .refusal import Refusal

Plan: TypeAlias = dict[str, CpuSet]


class _Ban(NamedTuple):
    message: str
    cpus: CpuSet


def steer(
    ledger: Ledger,
    entry: Entry,
    demands: Sequence[Demand],
    free: CpuSet,
    attempt: Callable[[CpuSet], Plan],
    *,
    relaxed: bool,
) -> Plan:
    """Return what `attempt` makes of the best part of `free`. If `relaxed`, terms only advise."""
    index = ledger.neighbours_for(entry.pod)
    if index is None:
        return attempt(free)
    terms = _Terms(ledger, index, entry)
    bans = [ban for ban in terms.bans() if ban.cpus & free]
    allowed = free - CpuSet.union(ban.cpus for ban in bans)
    *favoured, _ = terms.widening(allowed)
    for cpus in favoured:
        with suppress(Refusal):
            return terms.gathered(cpus, attempt)
    try:
        return terms.gathered(allowed, attempt)
    except Refusal:
        if not bans:
            raise
    plan = attempt(free)  # If this refuses too, the terms are not to blame.
    if relaxed:
        return plan
    raise _blame(bans, free, allowed, budget(demands) - len(terms.held))


def lawful(ledger: Ledger, entry: Entry, cpus: CpuSet) -> CpuSet:
    """Return those of the CPUs that required terms let the pod take."""
    index = ledger.neighbours_for(entry.pod)
    if index is None:
        return cpus
    return cpus - CpuSet.union(ban.cpus for ban in _Terms(ledger, index, entry).bans())


def check_can_have_domain(entry: Entry) -> None:
    """Like a node without the label, a shared pod fails affinity and passes anti-affinity."""
    if not entry.demands and (wanted := required_affinity(entry.pod, inner=True)):
        cause = f"Only a pod with exclusive CPUs is in a {wanted[0].topology_key} domain."
        raise Refusal(POD_AFFINITY, f"{AFFINITY_UNMET}. {cause}")


class _Terms:
    """The terms that bear on one pod's CPUs, each with the pinned pods that it points at."""

    def __init__(self, ledger: Ledger, index: Neighbours, entry: Entry) -> None:
        self._ledger, self._index, self._pod = ledger, index, entry.pod
        known = ledger.entries.get(self._pod.uid)
        self.held = known.held if known else NO_CPUS
        self._own = [(term, self._matched([term])) for term in self._pod.terms if term.inner]
        self._others = [
            (term, owners & index.pinned)
            for term, owners in index.matching(ledger.cluster, self._pod)
            if term.inner
        ]

    def bans(self) -> Iterator[_Ban]:
        """Yield in the scheduler's order. A pod may always grow within a domain that it is in."""
        cluster, pod = self._ledger.cluster, self._pod
        if wanted := required_affinity(pod, inner=True):
            partners = self._matched(wanted)
            if partners or not matches_all(cluster, wanted, pod.namespace, pod):
                for term in wanted:
                    lonely = (d for d, count in self._counts(term, partners) if not count)
                    yield _Ban(AFFINITY_UNMET, CpuSet.union(d for d in lonely if not d & self.held))
        for message, pointers in ((REPELS, self._own), (REPELLED, self._others)):
            for term, pods in pointers:
                if term.anti and term.required and pods:
                    taken = (d for d, count in self._counts(term, pods) if count)
                    yield _Ban(message, CpuSet.union(d for d in taken if not d & self.held))

    def widening(self, allowed: CpuSet) -> list[CpuSet]:
        """Return the best-scoring CPUs, then those and the next best, and so on up to all."""
        levels = {0: allowed}
        for domain, score in self._scores().items():
            split: dict[int, CpuSet] = defaultdict(CpuSet)
            for level, cpus in levels.items():
                split[level] |= cpus - domain
                split[level + score] |= cpus & domain
            levels = {level: cpus for level, cpus in split.items() if cpus}
        if len(levels) < 2:
            return [allowed]
        lowest, highest = min(levels), max(levels)
        so_far, by_rank = NO_CPUS, {}
        for level in sorted(levels, reverse=True):
            so_far |= levels[level]
            # The scheduler's normalisation, under which scores that are very close tie.
            by_rank[int(100 * ((level - lowest) / (highest - lowest)))] = so_far
        return list(by_rank.values())

    def gathered(self, cpus: CpuSet, attempt: Callable[[CpuSet], Plan]) -> Plan:
        """Keep a new pod in one domain if it fits: astride two, it shuts others out of both."""
        plan = attempt(cpus)
        if self.held:
            return plan
        taken = CpuSet.union(plan.values())
        keys = dict.fromkeys(term.topology_key for term, _ in self._own)
        for domains in sorted((self._index.domains[key] for key in keys), key=len, reverse=True):
            if any(taken <= domain for domain in domains):
                break
            rooms = (domain & cpus for domain in domains)
            for room in sorted((room for room in rooms if len(room) >= len(taken)), key=len):
                with suppress(Refusal):
                    return attempt(room)
        return plan

    def _scores(self) -> dict[CpuSet, int]:
        settings = self._ledger.settings
        scores: dict[CpuSet, int] = defaultdict(int)
        if settings.ignore_preferred_of_others and all(t.required for t in self._pod.terms):
            return scores
        weighted = [(term, pods, term.weight) for term, pods in self._own]
        weighted += [
            (term, pods, term.weight or (0 if term.anti else settings.hard_affinity_weight))
            for term, pods in self._others
        ]
        for term, pods, weight in weighted:
            for domain, count in self._counts(term, pods) if weight and pods else ():
                if count:
                    scores[domain] += count * (-weight if term.anti else weight)
        return scores

    def _matched(self, terms: Sequence[Term]) -> Pods:
        return self._index.matched(self._ledger.cluster, terms, self._pod) & self._index.pinned

    def _counts(self, term: Term, pods: Pods) -> Iterator[tuple[CpuSet, int]]:
        """Yield each of the term's domains, with how many of these pods are in it."""
        for domain in self._index.domains[term.topology_key]:
            yield domain, (self._index.residents.get(domain, 0) & pods).bit_count()


def _blame(bans: Sequence[_Ban], free: CpuSet, allowed: CpuSet, needed: int) -> Refusal:
    """Name the first rule that leaves too few CPUs, or else the first that takes any."""
    message, left = bans[0].message, free
    for ban in bans:
        left -= ban.cpus
        if len(left) < needed:
            message = ban.message
            break
    cause = f"Of the free CPUs ({free}), the terms allow {allowed or 'none'}"
    return Refusal(POD_AFFINITY, f"{message}. {cause}, and the pod needs {needed}.")
