"""The measures on a pod's own cgroups: `memory` and `load-balancing`."""

from collections.abc import Callable, Iterator, Mapping

from ...admission.wishes import Measure
from ...cgroups.cpusets import CPUS, EXCLUSIVE, MEMS, PARTITION, Cpusets
from ...cgroups.names import ancestors_of, parent_of
from ...cpumanager.cpuset import NO_CPUS, CpuSet
from ...host.cpu_lists import CpuLists
from ...state.originals import Record
from .dials import Dial, Need, Unavailable, unchanged


class MemoryPanel:
    """A pod gets the nodes of its CPUs, and each pinned container those of its own."""

    kind = MEMS
    measure = Measure.MEMORY
    nested = True

    def __init__(self, cpusets: Cpusets, cpus: CpuLists) -> None:
        self._cpusets = cpusets
        self._cpus = cpus

    def survey(self, need: Need, records: Mapping[str, Record]) -> Iterator[Dial]:
        every, by_node = self._cpusets.effective("", MEMS), self._cpus.by_node()

        def nodes_of(cpus: CpuSet) -> CpuSet:
            nodes = CpuSet.of(node for node, own in by_node.items() if own & cpus)
            if by_node and not nodes & every:
                raise Unavailable(f"CPUs {cpus} are on NUMA node {nodes}, which has no memory")
            return nodes & every or every

        near: dict[str, CpuSet] = {}
        for pod, held in need.pods.items():
            near[pod] = nodes_of(held)
            for child in self._cpusets.children(pod):
                cpus = self._cpusets.read(child, CPUS)
                if cpus and cpus <= held and nodes_of(cpus) != near[pod]:
                    near[child] = nodes_of(cpus)
        cgroups = [*near, *records]
        if self._cpusets.version == 1:  # Nothing inherits, but a new cgroup is given a copy.
            for cgroup in cgroups:
                cgroups += [each for each in self._cpusets.children(cgroup) if each not in cgroups]

        for cgroup in sorted(set(cgroups), key=lambda path: path.count("/")):
            above = [path for path in (*ancestors_of(cgroup), cgroup) if path in near]
            if (value := self._cpusets.read(cgroup, MEMS)) is not None:
                aim = _within(near[above[-1]]) if above else unchanged
                pod = above[0] if above else cgroup
                yield Dial(cgroup, value or every, aim, parents=(parent_of(cgroup),), pod=pod)

    def write(self, name: str, value: CpuSet) -> None:
        if value == self._cpusets.effective("", MEMS):
            self._cpusets.release(name, MEMS, value)
        else:
            self._cpusets.confine(name, MEMS, value)


class ExclusivePanel:
    """A partition deep in the tree needs its CPUs to be exclusive in every cgroup above it."""

    kind = EXCLUSIVE
    measure = Measure.LOAD_BALANCING
    nested = True

    def __init__(self, cpusets: Cpusets) -> None:
        self._cpusets = cpusets

    def survey(self, need: Need, records: Mapping[str, Record]) -> Iterator[Dial]:
        if need.pods and self._cpusets.version == 1:
            raise Unavailable("cpuset partitions need cgroup v2, and this node has v1")
        below = dict.fromkeys(records, NO_CPUS)
        for pod, held in need.pods.items():
            if self._cpusets.text(pod, CPUS) and self._cpusets.text(pod, EXCLUSIVE) is None:
                raise Unavailable(f"this kernel has no {EXCLUSIVE}, which came with Linux 6.7")
            for cgroup in (*ancestors_of(pod)[1:], pod):
                below[cgroup] = below.get(cgroup, NO_CPUS) | held
        for cgroup in sorted(below, key=lambda path: path.count("/")):
            if (value := self._cpusets.read(cgroup, EXCLUSIVE)) is not None:
                pod = cgroup if cgroup in need.pods else ""
                yield Dial(cgroup, value, below[cgroup].__or__, pod=pod)

    def write(self, name: str, value: CpuSet) -> None:
        self._cpusets.put(name, EXCLUSIVE, value)

    def settled(self, need: Need) -> Need:
        """Leave out the pods whose exclusive CPUs are yet to change."""
        read = self._cpusets.read
        return Need({pod: cpus for pod, cpus in need.pods.items() if read(pod, EXCLUSIVE) == cpus})


class PartitionPanel:
    """The value of a pod's dial is the CPUs of its isolated partition."""

    kind = "isolated partition"
    measure = Measure.LOAD_BALANCING
    nested = False

    def __init__(self, cpusets: Cpusets) -> None:
        self._cpusets = cpusets

    def survey(self, need: Need, records: Mapping[str, Record]) -> Iterator[Dial]:
        for pod in {*need.pods, *records}:
            state, cpus = self._cpusets.text(pod, PARTITION), self._cpusets.read(pod, EXCLUSIVE)
            if state is None or cpus is None:
                continue
            # One that the kernel has made invalid, as after a hotplug, is made anew or undone.
            stands = state == "isolated" if pod in need.pods else state.startswith("isolated")
            aim = need.pods.get(pod, NO_CPUS).__or__
            yield Dial(pod, cpus if stands else NO_CPUS, aim, pod=pod)

    def write(self, name: str, value: CpuSet) -> None:
        cpusets = self._cpusets
        cpusets.put(name, PARTITION, "member")
        if not value:
            return
        # Without this, a partition would take all of the pod's cpuset, the shared pool included.
        if cpusets.read(name, EXCLUSIVE) != value:
            raise Unavailable(f"its {EXCLUSIVE} is not {value}")
        cpusets.put(name, PARTITION, "isolated")
        # The write succeeds whether the kernel accepts the partition or not.
        state, cpus = cpusets.text(name, PARTITION), cpusets.effective(name, CPUS)
        if state != "isolated" or cpus != value:
            cpusets.put(name, PARTITION, "member")
            raise Unavailable(f"the kernel made it {state!r}, on CPUs {cpus}")


def _within(nodes: CpuSet) -> Callable[[CpuSet], CpuSet]:
    return lambda original: original & nodes or nodes
