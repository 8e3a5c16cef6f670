"""What the daemon wants of the kernel, in terms of pods and CPUs."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Final

from ...cpumanager.cpuset import NO_CPUS, CpuSet
from ...kube.pod import Pod
from ...kube.resources import (
    DEFAULT_PERIOD_US,
    Enforcement,
    container_limit,
    declares_limit,
    effective_limits,
)

NO_QUOTA: Final = -1

MIN_QUOTA_US = 1000
# 200,000 CPUs limit nothing, and a little more would overflow systemd's percentage.
_MAX_LIMIT_MILLI = 200_000_000


@dataclass(frozen=True, slots=True)
class Quota:
    us: int
    period_us: int
    fleeting: bool = False
    """The kernel has this quota, but systemd holds another and will put that one back."""

    @classmethod
    def of(cls, us: int, period_us: int) -> "Quota":
        # The period means nothing without a quota, and systemd resets it.
        return cls(us, DEFAULT_PERIOD_US if us == NO_QUOTA else period_us)

    @classmethod
    def for_limit(cls, milli: int, period_us: int) -> "Quota":
        return cls(max(MIN_QUOTA_US, min(milli, _MAX_LIMIT_MILLI) * period_us // 1000), period_us)

    @property
    def cpus(self) -> Fraction | float:
        return math.inf if self.us == NO_QUOTA else Fraction(self.us, self.period_us)

    def __str__(self) -> str:
        text = f"{'max' if self.us == NO_QUOTA else self.us} {self.period_us}"
        return f"{text}, unknown to systemd" if self.fleeting else text


UNLIMITED_CPU: Final = Quota(NO_QUOTA, DEFAULT_PERIOD_US)


@dataclass(frozen=True, slots=True)
class PodGrant:
    pod: Pod
    cpus: Mapping[str, CpuSet]
    """Exclusive CPUs by container name. Beside a kubelet, `pod.containers` may lack the name."""
    container_ids: Mapping[str, str] = field(default_factory=dict)
    """Beside a kubelet, the runtime's id for each container name."""
    quota_lifted: bool = False
    """The runtime is about to write a rounded container quota, which cgroup v1 refuses under an
    exact pod quota. Meanwhile the pod has none, and its containers' are left to the runtime."""
    record: bytes = b""
    """Standalone, this is kept on the pod's cgroup, to rebuild a lost ledger from."""
    container_quotas: Mapping[str, Quota] | None = None
    """What the kubelet last told the runtime, for those that it gave one. None goes by the spec."""
    pod_quotas: tuple[Quota, ...] = ()
    """What the kubelet may have meant the pod to have, before rounding. Likeliest first."""
    runtime_cpusets: Mapping[str, CpuSet] = field(default_factory=dict)
    """The cpusets that the runtime itself chose for shared containers."""
    other_ids: tuple[str, ...] = ()
    """Those of its sandbox, and of its containers that have stopped or been replaced."""
    cgroup_parent: str = ""
    """The pod's cgroup as the kubelet names it. Empty if no runtime has said."""
    block: CpuSet = NO_CPUS
    pod_pools: Mapping[str, CpuSet] = field(default_factory=dict)
    """The part of the block that each container without a slice shares."""
    keeps_quota: bool = False
    """Its pod-level limit binds it, though it holds CPUs."""
    plus_shared: frozenset[str] = frozenset()
    """The containers that run on the pool as well as on their exclusive CPUs."""

    @property
    def held(self) -> CpuSet:
        return CpuSet.union((self.block, *self.cpus.values()))

    @property
    def unthrottled(self) -> bool:
        """Whether the pod goes without a quota, which would throttle its exclusive CPUs too."""
        return bool(self.held) and not self.keeps_quota


@dataclass(frozen=True)
class NodeLimits(Enforcement):
    online: CpuSet


@dataclass(frozen=True, slots=True)
class Wanted:
    node: NodeLimits
    pool: CpuSet
    """Where containers without exclusive CPUs run. Never empty."""
    pods: Mapping[str, PodGrant]
    """By UID. A pod counts as unchanged for as long as it keeps the same PodGrant object."""
    isolation: Mapping[str, Collection[str]] = field(default_factory=dict)
    """What to do to the host for each pod, by UID. The cgroup drivers pass over it."""
    handed_over: bool = False
    """A static kubelet has the node again, so unknown pods' quotas and containers are its own."""


@dataclass(frozen=True, slots=True)
class Assignment:
    cpus: CpuSet
    """Where the container may run now."""
    cpuset: CpuSet
    """What its own cgroup says, if it says anything."""
    quota: Quota
    exclusive: CpuSet = NO_CPUS
    """Those of `cpus` that no other container may use."""
    inherits: bool = False
    """It follows the pool through its parent, so it is best left without a cpuset."""


def assignment(wanted: Wanted, grant: PodGrant, name: str, version: int | None) -> Assignment:
    """Say what cpuset and quota a container gets. Any other child of a pod has the name ""."""
    if own := grant.cpus.get(name):
        cpus = own | wanted.pool if name in grant.plus_shared else own
        return Assignment(cpus, cpus, UNLIMITED_CPU, exclusive=own)
    node, pool = wanted.node, grant.pod_pools.get(name) or wanted.pool
    if grant.container_quotas is None:
        quota = Quota.of(container_quota(node, grant, name), node.cfs_period_us)
    else:
        quota = grant.container_quotas.get(name, UNLIMITED_CPU)
    chosen = grant.runtime_cpusets.get(name, NO_CPUS)
    if chosen or grant.held:
        cpus = chosen & pool or pool
        return Assignment(cpus, cpus, quota)
    # A cpuset in use cannot be cleared. With every CPU in it, it inherits just as well. On v1
    # nothing is inherited, and no cpuset may reach beyond its parent's.
    return Assignment(pool, pool if version == 1 else node.online, quota, inherits=True)


def container_quota(node: NodeLimits, grant: PodGrant, container_name: str) -> int:
    """Return the container's CPU quota in microseconds a period, or NO_QUOTA."""
    container = next((c for c in grant.pod.containers if c.name == container_name), None)
    if container is None or grant.cpus.get(container_name):
        return NO_QUOTA
    limit = container_limit(grant.pod, container, "cpu")
    return _quota(node, limit.milli) if limit else NO_QUOTA


def pod_quota(node: NodeLimits, grant: PodGrant) -> int:
    """Return the pod's CPU quota in microseconds a period, or NO_QUOTA."""
    limit = pod_limit(grant.pod, "cpu")
    return NO_QUOTA if limit is None or grant.unthrottled else _quota(node, limit)


def pod_limit(pod: Pod, resource: str) -> int | None:
    """Return the limit that binds the whole pod: millicores for `cpu`, otherwise bytes."""
    # A pod inferred from its sandbox has no containers, which all "declare" vacuously.
    declared = declares_limit(pod, resource) if pod.containers else pod.limits.get(resource)
    if not declared:
        return None
    limit = effective_limits(pod)[resource]
    return limit.milli if resource == "cpu" else limit.value


def _quota(node: NodeLimits, milli: int) -> int:
    return Quota.for_limit(milli, node.cfs_period_us).us if node.cfs_quota else NO_QUOTA
