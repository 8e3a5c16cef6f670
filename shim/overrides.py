"""What a shim changes in a container's resources. The rest stay as the kubelet set them."""

from typing import Final, NamedTuple

from ..cpumanager.cpuset import CpuSet
from ..proto.v1 import resource_manager_pb2 as api
from .inventory import Sandbox
from .link import Link

CPUS_VARIABLE: Final = "CORELET_CPUS"
NO_QUOTA: Final = -1


class Overrides(NamedTuple):
    """What to lay over the kubelet's values. As in a runtime's update, zero leaves one alone."""

    cpuset: str = ""
    quota: int = 0
    exclusive: bool = False

    def apply(self, container: api.Container) -> None:
        container.resources.MergeFrom(api.Resources(cpuset=self.cpuset, cpu_quota=self.quota))


def overrides_for(container: api.Container, assignment: api.Assignment) -> Overrides:
    if assignment.exclusive:
        return Overrides(assignment.cpuset, NO_QUOTA, exclusive=True)
    held = container.resources
    cpuset = assignment.cpuset
    if assignment.inherits_cpuset:
        cpuset = held.cpuset and assignment.widest_cpuset
    # The kubelet's quota is right, unless it was lifted while the container was pinned.
    return Overrides(cpuset, max(assignment.cpu_quota, 0) if held.cpu_quota < 0 else 0)


def correction_for(container: api.Container, assignment: api.Assignment) -> Overrides | None:
    """Return the update that a running container needs, if any."""
    wanted, held = overrides_for(container, assignment), container.resources
    if wanted.quota and wanted.quota != (held.cpu_quota or NO_QUOTA):
        return wanted
    # The pool changes with every pinned pod. Following it is left to the daemon's writes.
    follows_pool = held.cpuset and not (assignment.exclusive or assignment.inherits_cpuset)
    return None if follows_pool or wanted.cpuset in ("", held.cpuset) else wanted


def last_known(link: Link, sandbox: Sandbox, container: api.Container) -> Overrides:
    """Go by the ledger as it last was. Nobody can have been given these CPUs since."""
    pod = link.pods.get(sandbox.uid)
    if pod is None or pod.phase != "active" or not pod.cpus:
        return Overrides()
    cpus = pod.cpus.get(container.name, "")
    if cpus and len(CpuSet.parse(cpus)) == sandbox.whole_cpus(container.resources):
        return Overrides(cpus, NO_QUOTA, exclusive=True)
    # With no cpuset of its own it would inherit its pod's, and so its siblings' CPUs.
    return Overrides(cpus or link.pool)
