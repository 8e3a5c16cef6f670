"""From the configuration and the machine to the ledger's settings."""

from ..admission.settings import Allocatable, Enforcement, Settings
from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..cpumanager.reserve import pick_reserved
from ..host.machine import Machine
from ..kube.errors import InputError
from ..kube.quantity import ZERO, Quantity
from .config import Config, Mode


def derive_settings(config: Config, machine: Machine, was_reserved: CpuSet = NO_CPUS) -> Settings:
    """`was_reserved` tells a reserved CPU that has gone offline from one that never existed."""
    config.policy.check_machine(machine.topology)
    reserved, reserved_milli = _reserve_cpus(config, machine, was_reserved)
    capacity_milli = 1000 * len(machine.topology.online)
    cpu_milli = max(0, capacity_milli - reserved_milli)
    memory = _less_reserved(config, "memory", machine.memory)
    pids = _less_reserved(config, "pid", machine.pids)

    for_pods = None
    if memory is not None and machine.memory is not None:
        # As on the Node object: huge pages are not ordinary memory, and eviction needs its margin.
        taken = sum(machine.hugepages.values()) + config.eviction_memory(machine.memory)
        for_pods = max(0, memory - taken)
    limited = config.enforce_allocatable
    return Settings(
        topology=machine.topology,
        policy=config.policy,
        reserved=reserved,
        allocatable=Allocatable(cpu_milli=cpu_milli, memory=for_pods, pods=config.max_pods),
        enforcement=Enforcement(
            cpu_milli=cpu_milli if limited else capacity_milli,
            memory=memory if limited else machine.memory,
            pids=pids if limited else machine.pids,
            hugepages=machine.hugepages,
            pod_pids=config.pod_pids_limit,
            cfs_quota=config.cfs_quota,
            cfs_period_us=config.cfs_period_us,
        ),
        standalone=config.mode is Mode.STANDALONE,
    )


def _reserve_cpus(config: Config, machine: Machine, was_reserved: CpuSet) -> tuple[CpuSet, int]:
    """Return the reserved set, and the millicores that pods may not request."""
    online = machine.topology.online
    if config.reserved_cpus:
        if unknown := config.reserved_cpus - online - was_reserved:
            raise InputError(f"reservedSystemCPUs: {unknown} is not among the online CPUs {online}")
        return config.reserved_cpus, 1000 * len(config.reserved_cpus & online)

    amount = config.reserved_cpu_amount
    if amount.value > len(online) and not was_reserved:
        raise InputError(
            f"kubeReserved and systemReserved: {amount} CPUs is more than the {len(online)} online"
        )
    if config.policy.name != "static":
        return NO_CPUS, amount.milli
    amount = amount or Quantity.of(1)
    count = min(amount.value, len(online))
    return pick_reserved(machine.topology, config.policy, count), amount.milli


def _less_reserved(config: Config, resource: str, capacity: int | None) -> int | None:
    if capacity is None:
        return None
    reserved = sum(
        r.get(resource, ZERO).value for r in (config.kube_reserved, config.system_reserved)
    )
    if reserved > capacity:
        raise InputError(
            f"kubeReserved and systemReserved: {resource} totals {reserved}, "
            f"but the machine has {capacity}"
        )
    return capacity - reserved
