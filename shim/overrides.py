"""What a shim changes in a container's resources. The rest stay as the kubelet set them."""

import posixpath
from typing import Final, NamedTuple

from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..kube.parse.annotations import SHARED_CPUS, words_of
from ..proto.environment import cpu_variables
from ..proto.v1 import resource_manager_pb2 as api
from .inventory import Inventory, Sandbox, cpus_in
from .link import Link

MOUNT_POINT: Final = "/run/corelet-cpus"
NO_QUOTA: Final = -1


class Overrides(NamedTuple):
    """What to lay over the kubelet's values. As in a runtime's update, zero leaves one alone."""

    cpuset: str = ""
    quota: int = 0
    exclusive: str = ""
    """Its own CPUs."""
    shared: str = ""
    """The CPUs that it has beside them, if any. `file` is where the node keeps both up to date."""
    file: str = ""

    @classmethod
    def of(cls, assignment: api.Assignment) -> "Overrides":
        given = assignment.overrides
        return cls(
            given.cpuset,
            given.cpu_quota,
            assignment.exclusive_cpus,
            assignment.shared_cpus,
            assignment.cpus_file,
        )

    @property
    def folder(self) -> str:
        """What to mount at MOUNT_POINT, if anything."""
        return posixpath.dirname(self.file)

    @property
    def environment(self) -> dict[str, str]:
        inside = self.file and f"{MOUNT_POINT}/{posixpath.basename(self.file)}"
        return cpu_variables(self.exclusive, self.shared, inside)

    def apply(self, container: api.Container) -> None:
        """Make an inventory's container what the runtime will hold, and keep a lifted quota."""
        held = container.resources
        if self.quota == NO_QUOTA and held.cpu_quota != NO_QUOTA:
            container.lifted_cpu_quota = held.cpu_quota or NO_QUOTA
        held.MergeFrom(api.Resources(cpuset=self.cpuset, cpu_quota=self.quota))
        if held.cpu_quota != NO_QUOTA:
            container.lifted_cpu_quota = 0


class LastKnown:
    """Stands in for an absent daemon, from the ledger as it last was. It grants nothing new.

    The daemon's last answers may be newer than its last word on the ledger, so what the runtime
    holds for pinned containers counts too.
    """

    def __init__(self, link: Link, inventory: Inventory) -> None:
        self._link = link
        self._inventory = inventory

    def own_cpus(self, sandbox: Sandbox, name: str) -> CpuSet:
        """Return a container's exclusive CPUs, unless another container now runs on them."""
        pod = self._link.pods.get(sandbox.uid)
        # The daemon may have freed an earlier sandbox's CPUs, and not lived to say so.
        if pod is None or pod.phase != "active" or pod.sandbox_id != sandbox.id:
            return NO_CPUS
        known = self._inventory.get(sandbox.uid) or sandbox
        siblings = CpuSet.union(cpus_in(pod.cpus.get(n, "")) for n in known.live_names - {name})
        cpus = cpus_in(pod.cpus.get(name, ""))
        # Only the daemon can take back what the pod may have lent.
        others = siblings | cpus_in(pod.lendable) | self._pinned(but=(sandbox.uid, name))
        return NO_CPUS if cpus & others else cpus

    def can_restart(self, sandbox: Sandbox, name: str) -> bool:
        """Only the daemon can give a container the file that tells it of its shared CPUs."""
        asks = name in words_of(sandbox.message.annotations.get(SHARED_CPUS, ""))
        return not asks and bool(self.own_cpus(sandbox, name))

    def overrides(
        self, sandbox: Sandbox, container: api.Container, runs_on: CpuSet = NO_CPUS
    ) -> Overrides:
        if not sandbox.guaranteed:
            return Overrides()  # Its QoS tier keeps it in the pool.
        own = self.own_cpus(sandbox, container.name)
        pod = self._link.pods.get(sandbox.uid, api.Pod())
        pool = cpus_in(self._link.pool) - self._pinned() or cpus_in(self._link.pool)
        shared = pool if container.name in pod.plus_shared else NO_CPUS
        for cpus in (own, runs_on):
            if cpus and len(cpus) == sandbox.whole_cpus(container.resources):
                return Overrides(str(cpus | shared), NO_QUOTA, str(cpus), str(shared - cpus))
        pool = cpus_in(pod.pod_pools.get(container.name, "")) - self._pinned() or pool
        return Overrides(str(runs_on or own or cpus_in(container.created_cpuset) & pool or pool))

    def _pinned(self, but: tuple[str, str] | None = None) -> CpuSet:
        return CpuSet.union(
            sandbox.pinned_cpus(container)
            for sandbox in self._inventory
            for name, container in sandbox.containers.items()
            if (sandbox.uid, name) != but
        )
