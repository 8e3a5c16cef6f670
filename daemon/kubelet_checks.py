"""Whether corelet and the kubelet beside it agree. No I/O."""

from ..cgroups.names import PodCgroup
from ..cpumanager.cpuset import CpuSet
from .config import Config


def disagreements(
    config: Config, reserved: CpuSet, driver: str, root: str, seen: PodCgroup | None = None
) -> list[str]:
    """Return each problem with its remedy. `seen` is a cgroup that the kubelet has really made."""
    kubelet, problems = config.kubelet, []
    if kubelet.policy == "static":
        problems.append(
            "the kubelet runs cpuManagerPolicy static, so both would place CPUs: set it to none, "
            "remove its cpu_manager_state, restart it and reload corelet"
        )
    if kubelet.reserved_cpu_amount.value < len(reserved):
        problems.append(
            f"the kubelet reserves {kubelet.reserved_cpu_amount} CPUs and corelet {len(reserved)}, "
            "so the scheduler can send pods that corelet must refuse: give the kubelet "
            f'reservedSystemCPUs: "{reserved}", restart it and reload corelet'
        )
    if driver == "none":
        driver, seen = config.cgroup_driver or "", None
    # A kubelet takes its driver from the runtime where it can, whatever its file says.
    theirs = seen.driver if seen else kubelet.cgroup_driver
    if driver and theirs not in (None, driver):
        problems.append(
            f"the kubelet uses the cgroup driver {theirs} and corelet {driver}: "
            f"set corelet.cgroupDriver to {theirs} and restart corelet"
        )
    if seen and seen.root.strip("/") != root.strip("/"):
        problems.append(
            f"the kubelet's cgroupRoot is {seen.root} and corelet's {root}: "
            f"set corelet.cgroupRoot to {seen.root} and restart corelet"
        )
    return problems
