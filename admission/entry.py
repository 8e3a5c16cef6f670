"""One pod in the ledger. The state file stores these structures as they are."""

from collections.abc import Mapping
from enum import StrEnum
from functools import cached_property
from typing import Any

import msgspec

from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..cpumanager.hints import ProviderHints
from ..cpumanager.plan import Demand
from ..kube.pod import Pod, QosClass, ResourceList
from ..kube.resources import effective_limits, effective_requests, exclusive_cpus


class Phase(StrEnum):
    ACTIVE = "active"
    RELEASING = "releasing"
    """Its processes are being ended. It holds its CPUs until they are gone."""
    DORMANT = "dormant"
    """It has no sandbox. It holds nothing, and gets its CPUs again if they are still free."""


class Origin(StrEnum):
    """Where the entry's `pod` came from."""

    SPEC = "spec"
    INFERRED = "inferred"
    """From a runtime: the sandbox's totals are at pod level, with the containers seen so far."""
    IMPORTED = "imported"
    """From a kubelet's state file, which gives only the UID, container names and CPUs."""


class Owner(msgspec.Struct, frozen=True):
    """A process. The start time tells it from a later one with the same pid."""

    pid: int
    start_time: int


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    pod: Pod
    cpus: Mapping[str, CpuSet] = {}
    """By container name. A set is empty if all of its CPUs have gone offline."""
    phase: Phase = Phase.ACTIVE
    origin: Origin = Origin.SPEC
    shares_only: bool = False
    """Admitted under policy `none`. A change of policy moves no running pod."""
    hints: tuple[ProviderHints, ...] = ()
    nic_nodes: CpuSet = NO_CPUS
    """Where the interface that it names was when it arrived."""
    owner: Owner | None = None
    """The pod is removed when this process exits."""
    sandbox_id: str = ""
    container_ids: Mapping[str, str] = {}
    """The containers that a runtime has created and not stopped. An id is empty until known."""
    awaited: bool = False
    """Dormant because the node rebooted, so likely to return: others take its CPUs last."""

    def with_(self, **changes: Any) -> "Entry":
        """Return a changed copy, or this very entry if nothing differs."""
        changed = msgspec.structs.replace(self, **changes)
        return self if changed == self else changed

    @property
    def live(self) -> bool:
        return self.phase is not Phase.DORMANT

    @property
    def label(self) -> str:
        return self.pod.uid if self.origin is Origin.IMPORTED else self.pod.key

    @cached_property
    def granted(self) -> Mapping[str, CpuSet]:
        """The containers that have exclusive CPUs now."""
        return {name: cpus for name, cpus in self.cpus.items() if cpus} if self.live else {}

    @cached_property
    def held(self) -> CpuSet:
        return CpuSet.union(self.granted.values())

    @cached_property
    def requests(self) -> ResourceList:
        return effective_requests(self.pod)

    @cached_property
    def limits(self) -> ResourceList:
        return effective_limits(self.pod)

    @cached_property
    def demands(self) -> tuple[Demand, ...]:
        """The containers that are due exclusive CPUs."""
        if self.shares_only or self.pod.qos is not QosClass.GUARANTEED:
            return ()
        pod = self.pod
        if self.origin is not Origin.SPEC:
            # Its totals are not pod-level resources, which would rule exclusive CPUs out.
            pod = msgspec.structs.replace(pod, requests={}, limits={})
        counts = ((container, exclusive_cpus(pod, container)) for container in pod.containers)
        return tuple(Demand(c.name, count, c.role) for c, count in counts if count)

    @cached_property
    def unmet(self) -> tuple[Demand, ...]:
        """The demands that have another number of CPUs than they are due."""
        if self.phase is not Phase.ACTIVE:
            return ()
        return tuple(
            demand
            for demand in self.demands
            if len(self.cpus.get(demand.name, NO_CPUS)) != demand.count
            and (self.origin is not Origin.INFERRED or demand.name in self.container_ids)
        )
