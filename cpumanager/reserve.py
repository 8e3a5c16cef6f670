"""Choosing the reserved CPUs when the configuration gives only their number."""

from .cpuset import CpuSet
from .packed import take_packed
from .policy import Policy, PolicyError
from .topology import Topology


def pick_reserved(topology: Topology, policy: Policy, count: int) -> CpuSet:
    if count > len(topology.online):
        raise PolicyError(
            f"cannot reserve {count} CPUs: the machine has only {len(topology.online)} online"
        )
    return CpuSet(take_packed(topology.layout, topology.online.mask, count))
