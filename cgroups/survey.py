"""Building the tree of wanted values, with the cgroups that others made and only listing finds.

Those are a runtime's containers, sandboxes and monitors, pods that the daemon has not heard of,
and whatever a workload makes below its own cgroup. Left alone they would run on granted CPUs,
and on v1 they would stop their parents from shrinking.
"""

from dataclasses import replace

from ..cpumanager.cpuset import CpuSet
from ..kube.pod import QosClass
from .cgroupfs import Cgroupfs
from .layout import Layout
from .names import NESTED_CONTAINER, Names, leaf_of, runtime_id
from .values import Tree, Values
from .wanted import NO_QUOTA, PodGrant, Wanted


class Survey:
    def __init__(self, driver: Cgroupfs, names: Names, layout: Layout, *, standalone: bool) -> None:
        self._driver = driver
        self._names = names
        self._layout = layout
        self._standalone = standalone
        self._v1 = driver.mounts.version == 1
        self._mounts = {driver.mounts.of["cpu"], driver.mounts.of["cpuset"]}

    def follows_pool(self, qos: QosClass) -> bool:
        """Tell whether pods of this class must be written to when the pool changes."""
        return self._v1 or qos is QosClass.GUARANTEED

    def pod(self, wanted: Wanted, grant: PodGrant, *, cpus_only: bool = False) -> Tree:
        layout, path = self._layout, self._names.pod(grant.pod)
        values = (layout.pod_cpus if cpus_only else layout.pod)(wanted, grant)
        tree = {path: values}
        if cpus_only and not self._v1 and not grant.held:
            return tree  # Its children inherit.
        container = layout.container_cpus if cpus_only else layout.container
        children, shared = self._containers(path, grant), layout.container_cpus(wanted, grant, None)
        unseen = [cpus for name, cpus in grant.cpus.items() if name not in children.values()]
        for child, name in children.items():
            own = container(wanted, grant, name) if name else self._stranger(child, shared, unseen)
            tree[child] = self._under_quota(child, own, values)
            tree |= self._nested(child, tree[child])
        return tree

    def unknown_pods(self, wanted: Wanted, *, everywhere: bool) -> list[str]:
        """List what lies where pods do, and is not wanted. Tiers that inherit may be skipped."""
        names, found = self._names, []
        for qos in QosClass:
            if everywhere or self.follows_pool(qos):
                parent = names.tiers.get(qos, names.kubepods)
                known = {names.pod(g.pod) for g in wanted.pods.values() if g.pod.qos is qos}
                known.update(names.tiers.values())
                children = self._driver.children(parent, None if everywhere else self._mounts)
                found += [child for child in children if child not in known]
        return found

    def unknown_pod(self, wanted: Wanted, path: str) -> Tree:
        """Confine a pod that has no grant to the pool."""
        in_tier = any(path.startswith(f"{tier}/") for tier in self._names.tiers.values())
        values = self._layout.shared(wanted) if in_tier else Values(wanted.pool)
        return {path: values} | ({} if wanted.handed_over else self._nested(path, values))

    def _containers(self, path: str, grant: PodGrant) -> dict[str, str | None]:
        """Return the pod's children, each with the name of its container if it is one."""
        found: dict[str, str | None] = dict.fromkeys(self._children(path))
        if self._standalone:
            pod = grant.pod
            return found | {self._names.container(pod, c.name): c.name for c in pod.containers}
        names = {identity: name for name, identity in grant.container_ids.items()}
        return {child: names.get(runtime_id(leaf_of(child))) for child in found}

    def _stranger(self, child: str, shared: Values, unseen: list[CpuSet]) -> Values:
        # On the CPUs of a container that was not found, it is that container, whose id has yet to
        # be reported, as after an import or while a shim is away. It must not be moved.
        cpus = self._driver.read(child, shared).cpus if unseen else None
        return Values(cpus) if cpus and any(cpus <= own for own in unseen) else shared

    def _nested(self, top: str, values: Values) -> Tree:
        tree, parents = {}, [(top, values)]
        for parent, above in parents:
            for child in self._children(parent):
                if parent == top and leaf_of(child) == NESTED_CONTAINER and not self._standalone:
                    tree[child] = replace(above, limits={})
                elif self._v1:
                    own = self._within(child, parent, above)
                    tree[child] = self._under_quota(child, own, above)
                else:
                    continue
                parents.append((child, tree[child]))
        return tree

    def _within(self, child: str, parent: str, above: Values) -> Values:
        """Give another's v1 cpuset what v2 would: its part of the parent's, or all."""
        cpus = self._driver.read(child, Values(above.cpus)).cpus
        if cpus is None or not above.cpus:
            return Values()
        if cpus == self._driver.read(parent, Values(above.cpus)).cpus:
            return Values(above.cpus)
        return Values(cpus & above.cpus or above.cpus)

    def _under_quota(self, child: str, values: Values, above: Values) -> Values:
        """On v1, lower a quota that is not corelet's if it would block its parent's."""
        limit = above.quota
        if not self._v1 or values.quota is not None or limit is None or limit.us == NO_QUOTA:
            return values
        found = self._driver.knobs.read(child, Values(quota=limit)).quota
        blocks = found is not None and found.us != NO_QUOTA and found.cpus > limit.cpus
        return replace(values, quota=limit) if blocks else values

    def _children(self, path: str) -> list[str]:
        return self._driver.children(path, self._mounts)
