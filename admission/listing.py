"""Catching up with everything that a runtime has. What runs outranks what is remembered."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Final

from msgspec.structs import replace

from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..cpumanager.pools import BLOCK
from ..cpumanager.work import spend, spent
from .amounts import within_total
from .granting import within_budget, without_overlaps
from .healing import heal_slice
from .model.entry import Entry, Origin, Phase
from .model.ledger import Ledger
from .rules.isolation import with_known_nic
from .rules.modes import mode_of
from .runtime import ContainerReport, SandboxReport, dormant, with_container, with_sandbox

LISTING_STEPS: Final = 36_000
"""Enough to record a whole ordinary node: 250 pods of 3 containers."""

Grants = dict[str, CpuSet]
_Listed = tuple[Entry, Grants, Grants]


class Drafts:
    """What each listed pod comes to by itself, which is most of the work of a listing.

    `slices` does it ahead, away from the writer. A draft is used only if its pod is unchanged.
    """

    def __init__(self) -> None:
        self._by_sandbox: dict[tuple[str, str], tuple[object, _Listed]] = {}

    def of(
        self, ledger: Ledger, sandbox: SandboxReport, reports: Collection[ContainerReport]
    ) -> _Listed:
        key, known = (sandbox.pod.uid, sandbox.id), ledger.entries.get(sandbox.pod.uid)
        basis = (ledger.settings, known, sandbox, list(reports))
        if key not in self._by_sandbox or self._by_sandbox[key][0] != basis:
            entry, sure, seen = _as_listed(ledger, known, sandbox, reports)
            self._by_sandbox[key] = basis, (known if entry == known else entry, sure, seen)
        entry, sure, seen = self._by_sandbox[key][1]
        return entry, dict(sure), seen


@dataclass
class Slice:
    """Some pods of a listing, listed or gone, that are recorded in one step."""

    drafts: Drafts
    uids: set[str] = field(default_factory=set)
    sandboxes: list[SandboxReport] = field(default_factory=list)
    containers: list[ContainerReport] = field(default_factory=list)
    steps: int = 0
    others: Collection[str] | None = None
    """Given for the first slice: it covers any pod but these, even one that arrives meanwhile."""

    def covers(self, uid: str) -> bool:
        return uid in self.uids if self.others is None else uid not in self.others


def slices(
    ledger: Ledger,
    sandboxes: Sequence[SandboxReport],
    containers: Sequence[ContainerReport],
    drafts: Drafts | None = None,
) -> list[Slice]:
    """Split a listing. No pod loses the CPUs that it runs on by being in a later slice.

    For that, the first has all that claim CPUs beyond their grants, and whoever holds those CPUs.
    """
    drafts = drafts or Drafts()
    listed = _each_as_listed(ledger, sandboxes, containers, drafts)
    found, slice_of = [first := Slice(drafts)], {}
    claims = {uid: seen for uid, (_, _, seen) in listed.items() if seen}
    claimed = CpuSet.union(cpus for seen in claims.values() for cpus in seen.values())
    holders = {uid: entry.held for uid, entry in ledger.entries.items() if entry.held}
    together = {**claims, **{uid: held for uid, held in holders.items() if held & claimed}}
    # The other holders come next, so that what they give up is free when the rest are placed.
    for uid in {**together, **holders, **listed, **ledger.entries}:
        entry = listed[uid][0] if uid in listed else ledger.entries[uid]
        steps = 90 + 15 * max(len(entry.pod.containers), len(entry.instances))
        steps += max(len(listed), len(ledger.entries)) // 100  # A save takes its share of a slice.
        if found[-1].uids and found[-1].steps + steps > LISTING_STEPS and uid not in together:
            found.append(Slice(drafts))
        found[-1].uids.add(uid)
        found[-1].steps += steps
        slice_of[uid] = found[-1]
    first.others = slice_of.keys() - first.uids
    for sandbox in sandboxes:
        slice_of[sandbox.pod.uid].sandboxes.append(sandbox)
    for container in containers:
        if container.pod_uid in listed:
            slice_of[container.pod_uid].containers.append(container)
    return found


def synchronize(
    ledger: Ledger,
    sandboxes: Sequence[SandboxReport],
    containers: Sequence[ContainerReport],
    *,
    stop_awaiting: bool = False,
    just_stopped: Collection[str] = (),
    part: Slice | None = None,
) -> Ledger:
    """Never refuses. A pod that cannot have its CPUs yet is a conflict until it can.

    With `stop_awaiting`, pods that have not come back since a reboot are forgotten. Those in
    `just_stopped` are not forgotten yet, since a new sandbox may be on its way. Pods that
    `part` does not cover are left as they are.
    """
    part = part or Slice(Drafts(), others=())
    spared = {uid for uid in just_stopped if (e := ledger.entries.get(uid)) and not e.live}
    spared.update(sandbox.pod.uid for sandbox in sandboxes)
    gone = [
        entry
        for uid, entry in ledger.entries.items()
        if part.covers(uid)
        and uid not in spared
        and mode_of(ledger).follows_runtime(entry)
        and (stop_awaiting or not entry.awaited)
    ]
    # One that was dormant already has had its time to come back.
    resting = {e.pod.uid: dormant(e) for e in gone if e.live and e.origin is not Origin.IMPORTED}
    ledger = ledger.put_all(resting.values())
    ledger = ledger.without_all(e.pod.uid for e in gone if e.pod.uid not in resting)
    listed = _each_as_listed(ledger, sandboxes, containers, part.drafts)

    # Every running container claims its own CPUs before any is placed, so that none must move.
    unlisted = (e.held for uid, e in ledger.entries.items() if e.held and uid not in listed)
    taken = CpuSet.union([*unlisted, *(c for _, sure, _ in listed.values() for c in sure.values())])
    for _, sure, seen in listed.values():
        for name, cpus in seen.items():
            if not cpus & taken:
                sure[name], taken = cpus, taken | cpus
    entries = [_yielding(entry, sure, taken) for entry, sure, _ in listed.values()]
    changed = [entry for entry in entries if entry != ledger.entries.get(entry.pod.uid)]
    ledger = ledger.put_all(within_budget(without_overlaps(entry)) for entry in changed)
    due = [entry.pod.uid for entry in changed if entry.demands or entry.has_block_plan]
    return heal_slice(ledger, due, spent())


def _each_as_listed(
    ledger: Ledger,
    sandboxes: Sequence[SandboxReport],
    containers: Sequence[ContainerReport],
    drafts: Drafts,
) -> dict[str, _Listed]:
    by_pod = defaultdict(list)
    for container in sorted(containers, key=lambda each: not each.exited):
        by_pod[container.pod_uid].append(container)
    listed: dict[str, _Listed] = {}
    for sandbox in sandboxes:
        uid = sandbox.pod.uid
        reports = {c.name: c for c in by_pod[uid] if c.sandbox_id in ("", sandbox.id)}
        runs = any(not each.exited for each in reports.values())
        known = ledger.entries.get(uid)
        if known and sandbox.id in known.superseded and (known.running or not runs):
            continue
        if (runs or uid not in listed) and not (known and known.phase is Phase.RELEASING):
            listed[uid] = drafts.of(ledger, sandbox, reports.values())
    return listed


def _as_listed(
    ledger: Ledger,
    known: Entry | None,
    sandbox: SandboxReport,
    reports: Collection[ContainerReport],
) -> _Listed:
    """Also return the CPUs that containers are sure to run on, and those that they seem to."""
    if known is not None and known.origin is Origin.IMPORTED:
        known = _renamed(known, {report.id: report.name for report in reports if report.id})
    spend(50 + len(reports) * (40 + len(reports) // 4))
    entry = with_sandbox(ledger.settings, known, sandbox)
    if known is None or not known.live:
        entry = entry.with_(shares_only=not ledger.settings.pins)
    ran, entry = entry.running, entry.with_exits(entry.running.keys() - {r.name for r in reports})
    for report in reports:
        if not (report.exited and report.id in entry.superseded):
            entry = with_container(entry, report)
    alive = {entry.sandbox_id, *entry.running.values()}
    entry = entry.with_(superseded=tuple(each for each in entry.superseded if each not in alive))
    entry = with_known_nic(ledger.settings, within_total(entry), sandbox.nic)

    due, sure, seen = {demand.name: demand.count for demand in entry.demands}, {}, {}
    grantable = ledger.settings.topology.online - ledger.settings.reserved
    for report in reports:
        if report.exited or report.name not in due:
            continue
        own, count = entry.cpus.get(report.name, NO_CPUS), due[report.name]
        is_known = ran.get(report.name) in ("", report.id) or own == report.cpuset
        looks_pinned = len(report.cpuset) == count and report.cpuset <= grantable
        if looks_pinned and not (is_known and len(own) == count):
            seen[report.name] = report.cpuset
        elif is_known and own:
            sure[report.name] = own
    if entry.block and entry.running:
        sure[BLOCK] = entry.block
    return entry, sure, seen


def _renamed(entry: Entry, names: dict[str, str]) -> Entry:
    """A container that was found by its cgroup has gone by a made-up name until now."""
    real = {name: names.get(each.id, name) for name, each in entry.instances.items()}
    return entry.with_(
        pod=replace(entry.pod, containers=()) if real else entry.pod,
        cpus={real.get(name, name): cpus for name, cpus in entry.cpus.items()},
        instances={real[n]: each for n, each in entry.instances.items() if each.id in names},
    )


def _yielding(entry: Entry, sure: Grants, taken: CpuSet) -> Entry:
    """Drop each grant that is only remembered, if something else runs there."""
    others = taken - CpuSet.union(sure.values())
    kept = {
        name: cpus
        for name, cpus in entry.cpus.items()
        if not cpus & (taken if name in entry.running and not entry.block else others)
    }
    cpus = {name: cpus for name, cpus in (kept | sure).items() if name != BLOCK}
    return entry.with_(cpus=cpus, block=entry.block - others)
