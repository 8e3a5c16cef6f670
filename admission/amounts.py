"""The kubelet owns the amounts. What it tells a runtime replaces what a spec had planned."""

from typing import Final

from msgspec.structs import replace

from ..kube.pod import Container, Pod, QosClass, Role
from ..kube.quantity import ZERO, Quantity
from ..kube.resources import has_pod_level_resources, is_guaranteed, most_at_once
from ..kube.shares import MAX_SHARES, MIN_SHARES, read_back_shares
from .model.entry import Entry, Origin, PodLevel, Resources, Total

# The kernel's bounds, to which the kubelet clamps its values.
_SHARES: Final = range(MIN_SHARES, MAX_SHARES + 1)
_QUOTAS: Final = range(1000, 2**63)


def total_of(resources: Resources) -> Total:
    limit, cpus = _limit(resources, 0), -(-resources.shares // 1024)
    is_read_back = resources.shares == read_back_shares(1000 * cpus)  # See `resized_total`.
    if is_read_back and (resources.quota < 0 or limit == 1000 * cpus):
        return Total(1000 * cpus, limit, resources.period)
    return Total(_milli(resources.shares, 1024, _SHARES, limit), limit, resources.period)


def resized_total(known: Total, told: Resources) -> Total:
    """The kubelet reads what it is not changing from the pod's cgroup, which says less.

    The quota there may have been lifted, and on cgroup v2 the shares have been through a weight.
    """
    total = total_of(told)
    request = known.request if told.shares == read_back_shares(known.request) else total.request
    return replace(total if total.limit else known, request=request)


def with_resources(entry: Entry, name: str, told: Resources, *, is_resize: bool) -> Entry:
    """Return the entry with a container's amounts as told. Its CPUs are not looked at."""
    pod = entry.pod
    old = next((each for each in pod.containers if each.name == name), None)
    new = _as_told(entry, old or Container(name), told)
    if new == (old or Container(name)):
        return entry  # An ephemeral container has no resources, and so no place in the pod.
    if old is None and entry.origin is Origin.SPEC and not has_pod_level_resources(pod):
        entry = without_plan(entry)  # The spec is of some other version of the pod.
    if old is None:
        return entry.with_(pod=replace(entry.pod, containers=(*entry.pod.containers, new)))
    containers = tuple(new if each is old else each for each in pod.containers)
    after = entry.with_(pod=replace(pod, containers=containers))
    if not is_resize or not entry.total.request or entry.pod_level is not PodLevel.IGNORED:
        return after
    # Few runtimes pass on the pod's new totals.
    request = max(entry.total.request + _cpu(new) - _cpu(old), peak(after, "requests"))
    limit = peak(after, "limits") if entry.total.limit == peak(entry, "limits") else 0
    return after.with_(total=Total(request, limit or entry.total.limit, entry.total.period))


def with_inherited_total(entry: Entry, name: str, told: Resources) -> Entry:
    """A container without a limit is told the pod's, and so shows a pod-level resize."""
    container = next((each for each in entry.pod.containers if each.name == name), None)
    if not entry.has_block_plan or container is None or "cpu" in container.limits:
        return entry
    if entry.pod.qos is not QosClass.GUARANTEED:
        return entry
    if told.quota > 0:
        milli = _limit(told, entry.total.request, container.claimed_milli)
        return entry.with_(total=Total(milli, milli, told.period))
    if told.shares > _SHARES[0] and "cpu" not in container.requests:
        milli = _milli(told.shares, 1024, _SHARES, entry.total.request)
        return entry.with_(total=replace(entry.total, request=milli))
    return entry


def with_spec(entry: Entry, spec: Pod, *, pod_level_cpus: bool = False) -> Entry:
    """Take roles, labels and the containers to come from a spec, but no amount that was told."""
    told = {each.name: each for each in entry.pod.containers if entry.was_told(each.name)}
    if pod_level_cpus and has_pod_level_resources(spec):  # The others were told the pod's amounts.
        told = {
            c.name: told[c.name] for c in spec.containers if c.name in told and is_guaranteed(c)
        }
    if not told.keys() <= {each.name for each in spec.containers}:
        return without_plan(entry.with_(pod=replace(spec, containers=entry.pod.containers)))
    containers = tuple(
        replace(
            each, requests={**each.requests, **own.requests}, limits={**each.limits, **own.limits}
        )
        if (own := told.get(each.name))
        else each
        for each in spec.containers
    )
    return entry.with_(pod=replace(spec, containers=containers), origin=Origin.SPEC)


def without_plan(entry: Entry) -> Entry:
    seen = tuple(replace(c, role=Role.APP) for c in entry.pod.containers if entry.was_told(c.name))
    pod = replace(entry.pod, containers=seen)
    return entry.with_(
        pod=pod, origin=Origin.INFERRED, pod_level=PodLevel.IGNORED, initialized=False
    )


def within_total(entry: Entry) -> Entry:
    """Cut the plan to the sandbox's total: a spec may hold a resize that was never granted."""
    pod, total = entry.pod, entry.total
    if entry.origin is Origin.INFERRED:
        limited = pod.qos is QosClass.GUARANTEED or all("cpu" in c.limits for c in pod.containers)
        requests = {"cpu": Quantity.of_milli(total.request)} if total.request else {}
        limits = {"cpu": Quantity.of_milli(total.limit)} if total.limit and limited else {}
        return entry.with_(pod=replace(pod, requests=requests, limits=limits))
    if entry.origin is Origin.IMPORTED or not (total.request and entry.demands):
        return entry
    lasting = [each for each in pod.containers if each.role is not Role.INIT]
    # A running container has no shares here if its listing was stale, and the state was lost.
    told = {name for name, each in entry.instances.items() if each.shares}
    left = total.request - sum(_cpu(each) for each in lasting if each.name in told)
    beside_sidecars, containers = total.request, []
    for each in pod.containers:
        # Cut to whole CPUs, an init container that has ended unseen would hold them for good.
        is_shared_init = each.role is Role.INIT and _cpu(each) % 1000
        if not (each.name in told or is_shared_init):
            each = _at_most(each, beside_sidecars if each.role is Role.INIT else left)
            left -= 0 if each.role is Role.INIT else _cpu(each)
        beside_sidecars -= _cpu(each) if each.role is Role.SIDECAR else 0
        containers.append(each)
    return entry.with_(pod=replace(pod, containers=tuple(containers)))


def peak(entry: Entry, kind: str) -> int:
    """Return the millicores of `requests` or `limits` that the containers can use at once."""
    # Without a spec, only its having exited hints that a container is an init container.
    inferred = entry.origin is not Origin.SPEC
    parts = (
        (Role.INIT if inferred and c.name not in entry.running else c.role, getattr(c, kind))
        for c in entry.pod.containers
    )
    return most_at_once(parts).get("cpu", ZERO).milli


def _as_told(entry: Entry, container: Container, told: Resources) -> Container:
    requests, limits = dict(container.requests), dict(container.limits)
    pod_level = entry.origin is Origin.SPEC and has_pod_level_resources(entry.pod)
    guaranteed = entry.pod.qos is QosClass.GUARANTEED and (
        not pod_level or is_guaranteed(container)
    )
    limit = _limit(told, limits.get("cpu", ZERO).milli, container.claimed_milli)
    request = _milli(told.shares, 1024, _SHARES, limit if guaranteed else _cpu(container))
    if guaranteed and not (pod_level and told.quota > 0):
        limit = request  # A pinned container has no quota to read.
    for amounts, milli in ((requests, request), (limits, limit)):
        # A container with no amount of its own is given the pod's, which says nothing about it.
        if milli != amounts.get("cpu", ZERO).milli and ("cpu" in amounts or not pod_level):
            amounts["cpu"] = Quantity.of_milli(milli)
    resized = told.memory not in (0, limits.get("memory", ZERO).value)
    if resized and ("memory" in limits or not pod_level):
        limits["memory"] = Quantity.of(told.memory)
        requests |= {"memory": limits["memory"]} if guaranteed else {}
    return replace(container, requests=requests, limits=limits)


def _limit(told: Resources, known: int, claimed: int = 0) -> int:
    if told.quota <= 0:
        return known
    # The least quota is a limit all the same, where the least shares are no request.
    milli = _milli(told.quota, told.period, _QUOTAS, (known or 1) + claimed)
    return milli - claimed if milli > claimed else milli


def _milli(value: int, per_cpu: int, bounds: range, likeliest: int) -> int:
    """Return the millicores that a cgroup value stands for. Clamping and rounding lose some."""
    if value <= 0 or min(max(likeliest * per_cpu // 1000, bounds[0]), bounds[-1]) == value:
        return likeliest
    return -(-min(value, bounds[-1]) * 1000 // per_cpu)


def _cpu(container: Container) -> int:
    return container.requests.get("cpu", ZERO).milli


def _at_most(container: Container, milli: int) -> Container:
    if _cpu(container) <= milli:
        return container
    cpu = {"cpu": Quantity.of_milli(max(milli, 0))}
    return replace(
        container, requests={**container.requests, **cpu}, limits={**container.limits, **cpu}
    )
