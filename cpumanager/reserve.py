"""Choosing the reserved CPUs when the configuration gives only their number."""

from dataclasses import replace

from .allocator import Allocator
from .cpuset import NO_CPUS, CpuSet
from .policy import Policy, PolicyError
from .topology import Topology


def pick_reserved(topology: Topology, policy: Policy, count: int, last: CpuSet = NO_CPUS) -> CpuSet:
    """Pick as the kubelet does: from the whole machine, with the policy's options.

    The CPUs in `last` are taken only if the others are too few.
    """
    if count > len(topology.online):
        raise PolicyError(
            f"cannot reserve {count} CPUs: the machine has only {len(topology.online)} online"
        )
    layout = topology.layout
    if len(layout.by_width) > 1:  # A reservation need not be whole cores.
        policy = replace(policy, full_pcpus_only=False)
    return CpuSet(Allocator(layout, policy).take(count, layout.online & ~last.mask, layout.online))
