"""Starting pods under a static kubelet alone, and under a kubelet with each of corelet's shims.

It measures the time that a shim adds, and how long shared containers stay on granted CPUs.
"""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from corelet.cpumanager.cpuset import CpuSet
from guest.cluster import POD_SECONDS, STAY, Cluster, clean_cluster
from guest.containers import LOGS, REPORT_CPUS, RunningContainer
from guest.node_services import KUBELET_STATE, KUBELET_URL
from support.pods import app, manifest
from support.waiting import wait_until

from .harness import compared, duration, interleaved, table
from .in_guest import in_test_node, scrape

ROUNDS, PODS = 3, 7
"""In a round, each setup starts so many pods of each kind. The first of each warms up."""
SETUPS = {"No shim": None, "NRI": "nri", "CRI proxy": "cri-proxy"}
RECONCILE_SECONDS = 10
POLL_SECONDS = 0.05
OPERATIONS = ("run_podsandbox", "create_container", "start_container")

_pauses = random.Random(0)


class Start(NamedTuple):
    whole: float
    """From creating the pod until its container prints."""
    sandbox: float
    container: float
    """The kubelet's CreateContainer and StartContainer calls."""
    clearing: float = 0
    """From the grant until the shared container is off its CPUs."""
    was_alone: bool = True


class Round(NamedTuple):
    pinned: list[Start]
    shared: list[Start]


@contextmanager
def node_with(shim: str | None) -> Iterator[tuple[Cluster, Path]]:
    """Yield a new node, and the state file in which its grants appear."""
    # These can be imported only in the guest.
    from guest.beside_kubelet import beside_kubelet, kubelet_fields, start_runtime
    from guest.installation import STATE

    with clean_cluster() as cluster, ExitStack() as stack:
        policy = "none" if shim else "static"
        cluster.configure_kubelet(cpuManagerPolicy=policy, **kubelet_fields(shim))
        start_runtime(cluster, shim)
        if shim:
            stack.enter_context(beside_kubelet(cluster, shim))
        cluster.start_kubelet()
        yield cluster, STATE / KUBELET_STATE.name if shim else KUBELET_STATE


def moment_of(condition: Callable[[], object]) -> float:
    deadline = time.monotonic() + POD_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Waited {POD_SECONDS} s for {condition}")
        time.sleep(POLL_SECONDS)
    return time.monotonic()


def first_line(uid: str) -> list[str]:
    """Return the words that the container printed, after the time that the runtime put first."""
    return [word for log in LOGS.glob(f"*_{uid}/main/0.log") for word in log.read_text().split()]


def start(cluster: Cluster, pod: dict, bystander: RunningContainer, state: Path | None) -> Start:
    """The container's first act is to print where the bystander may run."""
    look = REPORT_CPUS.replace("self", str(bystander.pid))
    pod["spec"]["hostPID"] = True
    pod["spec"]["containers"][0]["command"] = ["sh", "-c", f"{look}; {STAY}"]
    before, created = scrape(KUBELET_URL), time.time()
    uid = cluster.create(pod)["metadata"]["uid"]
    cpus, clearing = CpuSet(), 0.0
    if state:
        granted = moment_of(lambda: uid in state.read_text())
        cpus = CpuSet.parse(json.loads(state.read_text())["entries"][uid]["main"])
        clearing = moment_of(lambda: not CpuSet.parse(bystander.cpus) & cpus) - granted
    printed, *_, seen = wait_until(partial(first_line, uid), "its first line", POD_SECONDS)
    cluster.wait_for_phase(pod["metadata"]["name"], "Running")

    after = scrape(KUBELET_URL)
    sums = 'kubelet_runtime_operations_duration_seconds_sum{{operation_type="{}"}}'.format
    sandbox, *container = (after[name] - before[name] for name in map(sums, OPERATIONS))
    whole = datetime.fromisoformat(printed).timestamp() - created
    return Start(whole, sandbox, sum(container), clearing, not CpuSet.parse(seen) & cpus)


def one_round(shim: str | None) -> Round:
    pinned, shared = [], []
    with node_with(shim) as (cluster, state):
        cluster.run(manifest("bystander", app()))
        bystander = cluster.container("bystander")
        for number in range(PODS):
            # Or every grant would come at the same point of the kubelet's reconcile period.
            time.sleep(_pauses.uniform(0, RECONCILE_SECONDS))
            pinned.append(start(cluster, manifest(f"pinned-{number}", 1), bystander, state))
            shared.append(start(cluster, manifest(f"shared-{number}", app()), bystander, None))
    return Round(pinned[1:], shared[1:])


def clearing_row(name: str, starts: Sequence[Start]) -> list[str]:
    times = [each.clearing for each in starts]
    alone = f"{sum(each.was_alone for each in starts)} of {len(starts)}"
    return [name, duration([statistics.median(times)]), duration([max(times)]), alone]


def measure() -> None:
    cases = (partial(one_round, shim) for shim in SETUPS.values())
    rounds = dict(zip(SETUPS, interleaved(ROUNDS, *cases, warm_up=False), strict=True))

    def starts(setup: str, kind: str) -> list[Start]:
        return [each for round_ in rounds[setup] for each in getattr(round_, kind)]

    def times(setup: str, kind: str, part: str) -> list[float]:
        return [getattr(each, part) for each in starts(setup, kind)]

    table(
        ["Setup", "Median", "Longest", "Off before the container started"],
        (clearing_row(setup, starts(setup, "pinned")) for setup in SETUPS),
    )
    print()
    plain, *shims = SETUPS
    table(
        ["Shim", "Pod", "Part", "With it", "Without", "Ratio"],
        (
            [shim, kind, part, *compared(times(shim, kind, part), times(plain, kind, part))]
            for shim in shims
            for kind in Round._fields
            for part in ("whole", "sandbox", "container")
        ),
    )


def main() -> None:
    in_test_node("kubelet_starting", measure, "2x2x2")
