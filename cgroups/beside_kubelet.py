"""The enforcer for one `kubepods` that a kubelet owns.

It creates, removes and kills nothing. It sets cpusets, and changes quotas only as `quotas` allows.
"""

import errno
import re
from collections.abc import Callable, Collection
from dataclasses import replace

from ..cpumanager.cpuset import CpuSet
from ..kube.pod import Role
from ..systemd.clock import Clock
from .converge import Pass
from .drivers.cgroupfs import Cgroupfs
from .drivers.files import CgroupError
from .drivers.names import Names, leaf_of, parse_pod_cgroup, runtime_id
from .drivers.values import Tree, Values
from .drivers.wanted import PodGrant, Quota, Wanted
from .enforcer import Comparison, Found, Observer, Unaccounted, compare
from .kernel import Dirty, KernelEnforcer
from .quotas import KubeletQuotas, QuotaRule, percent_up
from .readback import Readback
from .watch import ChangedPods

_TRIES = 3
_ID = re.compile("[0-9a-f]{64}")
"""Of a container or a sandbox. Other children of a pod, such as conmon's, have other names."""


class KubeletEnforcer(KernelEnforcer):
    def __init__(
        self, driver: Cgroupfs, names: Names, changed: ChangedPods, clock: Clock, observe: Observer
    ) -> None:
        super().__init__(driver, names, changed, clock, observe)
        self._quotas = KubeletQuotas(driver)
        self._readback = Readback(driver, names)
        self._parents = (names.kubepods, *names.tiers.values())
        self._met: set[str] = set()
        """The cgroups whose cpuset has been right before. Only these can have drifted."""
        self._children: dict[str, dict[str, str]] = {}
        """By UID and id, as each pod's were when it was last read."""

    def inspect(self, wanted: Wanted, uid: str) -> list[Comparison]:
        grant = wanted.pods[uid]
        tree = self._cpusets(wanted, grant)
        for path, quota in self._quotas.wanted(self._quota_rules(grant, tree)).items():
            tree[path] = replace(tree[path], quota=quota)
        return [
            comparison
            for path, values in (self._tier_of(wanted, grant) | tree).items()
            for comparison in compare(self._driver, path, values, required=False)
        ]

    def find_pods(self, wanted: Wanted) -> list[Found] | None:
        return self._readback.pinned_pods(wanted)

    def unaccounted(self, wanted: Wanted, dormant: Collection[str]) -> Unaccounted:
        children = self._layout.children
        paths = (path for parent in self._parents for path in children(parent))
        present = {pod.uid: path for path in paths if (pod := parse_pod_cgroup(path))}
        # A kubelet makes the pod's cgroup long before the sandbox, so an empty one says nothing.
        unknown = frozenset(
            uid
            for uid, path in present.items()
            if uid not in wanted.pods
            and ((uid not in dormant and children(path)) or self._driver.occupied(path))
        )
        sandbox_only = frozenset(uid for uid in unknown if len(children(present[uid])) == 1)
        self._children = {uid: each for uid, each in self._children.items() if uid in wanted.pods}
        outdated = (uid for uid in self._children if self._has_stranger(wanted.pods[uid]))
        gone = wanted.pods.keys() - present.keys()
        return Unaccounted(unknown, frozenset(gone), frozenset(outdated), sandbox_only)

    def confine(self, wanted: Wanted) -> None:
        def confine_once() -> None:
            tree = self._layout.tiers(wanted)
            for path in self._layout.unknown_pods(wanted, everywhere=False):
                tree |= self._layout.unknown_pod(wanted, path)
            self._pass().run(tree)

        _despite_new_cgroups(confine_once)

    def has_shares(self, grant: PodGrant, container_id: str, shares: int) -> bool | None:
        for child in self._layout.children(self._names.pod(grant.pod)):
            if runtime_id(leaf_of(child)) == container_id:
                return self._readback.has_shares(child, shares)
        return None

    def pod_folders(self) -> list[str]:
        return [self._driver.mounts.of["cpuset"] + parent for parent in self._parents]

    def _enforce(self, wanted: Wanted, dirty: Dirty) -> None:
        _despite_new_cgroups(lambda: self._converge(self._pass(), wanted, dirty))

    def _converge(self, run: Pass, wanted: Wanted, dirty: Dirty, *, periodic: bool = False) -> bool:
        layout = self._layout
        if dirty.node or periodic:
            self._check_online(wanted)
        tree = layout.top(wanted) if dirty.node else layout.tiers(wanted) if dirty.pool else {}
        rules = []
        for grant in self._dirty_grants(wanted, dirty):
            with run.step():
                tree |= (cpusets := self._cpusets(wanted, grant))
                rules.append(self._quota_rules(grant, cpusets))
        tree |= self._following_pool(run, wanted, dirty)
        unknown = self._unknown_pods(wanted, dirty)
        for path in unknown:
            with run.step():
                tree |= layout.unknown_pod(wanted, path)
        self._set_cpusets(run, tree, whole=dirty.node)
        if dirty.node or periodic:
            self._bring_back_processes(run, tree)

        for each in rules:
            self._quotas.converge(run, each)
        for path in () if wanted.handed_over else self._released(wanted, dirty, unknown):
            with run.step():
                below = self._driver.subtree(self._driver.mounts.of["cpu"], path)
                self._quotas.converge(run, dict.fromkeys(below, QuotaRule()))
        return True

    def _set_cpusets(self, run: Pass, tree: Tree, *, whole: bool) -> None:
        run.run(tree)
        run.changed = [replace(each, routine=each.cgroup not in self._met) for each in run.changed]
        if whole:
            self._met.clear()
        self._met |= run.present

    def _released(self, wanted: Wanted, dirty: Dirty, unknown: list[str]) -> list[str]:
        """Return pods that may have a quota of corelet's, and are no longer its business."""
        if dirty.node:
            return unknown
        left = (versions for uid, versions in dirty.pods.items() if uid not in wanted.pods)
        return sorted({self._names.pod(pod) for versions in left for pod in versions})

    def _cpusets(self, wanted: Wanted, grant: PodGrant) -> Tree:
        layout, path = self._layout, self._names.pod(grant.pod)
        names = {identity: name for name, identity in grant.container_ids.items()}
        found = {
            child: names.get(runtime_id(leaf_of(child)), "") for child in layout.children(path)
        }
        if grant.other_ids:
            self._children[grant.pod.uid] = {runtime_id(leaf_of(each)): each for each in found}
        missing = [cpus for name, cpus in grant.cpus.items() if name not in found.values()]
        tree: Tree = {}
        for child, name in found.items():
            values = layout.container(wanted, grant, name)
            if grant.held and not name:
                values = self._already_pinned(wanted, child, grant, missing) or values
            tree[child] = values
            for inner in self._readback.levels(child)[1:]:
                inherits = self.version == 2 and not self._readback.own_cpus(inner)
                tree[inner] = replace(values, cpus=None) if inherits else values
        return {path: layout.pod(wanted, grant)} | layout.with_descendants(tree)

    def _has_stranger(self, grant: PodGrant) -> bool:
        children = self._children[grant.pod.uid]
        unknown = children.keys() - {*grant.container_ids.values(), *grant.other_ids}
        return any(
            _ID.fullmatch(each) and self._driver.occupied(children[each]) for each in unknown
        )

    def _already_pinned(
        self, wanted: Wanted, child: str, grant: PodGrant, missing: list[CpuSet]
    ) -> Values | None:
        """Leave a container whose id has yet to be reported where it is, and its quota as it is.

        It is on the CPUs of one that was not found, as after an import, or a shim has made it in
        place of one that was created and never started, whose cgroup CRI-O keeps.
        """
        identity = runtime_id(leaf_of(child))
        is_new = _ID.fullmatch(identity) and identity not in grant.other_ids
        if not (missing or is_new) or not (cpus := self._readback.container_cpus(child)):
            return None
        replaces = is_new and cpus in (*grant.cpus.values(), *grant.pod_pools.values())
        if replaces or any(cpus <= own for own in missing):
            return Values(cpus)
        # An init container's CPUs can include those of another, so the most that match are its own.
        sharing = (grant.cpus[name] for name in sorted(grant.plus_shared) if is_new)
        own = max((each for each in sharing if each <= cpus), key=len, default=None)
        return Values(own | wanted.pool) if own else None

    def _quota_rules(self, grant: PodGrant, cpusets: Tree) -> dict[str, QuotaRule]:
        path, told = self._names.pod(grant.pod), grant.container_quotas or {}
        started = {values.container for values in cpusets.values()} - {""}
        exact = _with_room_to_start(grant, started) if self.version == 1 else grant.pod_quotas
        rules = {path: QuotaRule(exact, lifted=grant.unthrottled or grant.quota_lifted)}
        for child, values in cpusets.items():
            name = values.container
            pinned = bool(grant.cpus.get(name))
            if child != path and (pinned or not grant.quota_lifted):
                exact = (told[name],) if name in told else ()
                rules[child] = QuotaRule(exact, lifted=pinned, container=name)
        return rules


def _with_room_to_start(grant: PodGrant, started: set[str]) -> tuple[Quota, ...]:
    """Return the pod's exact quotas that cannot keep a container from starting unannounced.

    runc rounds the container's quota up, and v1 refuses one that is above its pod's.
    """
    told = grant.container_quotas or {}
    to_come = {c.name for c in grant.pod.containers if c.role is not Role.INIT} - started
    return tuple(
        quota
        for quota in grant.pod_quotas
        if started and all(percent_up(told.get(name, quota)) <= quota.cpus for name in to_come)
    )


def _despite_new_cgroups(converge: Callable[[], object]) -> None:
    """On v1, a cgroup that a runtime made since the listing stops its parent from shrinking."""
    for tries_left in reversed(range(_TRIES)):
        try:
            converge()
        except CgroupError as error:
            if error.errno != errno.EBUSY or not tries_left:
                raise
        else:
            return
