"""From a grant until a shared container is off its CPUs: a static kubelet, and each shim."""

import json
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from corelet.cpumanager.cpuset import CpuSet
from guest.containers import POD_SECONDS
from guest.node_services import KUBELET_STATE

from ..harness.figures import duration, table
from .in_guest import in_test_node
from .setups import BYSTANDER, SHIMS, first_look, node_with, onlooker

PODS = 7
"""Of one CPU each, which fills the node."""
CORELET_STATE = Path("/var/lib/corelet/cpu_manager_state")
RECONCILE_SECONDS = 10
POLL_SECONDS = 0.05


def moment_of(condition: Callable[[], object]) -> float:
    deadline = time.monotonic() + POD_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Waited {POD_SECONDS} s for {condition}")
        time.sleep(POLL_SECONDS)
    return time.monotonic()


def grants(shim: str | None) -> Iterator[tuple[float, bool]]:
    """Yield the seconds for each pod, and whether they were over before its container started."""
    state, chance = CORELET_STATE if shim else KUBELET_STATE, random.Random(0)

    def granted(uid: str) -> CpuSet:
        entry = json.loads(state.read_text()).get("entries", {}).get(uid, {})
        return CpuSet.parse(entry.get("main", ""))

    with node_with(shim, "none" if shim else "static") as cluster:
        bystander = cluster.container(BYSTANDER)
        for number in range(PODS):
            # Or every grant would come at the same point of the kubelet's reconcile period.
            time.sleep(chance.uniform(0, RECONCILE_SECONDS))
            uid = cluster.create(onlooker(cluster, f"pod-{number}", 1))["metadata"]["uid"]
            began, cpus = moment_of(partial(granted, uid)), granted(uid)
            ended = moment_of(lambda cpus=cpus: not CpuSet.parse(bystander.cpus) & cpus)
            yield ended - began, not first_look(uid)[1] & cpus


def row(name: str, shim: str | None) -> list[str]:
    times, in_time = zip(*grants(shim), strict=True)
    return [name, duration(times), duration([max(times)]), f"{sum(in_time)} of {PODS}"]


def measure() -> None:
    setups = {"Static kubelet": None, **SHIMS}
    header = ["", "Median", "Longest", "Off before the pinned container started"]
    table(header, (row(*setup) for setup in setups.items()))


def main() -> None:
    in_test_node("kubelet_clearing", measure, "2x2x2")
