"""The time that each shim adds to a pod's start, against a kubelet that manages no CPUs.

Whole starts vary by far more than a shim adds. So each of the kubelet's three calls is also split
into the runtime's own work and the rest: the way there and back, and any wait for the plugin.
"""

import statistics
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from guest.cluster import Cluster
from guest.node_services import CONTAINERD_METRICS, KUBELET_URL

from ..harness.figures import compared, duration, interleaved, ratio, table
from ..harness.servers import scrape
from .in_guest import in_test_node
from .nri_tap import Wait, seconds_by_method, tapped_plugin
from .setups import SHIMS, first_look, node_with, onlooker

ROUNDS, PODS = 2, 5
"""In a round, each setup starts so many pods of each kind, after one to warm up."""
KINDS = {"Pinned": 1, "Shared": None}
CALLS = {
    "RunPodSandbox": "run_podsandbox",
    "CreateContainer": "create_container",
    "StartContainer": "start_container",
}
NRI_EVENTS = ("RunPodSandbox", "CreateContainer", "PostStartContainer")
"""The one that the runtime sends during each call."""
DAEMON_URL = "http://127.0.0.1:10270"
STEPS = {
    "Deciding": ("corelet_topology_manager_admission_duration_ms_sum", 0.001),
    "Saving": ("corelet_state_write_duration_seconds_sum", 1),
    "Writing cgroups": ("corelet_cgroup_manager_duration_seconds_sum", 1),
}
"""The daemon's metric for each step, and its unit in seconds."""


class Start(NamedTuple):
    kind: str
    whole: float
    """From creating the pod until its container prints."""
    work: list[float]
    rest: list[float]
    steps: list[float]
    """The daemon's, whether the start waited for them or not."""


def total(samples: dict[str, float], prefix: str) -> float:
    return sum(value for name, value in samples.items() if name.startswith(prefix))


def totals(shim: str | None) -> tuple[list[float], ...]:
    """Return the seconds so far in each call, by the kubelet and by containerd, and each step."""
    daemon = scrape(DAEMON_URL) if shim else {}
    kubelet, runtime = scrape(KUBELET_URL), scrape(f"http://{CONTAINERD_METRICS}/v1")
    asked = 'kubelet_runtime_operations_duration_seconds_sum{{operation_type="{}"}}'
    served = 'grpc_server_handling_seconds_sum{{grpc_method="{}",grpc_service="runtime.v1.'
    return (
        [kubelet[asked.format(operation)] for operation in CALLS.values()],
        [total(runtime, served.format(call)) for call in CALLS],
        [total(daemon, metric) * unit for metric, unit in STEPS.values()],
    )


def start(
    cluster: Cluster, shim: str | None, kind: str, name: str, plugin_waits: list[Wait]
) -> Start:
    pod, before = onlooker(cluster, name, KINDS[kind]), totals(shim)
    plugin_waits.clear()
    created = time.time()
    printed, _ = first_look(cluster.create(pod)["metadata"]["uid"])
    cluster.wait_for_phase(name, "Running")
    asked, served, steps = (
        [now - then for then, now in zip(*pair, strict=True)]
        for pair in zip(before, totals(shim), strict=True)
    )
    by_method = seconds_by_method(plugin_waits)
    waits = [by_method[event] if shim == "nri" else 0.0 for event in NRI_EVENTS]
    work = [whole - wait for whole, wait in zip(served, waits, strict=True)]
    rest = [whole - part for whole, part in zip(asked, work, strict=True)]
    return Start(kind, printed - created, work, rest, steps)


def one_round(shim: str | None) -> list[Start]:
    with node_with(shim) as cluster, tapped_plugin() if shim == "nri" else nullcontext([]) as waits:
        starts = []
        for number in range(PODS + 1):
            for kind in KINDS:
                name = f"{kind.lower()}-{number}"
                if number:
                    starts.append(start(cluster, shim, kind, name, waits))
                else:
                    cluster.run(onlooker(cluster, name, KINDS[kind]))
        return starts


def rows(name: str, shimmed: list[Start], plain: list[Start]) -> Iterator[list[str]]:
    for kind in KINDS:
        these, those = ([s for s in starts if s.kind == kind] for starts in (shimmed, plain))
        usual = [statistics.median(call) for call in zip(*(s.rest for s in those), strict=True)]
        added = [[a - b for a, b in zip(s.rest, usual, strict=True)] for s in these]
        without = [sum(s.work) + sum(usual) for s in these]
        with_it = [sum(s.work) + sum(s.rest) for s in these]
        wholes = compared([s.whole for s in these], [s.whole for s in those])
        by_call = map(duration, zip(*added, strict=True))
        yield [name, kind, *by_call, duration(without), ratio(with_it, without), *wholes]


def measure() -> None:
    cases = (partial(one_round, shim) for shim in (None, *SHIMS.values()))
    plain, *shimmed = (
        [each for round_ in rounds for each in round_]
        for rounds in interleaved(ROUNDS, *cases, warm_up=False)
    )
    calls = [*(f"Added to `{call}`" for call in CALLS), "The calls without that", "Ratio"]
    table(
        ["Shim", "Pod", *calls, "Whole start", "With no shim", "Ratio"],
        (row for pair in zip(SHIMS, shimmed, strict=True) for row in rows(*pair, plain)),
    )
    table(
        ["Shim", "Pod", *STEPS],
        (
            [
                name,
                kind,
                *map(duration, zip(*(s.steps for s in starts if s.kind == kind), strict=True)),
            ]
            for name, starts in zip(SHIMS, shimmed, strict=True)
            for kind in KINDS
        ),
    )


def main() -> None:
    in_test_node("kubelet_shims", measure, "2x2x2")
