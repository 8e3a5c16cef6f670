"""Reading pods back from their cgroups, for a daemon whose ledger may lack them.

This is `layout` and `limits` in reverse. Names are lost, and requests come back rounded.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator

from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..kube.pod import Container, Pod, QosClass
from ..kube.quantity import Quantity
from ..kube.resources import HUGEPAGES_PREFIX
from .drivers.cgroupfs import Cgroupfs
from .drivers.names import Names, PodCgroup, container_name, leaf_of, parse_pod_cgroup, runtime_id
from .drivers.values import (
    MEMORY,
    UNLIMITED,
    UNSET,
    WEIGHT,
    Values,
    container_weight,
    hugetlb,
    pod_weight,
    weights_for,
)
from .drivers.wanted import NO_QUOTA, NodeLimits, PodGrant, Quota, Wanted
from .enforcer import Found

_MILLICORES = range(256_001)  # Weights rise no further.


class Readback:
    def __init__(self, driver: Cgroupfs, names: Names) -> None:
        self._driver = driver
        self._names = names

    def own_pods(self, wanted: Wanted) -> list[Found] | None:
        """Find the pods that corelet made, and that are not wanted."""
        driver, names = self._driver, self._names
        if not driver.children(names.kubepods):
            return None
        pool = self._pool()
        return [
            Found(self._own_pod(path, named, pool, wanted.node), driver.occupied(path))
            for path, named in self._unwanted(wanted, names.kubepods, *names.tiers.values())
            if not driver.is_foreign(path)
        ]

    def pinned_pods(self, wanted: Wanted) -> list[Found] | None:
        """Find a kubelet's pods that run pinned, and are not wanted."""
        if not self._driver.children(self._names.kubepods):
            return None
        pool, unwanted = self._pool(), self._unwanted(wanted, self._names.kubepods)
        return [each for path, named in unwanted for each in self._kubelets_pod(path, named, pool)]

    def levels(self, container: str) -> list[str]:
        """Return a runtime's container cgroup and, if it has one, the child that stands in for it.

        crun keeps the processes, and their limits, in one child. An annotation may name it.
        """
        mount = self._driver.mounts.of["cpuset"]
        children = self._driver.children(container, [mount])
        stands_in = len(children) == 1 and not self._driver.pids(mount + container)
        return [container, *children] if stands_in else [container]

    def container_cpus(self, container: str) -> CpuSet:
        """Return the cpuset that is nearest to a container's processes."""
        return next(filter(None, map(self.own_cpus, reversed(self.levels(container)))), NO_CPUS)

    def has_shares(self, container: str, shares: int) -> bool | None:
        """Return None if the container has no weight to tell by."""
        for path in reversed(self.levels(container)):
            weight = self._driver.read(path, Values(limits={WEIGHT: 0})).limits.get(WEIGHT)
            if weight not in (None, UNSET):
                return weight in weights_for(shares, self._driver.mounts.version)
        return None

    def own_cpus(self, path: str) -> CpuSet:
        return self._driver.read(path, Values(NO_CPUS)).cpus or NO_CPUS

    def _pool(self) -> CpuSet:
        """What corelet last wrote to a tier tells the shared CPUs from the exclusive."""
        return self.own_cpus(self._names.tiers[QosClass.BURSTABLE])

    def _unwanted(self, wanted: Wanted, *parents: str) -> Iterator[tuple[str, PodCgroup]]:
        for path in (child for parent in parents for child in self._driver.children(parent)):
            if (named := parse_pod_cgroup(path)) and named.uid not in wanted.pods:
                yield path, named

    def _kubelets_pod(self, path: str, named: PodCgroup, pool: CpuSet) -> Iterator[Found]:
        cpus: dict[str, CpuSet] = {}
        ids = {}
        for child, own in self._pinned(path, pool, self.container_cpus).items():
            if self._driver.occupied(child):
                name = f"unknown-{len(cpus) + 1}"
                cpus[name], ids[name] = own, runtime_id(leaf_of(child))
        if cpus:
            asks = {name: {"cpu": Quantity.of(len(own))} for name, own in cpus.items()}
            containers = tuple(Container(name, each, each) for name, each in asks.items())
            total = {"cpu": Quantity.of(len(CpuSet.union(cpus.values())))}
            grant = PodGrant(_pod(named, containers, total, {}), cpus, ids, cgroup_parent=path)
            yield Found(grant, occupied=True)

    def _own_pod(self, path: str, named: PodCgroup, pool: CpuSet, node: NodeLimits) -> PodGrant:
        pinned = self._pinned(path, pool, self.own_cpus) if named.qos is QosClass.GUARANTEED else {}
        cpus, containers = {}, []
        for child in self._driver.children(path):
            if (name := container_name(named.uid, leaf_of(child))) is None:
                continue
            requests, limits = self._resources(child, named.qos, container_weight, node)
            if child in pinned:
                cpus[name] = pinned[child]
                requests["cpu"] = limits["cpu"] = Quantity.of(len(cpus[name]))
            containers.append(Container(name, requests, limits))
        requests, limits = self._resources(path, named.qos, pod_weight, node)
        if held := len(CpuSet.union(cpus.values())):
            requests["cpu"] = max(requests["cpu"], Quantity.of(held))
        pod = _pod(named, tuple(containers), requests, limits)
        return PodGrant(pod, cpus, record=self._driver.knobs.record(path))

    def _pinned(
        self, path: str, pool: CpuSet, cpus_of: Callable[[str], CpuSet]
    ) -> dict[str, CpuSet]:
        held = self.own_cpus(path) - pool if pool else NO_CPUS
        children = self._driver.children(path) if held else ()
        return {
            child: cpus & held
            for child in children
            if (cpus := cpus_of(child)) & held
            # It has exclusive plus shared CPUs, or else was just left its pod's cpuset.
            and (cpus <= held or self.has_shares(child, 1024 * len(cpus & held)))
        }

    def _resources(
        self, path: str, qos: QosClass, weigh: Callable[[int, int], int], node: NodeLimits
    ) -> tuple[dict[str, Quantity], dict[str, Quantity]]:
        """Return requests and limits that give the cgroup the values it has."""
        resources = {hugetlb(p): f"{HUGEPAGES_PREFIX}{p >> 10}Ki" for p in node.hugepages}
        resources[MEMORY] = "memory"
        like = Values(quota=Quota.of(NO_QUOTA, 0), limits=dict.fromkeys((*resources, WEIGHT), 0))
        values = self._driver.knobs.read(path, like)
        limits = {
            resource: Quantity.of(amount)
            for key, resource in resources.items()
            if 0 < (amount := values.limits.get(key, 0)) < UNLIMITED
        }
        if values.quota and values.quota.us != NO_QUOTA:
            limits["cpu"] = Quantity.of_milli(-(-1000 * values.quota.us // values.quota.period_us))

        version, weight = self._driver.mounts.version, values.limits.get(WEIGHT, 0)
        milli = bisect_left(_MILLICORES, weight, key=lambda milli: weigh(milli, version))
        requests = {"cpu": Quantity.of_milli(milli)}
        for resource, limit in limits.items():
            if qos is QosClass.GUARANTEED or resource.startswith(HUGEPAGES_PREFIX):
                requests[resource] = limit
        return requests, limits


def _pod(
    named: PodCgroup,
    containers: tuple[Container, ...],
    requests: dict[str, Quantity],
    limits: dict[str, Quantity],
) -> Pod:
    return Pod(
        namespace="",
        name="",
        uid=named.uid,
        qos=named.qos,
        containers=containers,
        requests=requests,
        limits=limits,
    )
