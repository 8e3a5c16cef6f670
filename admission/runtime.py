"""Decisions on a container runtime's events. One about a superseded id changes nothing."""

from collections.abc import Collection, Iterable
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..cpumanager.hints import ProviderHints
from ..kube.errors import InputError
from ..kube.limits import MAX_CONTAINERS
from ..kube.pod import Pod, QosClass, Role
from .amounts import (
    peak,
    resized_total,
    total_of,
    with_inherited_total,
    with_resources,
    with_spec,
    within_total,
)
from .blocks import with_pod_level
from .decide import arrive, check_active, check_update, checked_put
from .granting import grant_container, without_overlaps
from .healing import grant_available
from .model.entry import Entry, Instance, Origin, Phase, PodLevel, Resources, Total
from .model.isolation import NO_NIC, Nic
from .model.ledger import Ledger
from .model.refusal import PLACEMENT_REASONS, Reason, Refusal
from .model.settings import Settings
from .rules.modes import mode_of

MAX_SUPERSEDED: Final = 32
"""The ids that one pod remembers. A call is late by seconds, and restarts back off to minutes."""


class SandboxReport(Struct, frozen=True, kw_only=True):
    id: str
    pod: Pod
    origin: Origin
    total: Total = Total()
    cgroup_parent: str = ""
    hints: tuple[ProviderHints, ...] = ()
    nic: Nic = NO_NIC
    unconfirmed: bool = False


class ContainerReport(Struct, frozen=True, kw_only=True):
    id: str
    pod_uid: str
    name: str
    sandbox_id: str = ""
    resources: Resources = Resources()
    cpuset: CpuSet = NO_CPUS
    """The one that the runtime holds now."""
    created_cpuset: CpuSet = NO_CPUS
    lifted: bool = False
    """The runtime holds a quota of -1 for it."""
    exited: bool = False


def superseded(what: str) -> Refusal:
    return Refusal(Reason.SUPERSEDED, f"The call is late: {what} has ended, or has been replaced.")


def start_sandbox(ledger: Ledger, sandbox: SandboxReport) -> Ledger:
    known = ledger.entries.get(sandbox.pod.uid)
    if known is not None and sandbox.id in known.superseded:
        raise superseded(f"sandbox {sandbox.id}")
    planned = with_sandbox(ledger.settings, known, sandbox)
    entry = within_total(planned)
    if known is not None and known.live:
        check_active(known)
        return ledger if entry == known else ledger.put(grant_available(ledger, entry))
    try:
        return arrive(ledger, entry, sandbox.nic)
    except Refusal as refusal:
        own = planned.pod.requests.get("cpu") if planned.origin is Origin.SPEC else None
        is_guess = planned.total.request not in (0, own.milli if own else peak(planned, "requests"))
        has_run = mode_of(ledger).must_keep(entry)
        if not (has_run or (is_guess and refusal.reason in PLACEMENT_REASONS)):
            raise
    had = {name: cpus for name, cpus in (known or entry).cpus.items() if cpus <= ledger.free}
    block = known.block & ledger.free if known and entry.has_block_plan else NO_CPUS
    entry = entry.with_(cpus=had, block=block, shares_only=not ledger.settings.pins)
    return _despite_refusal(ledger, entry, entry.instances)


def update_sandbox(ledger: Ledger, uid: str, sandbox_id: str, told: Resources) -> Ledger:
    entry = ledger.entries.get(uid)
    if entry is None or sandbox_id not in ("", entry.sandbox_id) or not total_of(told).request:
        return ledger
    return ledger.put(entry.with_(total=resized_total(entry.total, told)))


def stop_sandbox(ledger: Ledger, uid: str, sandbox_id: str, *, removed: bool = False) -> Ledger:
    """An empty id stands for whichever sandbox the pod has."""
    entry = ledger.entries.get(uid)
    if entry is None or sandbox_id not in ("", entry.sandbox_id):
        return ledger
    if removed or entry.origin is Origin.IMPORTED:
        return ledger.without(uid)
    return ledger.put(dormant(entry))


def dormant(entry: Entry) -> Entry:
    return entry.with_exits(entry.instances).with_(phase=Phase.DORMANT)


def create_container(
    ledger: Ledger, container: ContainerReport, exited: Collection[str] = ()
) -> Ledger:
    """Record a container that is about to start. Only one that has never run can be refused."""
    known, name = ledger.require(container.pod_uid), container.name
    check_active(known)
    old = known.instances.get(name)
    is_repeat = old is not None and old.id == container.id != ""
    if _is_of_the_past(known, container) or (is_repeat and name not in known.running):
        raise superseded(f"container {name} in sandbox {container.sandbox_id or known.sandbox_id}")
    if is_repeat:
        return ledger
    entry = known.with_exits({*exited, *_ended_inits(known.pod, name)} - {name})
    entry = within_total(with_container(entry, container))
    entry = without_overlaps(entry, last=name)
    try:
        return _granted(ledger, known, entry, name)
    except Refusal:
        if old is None and name not in exited:
            raise
    if old is None and known.origin is Origin.SPEC:  # Its CPUs were only a plan.
        entry = entry.with_(cpus={n: cpus for n, cpus in entry.cpus.items() if n != name})
    return _despite_refusal(ledger, entry, [name])


def update_container(ledger: Ledger, container: ContainerReport) -> Ledger:
    known = ledger.require(container.pod_uid)
    check_active(known)
    if not is_current(known, container):
        return ledger
    entry = within_total(with_container(known, container, is_update=True))
    if entry.demands == known.demands:
        check_update(ledger, known, entry)
        return checked_put(ledger, entry)
    return _granted(ledger, known, entry, container.name)


