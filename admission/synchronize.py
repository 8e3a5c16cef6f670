"""Catching up with everything that a runtime has, after either side has been away."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ..cpumanager.cpuset import NO_CPUS, CpuSet
from .entry import Entry, Origin, Phase
from .healing import make_do
from .inferred import within_budget
from .ledger import Ledger
from .lifecycle import stop_sandbox
from .reports import (
    ContainerReport,
    SandboxReport,
    with_resources,
    with_sandbox,
    with_totals_raised,
)


def synchronize(
    ledger: Ledger,
    sandboxes: Sequence[SandboxReport],
    containers: Sequence[ContainerReport],
    *,
    stop_awaiting: bool = False,
    just_stopped: Collection[str] = (),
) -> Ledger:
    """Never refuses. A pod that cannot have its CPUs yet is a conflict until it can.

    With `stop_awaiting`, pods that have not come back since a reboot are forgotten. Those in
    `just_stopped` are not forgotten yet, since a new sandbox may be on its way.
    """
    spared = {uid for uid in just_stopped if (e := ledger.entries.get(uid)) and not e.live}
    spared.update(sandbox.pod.uid for sandbox in sandboxes)
    ledger = _retire_all_but(ledger, spared, stop_awaiting)
    by_pod = defaultdict(list)
    for container in containers:
        by_pod[container.pod_uid].append(container)

    # Every pinned container claims its own CPUs before any pod is placed, so that none must move.
    changed = []
    for sandbox in sandboxes:
        known = ledger.entries.get(sandbox.pod.uid)
        if known is None or known.phase is not Phase.RELEASING:
            entry = _adopt(ledger, known, sandbox, by_pod[sandbox.pod.uid])
            if entry != known:
                ledger = ledger.put(entry)
                changed.append(sandbox.pod.uid)
    for uid in changed:
        ledger = ledger.put(make_do(ledger, ledger.entries[uid]))
    return ledger


def _retire_all_but(ledger: Ledger, spared: set[str], stop_awaiting: bool) -> Ledger:
    for uid, entry in ledger.entries.items():
        started_by_runtime = entry.sandbox_id or not ledger.settings.standalone
        if uid not in spared and started_by_runtime and (stop_awaiting or not entry.awaited):
            # One that was dormant already has had its time to come back.
            ledger = stop_sandbox(ledger, uid, "", removed=not entry.live)
    return ledger


def _adopt(
    ledger: Ledger, known: Entry | None, sandbox: SandboxReport, reports: list[ContainerReport]
) -> Entry:
    running = [report for report in reports if not report.exited]
    entry = with_sandbox(known, sandbox).with_(container_ids={r.name: r.id for r in running})
    if known is None or not known.live:
        entry = entry.with_(shares_only=not ledger.settings.pins)
    for report in running:
        entry = with_resources(entry, report)

    # A container that was found by its cgroup has gone by a made-up name until now.
    names = {report.id: report.name for report in reports if report.id}
    ids = known.container_ids if known else {}
    cpus = {names.get(ids.get(name, ""), name): own for name, own in entry.cpus.items()}
    if known is not None and known.origin is Origin.INFERRED:
        cpus = _without_lent(cpus, sorted(running, key=lambda r: r.id not in ids.values()))
    due = {demand.name: demand.count for demand in entry.demands}
    in_use = CpuSet.union(cpus.get(report.name, NO_CPUS) for report in running)
    for report in running:
        if report.name not in due:
            cpus.pop(report.name, None)
        elif (
            report.name not in cpus
            and len(report.cpuset) == due[report.name]
            and report.cpuset <= (ledger.free | entry.held) - in_use
        ):
            cpus[report.name] = report.cpuset
            in_use |= report.cpuset
    entry = entry.with_(cpus=cpus)
    return within_budget(with_totals_raised(entry)) if entry.origin is Origin.INFERRED else entry


def _without_lent(cpus: dict[str, CpuSet], running: list[ContainerReport]) -> dict[str, CpuSet]:
    """One that exited may be back, unseen, after a sibling took its CPUs. The first keeps them."""
    kept, taken = dict(cpus), NO_CPUS
    for report in running:
        if kept.get(report.name, NO_CPUS) & taken:
            del kept[report.name]
        taken |= kept.get(report.name, NO_CPUS)
    return kept
