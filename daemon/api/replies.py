"""From the ledger to the API's messages."""

from collections.abc import Callable, Iterator

from ...admission.healing import conflicts_of
from ...admission.model.entry import Entry, Origin
from ...admission.model.ledger import Ledger
from ...admission.model.refusal import Refusal
from ...admission.rules.isolation import plus_shared
from ...admission.rules.quota import all_accounts
from ...admission.waiting import Queue
from ...cgroups.drivers.wanted import PodGrant, Wanted, assignment
from ...cpumanager.cpuset import NO_CPUS, CpuSet
from ...cpumanager.topology import Topology
from ...kube.objects import Namespace, PriorityClass
from ...kube.pod import Pod
from ...proto.v1 import resource_manager_pb2 as api
from ..commit.wanted import node_limits
from ..reconfigure import Reload
from ..telemetry import Refused

PodPath = Callable[[Pod, str], str]
CpusFile = Callable[[str, str], object]
"""Takes a pod's UID and a container's name, and returns a path."""


def admission(pod: Pod, ledger: Ledger, refusal: Refusal | None) -> api.AdmitPodResponse:
    """`ledger` is as the request left it."""
    reply = api.AdmitPodResponse(
        pod_uid=pod.uid, qos_class=pod.qos, default_cpu_set=str(ledger.pool)
    )
    if refusal is not None:
        reply.reason, reply.message = refusal.reason, refusal.message
    elif pod.finished:
        reply.released = True
    else:
        reply.admitted = True
        entry = ledger.entries[pod.uid]
        reply.cpus.update(_cpus(entry))
        reply.block = str(entry.block)
    return reply


def pod_message(ledger: Ledger, entry: Entry, path: PodPath) -> api.Pod:
    pod = entry.pod
    return api.Pod(
        namespace=pod.namespace,
        name=pod.name,
        uid=pod.uid,
        qos_class=pod.qos,
        cpus=_cpus(entry),
        cgroup=path(pod, entry.cgroup_parent),
        phase=entry.phase,
        inferred=entry.origin is not Origin.SPEC,
        workloads=pod.workloads,
        block=str(entry.block & entry.held),
        pod_pools={name: str(cpus) for name, cpus in entry.pod_pools.items() if cpus},
        plus_shared=sorted(plus_shared(ledger.settings, entry)),
        lendable=str(ledger.lendable_by(entry)),
        lent=str(ledger.lent_by(entry)),
        sandbox_id=entry.sandbox_id,
    )


def status(ledger: Ledger, path: PodPath) -> api.GetStatusResponse:
    settings = ledger.settings
    return api.GetStatusResponse(
        policy=settings.policy.name,
        reserved=str(settings.reserved),
        default_cpu_set=str(ledger.pool),
        shared_pool_empty=not ledger.pool,
        mode="standalone" if settings.standalone else "kubelet",
        pods=[pod_message(ledger, entry, path) for entry in ledger.live],
        cpus=cpu_messages(settings.topology),
        conflicts=conflict_messages(ledger),
        warnings=settings.warnings,
    )


def object_status(ledger: Ledger, queue: Queue) -> api.GetStatusResponse:
    status = api.GetStatusResponse()
    for account in all_accounts(ledger):
        status.quotas.add(
            namespace=account.quota.namespace,
            name=account.quota.name,
            hard={name: str(amount) for name, amount in account.quota.hard.items()},
            used={name: str(amount) for name, amount in account.used.items()},
        )
    for _, each in sorted(ledger.cluster.objects.items()):
        if isinstance(each, PriorityClass):
            status.priority_classes.add(
                name=each.name, value=each.value, global_default=each.global_default
            )
        elif isinstance(each, Namespace):
            status.namespaces.add(name=each.name, labels=each.labels)
    for ticket in queue.in_order(ledger):
        pod, refusal = queue.waiters[ticket].pod, queue.waiters[ticket].refusal
        status.waiting.add(
            namespace=pod.namespace,
            name=pod.name,
            uid=pod.uid,
            priority=ledger.cluster.priority_of(pod),
            reason=refusal.reason,
            message=refusal.message,
            workloads=pod.workloads,
        )
    return status


def reload_reply(reload: Reload) -> api.ReloadResponse:
    before, after = reload.before, reload.after
    return api.ReloadResponse(
        changed_settings=reload.changed_settings,
        reserved=_change(before.settings.reserved, after.settings.reserved),
        default_cpu_set=_change(before.pool, after.pool),
        moves=_moves(reload),
        conflicts=conflict_messages(after),
        warnings=reload.warnings,
    )


def _moves(reload: Reload) -> Iterator[api.Move]:
    for old, new in reload.after.changes_since(reload.before):
        if old is None or new is None:
            continue
        pod = new.pod
        for name in sorted({*old.granted, *new.granted}):
            was, now = old.granted.get(name, NO_CPUS), new.granted.get(name, NO_CPUS)
            if was != now:
                yield api.Move(
                    namespace=pod.namespace,
                    name=pod.name,
                    pod_uid=pod.uid,
                    container_name=name,
                    cpus=_change(was, now),
                )


def _change(before: CpuSet, after: CpuSet) -> api.CpuSetChange:
    return api.CpuSetChange(before=str(before), after=str(after))


def refusal_message(refused: Refused) -> api.Refusal:
    return api.Refusal(
        namespace=refused.namespace,
        name=refused.name,
        pod_uid=refused.uid,
        reason=refused.reason,
        message=refused.message,
        unix_seconds=int(refused.time),
        count=refused.count,
    )


def conflict_messages(ledger: Ledger) -> list[api.Conflict]:
    return [
        api.Conflict(
            kind=conflict.kind,
            namespace=conflict.entry.pod.namespace,
            name=conflict.entry.pod.name,
            pod_uid=conflict.entry.pod.uid,
            cpus=str(conflict.cpus),
            message=conflict.message,
        )
        for conflict in conflicts_of(ledger)
    ]


def cpu_messages(topology: Topology) -> list[api.Cpu]:
    return [
        api.Cpu(id=cpu.id, core=cpu.core, socket=cpu.socket, numa_node=cpu.node)
        for cpu in topology.cpus.values()
    ]


def assignment_message(
    ledger: Ledger,
    pod: PodGrant,
    container: str,
    cpus_file: CpusFile,
    cgroup_version: int | None = None,
) -> api.Assignment:
    node = Wanted(node_limits(ledger.settings), ledger.shared_cpus, {})
    given = assignment(node, pod, container, cgroup_version)
    shared = given.exclusive and given.cpus - given.exclusive
    return api.Assignment(
        cpuset=str(given.cpus),
        cpu_quota=given.quota.us,
        cpu_period=given.quota.period_us,
        exclusive=bool(given.exclusive),
        exclusive_cpus=str(given.exclusive),
        shared_cpus=str(shared),
        cpus_file=str(cpus_file(pod.pod.uid, container)) if shared else "",
        inherits_cpuset=given.inherits,
        widest_cpuset=str(given.cpuset),
    )


def _cpus(entry: Entry) -> dict[str, str]:
    return {name: str(cpus) for name, cpus in entry.granted.items()}
