"""The machine's online CPUs, and the cores, caches, NUMA nodes and sockets that they form."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final

from ..kube.errors import InputError
from .cpuset import NO_CPUS, CpuSet
from .layout import Layout
from .node_sets import NodeGraph

Distances = Mapping[int, Mapping[int, int]]

MAX_NODES: Final = 1024
"""The kernel's limit. Ids from here up stand for CPUs that are in no NUMA node."""


class TopologyError(InputError):
    """A description of a machine that cannot be read."""


@dataclass(frozen=True, slots=True)
class Cpu:
    id: int
    core: int
    socket: int
    node: int | None = None
    l3: int | None = None


class Topology:
    """An immutable machine. Each mapping goes from a unit's id, ascending, to its online CPUs.

    CPUs that are given with the same socket and core are siblings. As in the kubelet, a core's id
    becomes that of its lowest CPU.
    """

    def __init__(
        self,
        cpus: Iterable[Cpu],
        *,
        distances: Distances | None = None,
        slow: CpuSet = NO_CPUS,
        isolated: CpuSet = NO_CPUS,
    ) -> None:
        lowest: dict[tuple[int, int], int] = {}
        self.cpus: Final[Mapping[int, Cpu]] = {
            cpu.id: replace(cpu, core=lowest.setdefault((cpu.socket, cpu.core), cpu.id))
            for cpu in sorted(cpus, key=lambda cpu: cpu.id)
        }
        if not self.cpus:
            raise TopologyError("no CPU is online")
        every = self.cpus.values()
        self.online: Final = CpuSet.of(self.cpus)
        self.cores: Final = _group((cpu.core, cpu.id) for cpu in every)
        self.sockets: Final = _group((cpu.socket, cpu.id) for cpu in every)
        self.numa_nodes: Final = _group((cpu.node, cpu.id) for cpu in every)
        self.l3_caches: Final = _group((cpu.l3, cpu.id) for cpu in every)
        self.threads_per_core: Final = len(self.cpus) // len(self.cores)
        self.slow: Final = CpuSet.union(core for core in self.cores.values() if core & slow)
        """The efficiency cores of a hybrid processor."""
        self.isolated: Final = isolated & self.online
        """CPUs that the kernel keeps out of load balancing (`isolcpus`)."""
        self._distances: Final = distances or {}

    @cached_property
    def nodes(self) -> Mapping[int, CpuSet]:
        """NUMA nodes for placement: they hold every CPU, and never divide a core.

        The CPUs of a socket that are in no node act as one.
        """
        stand_in = MAX_NODES if self.numa_nodes else 0
        homes: dict[int, int] = {}
        for cpu in self.cpus.values():
            if cpu.node is not None:
                homes.setdefault(cpu.core, cpu.node)
        return _group(
            (homes.get(cpu.core, stand_in + cpu.socket), cpu.id) for cpu in self.cpus.values()
        )

    @cached_property
    def caches(self) -> Mapping[int, CpuSet]:
        """The kubelet's uncore groups: the socket stands in for an L3 that is absent or a node."""
        nodes = set(self.nodes.values())
        real = {l3 for l3, cpus in self.l3_caches.items() if cpus not in nodes}
        stand_in = max(real, default=-1) + 1
        return _group(
            (cpu.l3 if cpu.l3 in real else stand_in + cpu.socket, cpu.id)
            for cpu in self.cpus.values()
        )

    @cached_property
    def distances(self) -> Distances:
        """Between any two of `nodes`: the firmware's figure, or else a typical one."""
        socket = {node: self.cpus[min(cpus)].socket for node, cpus in self.nodes.items()}

        def between(a: int, b: int) -> int:
            typical = 10 if a == b else 12 if socket[a] == socket[b] else 32
            return self._distances.get(a, {}).get(b, typical)

        return {a: {b: between(a, b) for b in self.nodes} for a in self.nodes}

    @cached_property
    def layout(self) -> Layout:
        return Layout(
            cores=self.cores,
            caches=self.caches,
            l3_caches=self.l3_caches,
            nodes=self.nodes,
            sockets=self.sockets,
            slow=self.slow,
        )

    @cached_property
    def node_graph(self) -> NodeGraph:
        sockets = [self.cpus[min(cpus)].socket for cpus in self.nodes.values()]
        return NodeGraph(sockets, [list(row.values()) for row in self.distances.values()])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Topology) and self._facts() == other._facts()

    def __hash__(self) -> int:
        return hash(self.online)

    def __repr__(self) -> str:
        return (
            f"<Topology of CPUs {self.online}: {len(self.cores)} cores, "
            f"{len(self.numa_nodes)} NUMA nodes, {len(self.sockets)} sockets>"
        )

    def _facts(self) -> object:
        return self.cpus, self.slow, self.isolated, self.distances


def _group(members: Iterable[tuple[int | None, int]]) -> Mapping[int, CpuSet]:
    masks: dict[int, int] = {}
    for unit, cpu in members:
        if unit is not None:
            masks[unit] = masks.get(unit, 0) | 1 << cpu
    return {unit: CpuSet(masks[unit]) for unit in sorted(masks)}
