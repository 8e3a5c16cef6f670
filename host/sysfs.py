"""Reading a topology from sysfs, as old and new kernels on any architecture present it.

Units are found from the sets of siblings, not from ids: `core_id` repeats within a package on
some machines, and `physical_package_id` is -1 on others.
"""

from collections.abc import Mapping
from pathlib import Path

from ..cpumanager.cpuset import MAX_ID, NO_CPUS, CpuSet
from ..cpumanager.topology import MAX_NODES, Cpu, Distances, Topology, TopologyError
from .core_kinds import slow_by_capacity, slow_by_threads
from .kernel_files import numbered, read_cpu_list, read_cpus, read_number, read_numbers, read_text


def read_sysfs(sys: Path) -> Topology:
    system = sys / "devices" / "system"
    online = _online(system / "cpu")
    folders = {cpu: system / "cpu" / f"cpu{cpu}" for cpu in online}
    node_folders = {
        n: path for n, path in numbered(system / "node", "node").items() if n < MAX_NODES
    }
    cores = _siblings(folders, "thread_siblings", "core_cpus")
    sockets, l3s, nodes = _sockets(folders), _l3_caches(folders), _nodes(node_folders, online)
    cpus = [
        Cpu(cpu, cores.get(cpu, cpu), sockets[cpu], nodes.get(cpu), l3s.get(cpu)) for cpu in online
    ]
    return Topology(
        cpus,
        distances=_distances(node_folders),
        slow=_slow(sys, folders, Topology(cpus)),
        isolated=read_cpu_list(system / "cpu" / "isolated") or NO_CPUS,
    )


def _online(folder: Path) -> CpuSet:
    online = read_cpu_list(folder / "online") or CpuSet.of(
        cpu
        for cpu, path in numbered(folder, "cpu").items()
        if cpu <= MAX_ID and read_number(path / "online") != 0
    )
    if not online:
        raise TopologyError(f"{folder}: no online CPU is listed")
    return online


def _siblings(folders: Mapping[int, Path], old_name: str, new_name: str) -> dict[int, int]:
    """Map each CPU that has such a file to the lowest online CPU of its set."""
    leaders: dict[int, int] = {}
    for cpu, folder in folders.items():
        for name in (old_name, new_name):
            if cpu not in leaders and (
                siblings := read_cpus(folder / "topology", f"{name}_list", name)
            ):
                for sibling in (cpu, *siblings):
                    leaders.setdefault(sibling, cpu)
    return leaders


def _sockets(folders: Mapping[int, Path]) -> dict[int, int]:
    ids = {
        cpu: package
        for cpu, folder in folders.items()
        if (package := read_number(folder / "topology" / "physical_package_id")) is not None
        and package >= 0
    }
    if len(ids) == len(folders):
        return ids
    leaders = _siblings(folders, "core_siblings", "package_cpus")
    numbers: dict[object, int] = {}
    return {
        cpu: numbers.setdefault((ids.get(cpu), leaders.get(cpu)), len(numbers)) for cpu in folders
    }


def _l3_caches(folders: Mapping[int, Path]) -> dict[int, int]:
    leaders: dict[int, int] = {}
    ids: dict[int, int | None] = {}
    for cpu, folder in folders.items():
        if cpu in leaders:
            continue
        for index in numbered(folder / "cache", "index").values():
            if read_number(index / "level") == 3 and read_text(index / "type") != "Instruction":
                ids[cpu] = read_number(index / "id")
                for sharer in (cpu, *(read_cpus(index, "shared_cpu_list", "shared_cpu_map") or ())):
                    leaders.setdefault(sharer, cpu)
                break
    # The kubelet breaks ties by the kernel's ids, so keep them unless some are missing or repeat.
    numbers = {leader: number for leader, number in ids.items() if number is not None}
    if len(set(numbers.values())) < len(ids):
        numbers = {leader: number for number, leader in enumerate(ids)}
    return {cpu: numbers[leader] for cpu, leader in leaders.items()}


def _nodes(folders: Mapping[int, Path], online: CpuSet) -> dict[int, int]:
    nodes: dict[int, int] = {}
    for node, folder in folders.items():
        for cpu in online & (read_cpus(folder, "cpulist", "cpumap") or NO_CPUS):
            nodes.setdefault(cpu, node)
    return nodes


def _distances(folders: Mapping[int, Path]) -> Distances:
    """Each row has one column for every online node, with CPUs or not."""
    rows = {node: read_numbers(folder / "distance") for node, folder in folders.items()}
    if any(len(row) != len(rows) for row in rows.values()):
        return {}
    return {node: dict(zip(rows, row, strict=True)) for node, row in rows.items()}


def _slow(sys: Path, folders: Mapping[int, Path], topology: Topology) -> CpuSet:
    if fast := read_cpu_list(sys / "devices" / "cpu_core" / "cpus"):
        return topology.online - fast if fast & topology.online else NO_CPUS
    if slow := read_cpu_list(sys / "devices" / "cpu_atom" / "cpus"):
        return slow
    capacities = {cpu: read_number(folder / "cpu_capacity") for cpu, folder in folders.items()}
    # With SMT on, x86 reports one capacity for every CPU, even on a hybrid processor.
    return slow_by_capacity(
        {cpu: capacity for cpu, capacity in capacities.items() if capacity}
    ) or slow_by_threads(list(topology.cores.values()))