def stop_container(ledger: Ledger, container: ContainerReport) -> Ledger:
    """The container keeps its CPUs: it may restart, and an init container may run again."""
    entry = ledger.entries.get(container.pod_uid)
    if entry is None or not is_current(entry, container):
        return ledger
    return ledger.put(entry.with_exits([container.name]))


def is_current(entry: Entry, container: ContainerReport) -> bool:
    """An empty id, on either side, is one that the runtime had yet to choose."""
    known = entry.instances.get(container.name, Instance()).id
    return not _is_of_the_past(entry, container) and not (known and container.id not in ("", known))


def with_sandbox(settings: Settings, known: Entry | None, sandbox: SandboxReport) -> Entry:
    """Return the live entry that a report amounts to. It holds what it held, and no more."""
    entry, pod = known or Entry(sandbox.pod, origin=Origin.INFERRED), sandbox.pod
    is_same = entry.live and (not entry.sandbox_id or sandbox.id in ("", entry.sandbox_id))
    if not entry.live:
        entry = entry.with_(
            phase=Phase.ACTIVE, cpus={}, block=NO_CPUS, awaited=False, initialized=False
        )
    if not is_same and sandbox.id != entry.sandbox_id:
        ended = [*(each.id for each in entry.instances.values()), entry.sandbox_id]
        entry = _superseding(entry, ended).with_(
            sandbox_id="",
            initialized=False,
            total=Total(),
            instances=dict.fromkeys(entry.instances, Instance()),
        )
    # A sandbox that is listed with no container and no cgroup is taken for Burstable.
    misjudged = not entry.pod.containers and pod.qos is QosClass.GUARANTEED
    if entry.origin is Origin.IMPORTED or misjudged:
        named = replace(pod, containers=entry.pod.containers)
        entry = entry.with_(pod=named, origin=Origin.INFERRED, total=Total())
    if sandbox.origin is Origin.SPEC:
        is_planned = is_same and entry.origin is Origin.SPEC
        entry = with_spec(
            entry,
            replace(pod, containers=entry.pod.containers) if is_planned else pod,
            pod_level_cpus=settings.pod_level_cpus or bool(entry.block),
        )
    if entry.origin is Origin.SPEC and not (known and known.live and known.origin is Origin.SPEC):
        entry = with_pod_level(settings, entry)
        if entry.pod_level is not PodLevel.IGNORED and sandbox.total.request:
            entry = entry.with_(total=sandbox.total)  # It did not follow its containers' resizes.
    if not entry.total.request:  # Later reports miss any resize.
        entry = entry.with_(total=sandbox.total)
    return entry.with_(
        sandbox_id=sandbox.id or entry.sandbox_id,
        cgroup_parent=(is_same and not misjudged and entry.cgroup_parent) or sandbox.cgroup_parent,
        hints=sandbox.hints or entry.hints,
    )


def with_container(entry: Entry, container: ContainerReport, *, is_update: bool = False) -> Entry:
    """Return the entry with a container's id and amounts. Its CPUs are not looked at."""
    name, told = container.name, container.resources
    old = entry.instances.get(name, Instance())
    is_same = old.id == container.id != "" or (old.running and not old.id)
    if is_same or (is_update and entry.was_told(name)):
        running = old.running if is_update else not container.exited
        new = replace(old, id=container.id or old.id, running=running)
    else:
        entry = _superseding(entry, [old.id])
        new = Instance(
            container.id, not container.exited, container.created_cpuset or NO_CPUS, told.shares
        )
    changes = {"shares": told.shares} if told.shares > 0 else {}
    if told.quota > 0:  # A quota of -1 is most likely corelet's own.
        changes |= {"quota": told.quota, "period": told.period}
    elif told.quota < 0 and told.shares == old.shares:  # It may have restarted unheard of.
        changes |= {"quota": old.quota, "period": old.period}
    if name not in entry.instances and len(entry.instances) >= MAX_CONTAINERS:
        raise InputError(f"pod {container.pod_uid} has more containers than {MAX_CONTAINERS}")
    entry = with_resources(entry, name, told, is_resize=entry.was_told(name))
    if new.running:
        entry = with_inherited_total(entry, name, told)
    if new.running and not is_update:
        entry = entry.with_start(name)
    return entry.with_(instances={**entry.instances, name: replace(new, **changes)})


def _ended_inits(pod: Pod, name: str) -> list[str]:
    """A sidecar may restart, and an ephemeral container start, while a later one still runs."""
    for place, container in enumerate(pod.containers):
        if container.name == name:
            over = pod.containers[:place] if container.role is Role.SIDECAR else pod.containers
            return [each.name for each in over if each.role is Role.INIT]
    return []


def _granted(ledger: Ledger, known: Entry, entry: Entry, name: str) -> Ledger:
    check_update(ledger, known, entry)
    entry = entry.with_(
        shares_only=entry.shares_only or not (entry.cpus or entry.block or ledger.settings.pins)
    )
    return checked_put(ledger, grant_container(ledger, entry, name))


def _despite_refusal(ledger: Ledger, entry: Entry, names: Iterable[str]) -> Ledger:
    refused = {name: replace(entry.instances[name], refused=True) for name in names}
    return ledger.put(
        grant_available(ledger, entry.with_(instances={**entry.instances, **refused}))
    )


def _is_of_the_past(entry: Entry, container: ContainerReport) -> bool:
    elsewhere = entry.sandbox_id and container.sandbox_id not in ("", entry.sandbox_id)
    return bool(elsewhere or {container.id, container.sandbox_id}.intersection(entry.superseded))


def _superseding(entry: Entry, ids: Iterable[str]) -> Entry:
    return entry.with_(superseded=(*entry.superseded, *filter(None, ids))[-MAX_SUPERSEDED:])
