"""The pod plan: all of a pod's exclusive CPUs, chosen together and within its budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..kube.pod import Role
from .cpuset import CpuSet
from .hints import ProviderHints
from .packed import take_packed
from .policy import Policy
from .refusal import PlacementError
from .topology import Topology


@dataclass(frozen=True, slots=True)
class Pools:
    topology: Topology
    policy: Policy
    reserved: CpuSet
    free: CpuSet


@dataclass(frozen=True, slots=True)
class Demand:
    name: str
    count: int
    role: Role = Role.APP


def budget(demands: Sequence[Demand]) -> int:
    steady = peak = 0
    for demand in demands:
        if demand.role is Role.INIT:
            peak = max(peak, steady + demand.count)
        else:
            steady += demand.count
    return max(steady, peak)


def plan_pod(
    pools: Pools, demands: Sequence[Demand], hints: Sequence[ProviderHints] = ()
) -> dict[str, CpuSet]:
    if pools.policy.name == "none":
        return {}
    layout, free, total = pools.topology.layout, pools.free.mask, budget(demands)
    if total > len(pools.free):
        raise PlacementError(
            "Allocate failed due to not enough cpus available to satisfy request: "
            f"requested={total}, available={len(pools.free)}, which is unexpected"
        )
    plan, held = {}, 0
    for demand in demands:
        if demand.role is not Role.INIT:
            plan[demand.name] = take_packed(layout, free & ~held, demand.count)
            held |= plan[demand.name]
    held |= take_packed(layout, free & ~held, total - held.bit_count())
    for demand in demands:
        if demand.role is Role.INIT:
            plan[demand.name] = take_packed(layout, held, demand.count)
        else:
            held &= ~plan[demand.name]
    return {demand.name: CpuSet(plan[demand.name]) for demand in demands}
