"""Every admitted pod, as one immutable value.

The pools, in the words that all of `admission` uses:

    held   the CPUs granted to live pods
    pool   online - held - withheld, less the reserved CPUs under strict-cpu-reservation
    free   online - held - reserved: what a new grant may take

A change makes a new ledger that shares its unchanged entries with the old one, so readers need no
lock, and `is` tells whether an entry has changed.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..kube.pod import Pod
from ..kube.quantity import ZERO
from .cluster import Cluster
from .conflicts import Conflict, conflicts
from .entry import Entry, Origin
from .isolation import unmet_wishes
from .neighbours import Neighbours
from .quota import Accounts, open_accounts, post
from .refusal import NotFound
from .settings import Settings
from .verdicts import Verdicts


@dataclass(frozen=True)
class Usage:
    """What live pods request."""

    cpu_milli: int = 0
    memory: int = 0
    pods: int = 0

    def plus(self, entry: Entry | None, times: int = 1) -> "Usage":
        if entry is None or not entry.live:
            return self
        return Usage(
            self.cpu_milli + times * entry.requests.get("cpu", ZERO).milli,
            self.memory + times * entry.requests.get("memory", ZERO).value,
            self.pods + times,
        )


@dataclass(frozen=True, eq=False)
class Ledger:
    settings: Settings
    entries: Mapping[str, Entry] = field(default_factory=dict)
    """By pod UID, in order of admission."""
    cluster: Cluster = field(default_factory=Cluster)

    # Derived from the entries. `_exchange` alone keeps them up, so that no decision walks all pods.
    held: CpuSet = NO_CPUS
    usage: Usage = Usage()
    uids_by_key: Mapping[str, str] = field(default_factory=dict)
    unmet_uids: frozenset[str] = frozenset()
    awaited_uids: frozenset[str] = frozenset()
    accounts: Accounts = field(default_factory=dict)
    index: Neighbours | None = None
    """There is one only while some pod has affinity terms."""

    verdicts: Verdicts = field(default_factory=Verdicts)

    @cached_property
    def pool(self) -> CpuSet:
        return self.kubelet_pool - self.settings.withheld

    @property
    def kubelet_pool(self) -> CpuSet:
        """The pool as a kubelet would count it, which withholds nothing."""
        pool = self.settings.topology.online - self.held
        strict = self.settings.policy.strict_cpu_reservation
        return pool - self.settings.reserved if strict else pool

    @property
    def free(self) -> CpuSet:
        return self.kubelet_pool - self.settings.reserved

    def grantable(self, count: int) -> CpuSet:
        """Return the free CPUs for a grant of `count`, which may not take the last shared one."""
        free, settings = self.free, self.settings
        shared = free - settings.withheld
        if count < len(shared) or settings.reserved & settings.topology.online - self.held:
            return free
        return free - CpuSet.of(list(shared)[:1])

    @property
    def shared_cpus(self) -> CpuSet:
        """Where shared containers run: the pool, unless it is empty, which no cpuset may be."""
        online = self.settings.topology.online
        spare = online - self.held - self.settings.withheld
        return self.pool or spare or online & self.settings.reserved or online

    @cached_property
    def live(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.entries.values() if entry.live)

    @cached_property
    def conflicts(self) -> tuple[Conflict, ...]:
        of_cpus = conflicts(self.live, self.settings.reserved, self.shared_cpus)
        return (*of_cpus, *unmet_wishes(self.settings, self.live))

    def neighbours_for(self, pod: Pod) -> Neighbours | None:
        """Return the index, or None if neither this pod nor any other has affinity terms."""
        return self._neighbours if pod.terms or self.index else None

    @cached_property
    def _neighbours(self) -> Neighbours:
        if self.index and self.index.topology is self.settings.topology:
            return self.index
        return Neighbours.of(self.settings.topology, self.live)

    def named(self, namespace: str, name: str) -> Entry | None:
        """Return the live pod of that name. Beside a kubelet there may be two: the later one."""
        return self.entries.get(self.uids_by_key.get(f"{namespace}/{name}", ""))

    def require(self, uid: str) -> Entry:
        entry = self.entries.get(uid)
        if entry is None or not entry.live:
            raise NotFound(f"no pod with UID {uid} is admitted")
        return entry

    def put(self, entry: Entry) -> "Ledger":
        uid = entry.pod.uid
        return self if self.entries.get(uid) is entry else self._exchange(uid, entry)

    def put_all(self, entries: Iterable[Entry]) -> "Ledger":
        ledger = self
        for entry in entries:
            ledger = ledger.put(entry)
        return ledger

    def without(self, uid: str) -> "Ledger":
        return self._exchange(uid, None) if uid in self.entries else self

    def with_cluster(self, cluster: Cluster) -> "Ledger":
        if cluster.objects == self.cluster.objects:
            return self
        accounts = open_accounts(cluster.quotas, self.live, self.accounts)
        return replace(self, cluster=cluster, accounts=accounts)

    def changes_since(self, before: "Ledger") -> Iterator[tuple[Entry | None, Entry | None]]:
        """Yield the old and the new form of each entry that differs."""
        if self.entries is before.entries:
            return
        for uid in before.entries.keys() - self.entries.keys():
            yield before.entries[uid], None
        for uid, entry in self.entries.items():
            if (old := before.entries.get(uid)) is not entry:
                yield old, entry

    def departed_since(self, before: "Ledger") -> list[str]:
        """Return the UIDs of the pods that were live and are not."""
        return [
            old.pod.uid
            for old, new in self.changes_since(before)
            if old and old.live and not (new and new.live)
        ]

    def _exchange(self, uid: str, new: Entry | None) -> "Ledger":
        old = self.entries.get(uid)
        entries, uids_by_key = dict(self.entries), dict(self.uids_by_key)
        if old is not None and uids_by_key.get(old.pod.key) == uid:
            del uids_by_key[old.pod.key]
        if new is None:
            del entries[uid]
        else:
            entries[uid] = new
            if new.live and new.origin is not Origin.IMPORTED:
                uids_by_key[new.pod.key] = uid

        now_held = new.held if new else NO_CPUS
        if old is None or old.held <= now_held:
            held = self.held | now_held
        else:
            # Not a subtraction: an imported file may have given one CPU to two pods.
            held = CpuSet.union(entry.held for entry in entries.values())
        index = None
        if self.index or (new and new.pod.terms):
            index = self._neighbours.exchanged(old, new)
        return replace(
            self,
            entries=entries,
            accounts=post(self.accounts, old, new),
            index=index if index and index.with_terms else None,
            held=held,
            usage=self.usage.plus(old, -1).plus(new),
            uids_by_key=uids_by_key,
            unmet_uids=_with_member(self.unmet_uids, uid, bool(new and new.unmet)),
            awaited_uids=_with_member(self.awaited_uids, uid, bool(new and new.awaited)),
        )


def _with_member(members: frozenset[str], uid: str, belongs: bool) -> frozenset[str]:
    return members if (uid in members) == belongs else members ^ {uid}
