"""Granting CPUs to a pod whose spec is unknown, one container at a time.

Nothing marks its init containers or says how many containers are to come. Two rules keep it from
leaking all the same: a container takes the CPUs of those that have exited first, and the pod never
holds more than its sandbox's total, rounded down.
"""

from ..cpumanager.cpuset import NO_CPUS, CpuSet
from .entry import Entry
from .ledger import Ledger
from .placing import place
from .refusal import Refusal


def inferred_budget(entry: Entry) -> int:
    total = entry.pod.requests.get("cpu")
    return sum(demand.count for demand in entry.demands) if total is None else total.milli // 1000


def grant_container(ledger: Ledger, entry: Entry, name: str, *, relaxed: bool = False) -> Entry:
    """Return the entry with as many CPUs for this container as it is due, or refuse."""
    others = {other: cpus for other, cpus in entry.cpus.items() if other != name}
    demand = next((demand for demand in entry.demands if demand.name == name), None)
    if demand is None:
        return entry.with_(cpus=others)

    busy = CpuSet.union(cpus for other, cpus in others.items() if other in entry.container_ids)
    own = entry.cpus.get(name, NO_CPUS) - busy
    if len(own) == demand.count:
        return entry.with_(cpus={**entry.cpus, name: own})
    if len(busy) + demand.count > inferred_budget(entry):
        raise Refusal(
            "UnexpectedAdmissionError",
            f"Container {name} asks for {demand.count} CPUs while the pod's other containers use "
            f"{len(busy)}, but its sandbox totals {inferred_budget(entry)}.",
        )

    spare = entry.held - busy - own
    # With none of its own it is offered all, and the allocator keeps the best.
    borrowed = CpuSet.of(list(spare)[: max(0, demand.count - len(own))]) if own else spare
    cpus = place(ledger, entry, demands=[demand], keep={name: own | borrowed}, relaxed=relaxed)
    return within_budget(entry.with_(cpus={**entry.cpus, **cpus}))


def within_budget(entry: Entry) -> Entry:
    """Free CPUs that only exited containers have, until the pod holds no more than its budget."""
    excess = len(entry.held) - inferred_budget(entry)
    if excess <= 0:
        return entry
    busy = CpuSet.union(entry.cpus.get(name, NO_CPUS) for name in entry.container_ids)
    surplus = CpuSet.of(list(entry.held - busy)[-excess:])
    return entry.with_(cpus={name: cpus - surplus for name, cpus in entry.cpus.items()})
