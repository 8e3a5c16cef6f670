"""Wake-up latency beside noisy neighbours: shared, pinned, and pinned with isolation.

A probe sleeps for a millisecond at a time, and notes how late it wakes. The benchmark starts a
daemon of its own under a cgroup of its own, which knows nothing of other pods: use an idle node.
It needs root and two CPUs. Only --isolate reaches beyond that cgroup.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from corelet.proto.client import Client
from corelet.proto.v1.resource_manager_pb2 import Process

from .harness import p99, table
from .servers import daemon, scratch

ROUNDS = 5

# Each waits for a line, so that it starts in its cgroup, and ends by itself.
PROBE = """
import gc, pathlib, sys, time
end = time.monotonic_ns() + float(input()) * 1e9
pathlib.Path("/proc/self/timerslack_ns").write_text("1")
gc.disable()
late = []
while (asleep := time.monotonic_ns()) < end:
    time.sleep(0.001)
    late.append(time.monotonic_ns() - asleep - 1_000_000)
print(*late)
"""
NOISE = """
import time
end = time.monotonic() + float(input())
block = bytearray(8 << 20)
while time.monotonic() < end:
    bytes(block)
"""


def manifest(name: str, resources: dict[str, object], isolate: str = "") -> dict[str, object]:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": {"corelet/isolate": isolate}},
        "spec": {"containers": [{"name": "main", "resources": resources}]},
    }


@contextmanager
def admitted(client: Client, pod: dict[str, object]) -> Iterator[str]:
    reply = client.admit_pod(pod)
    if not reply.admitted:
        sys.exit(f"{reply.reason}: {reply.message}")
    try:
        yield reply.pod_uid
    finally:
        client.remove_pod(reply.pod_uid)


@contextmanager
def running(client: Client, uid: str, script: str, seconds: float) -> Iterator[Iterator[str]]:
    """Run a script in a pod, or on the host if `uid` is empty. Yield its lines."""
    command, pipe = [sys.executable, "-S", "-c", script], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            if uid:
                client.attach_process(uid, "main", Process(pid=process.pid))
                os.sched_setaffinity(process.pid, range(os.sysconf("SC_NPROCESSORS_CONF")))
            print(seconds, file=process.stdin, flush=True)
            yield process.stdout
        finally:
            process.kill()


def measure(client: Client, seconds: float, isolate: str) -> dict[str, list[int]]:
    """Return each wake-up's lateness in nanoseconds. Cases take turns, so drift hits all alike."""
    whole: dict[str, object] = {"limits": {"cpu": "1", "memory": "256Mi"}}
    cases = {
        "shared": manifest("probe", {"requests": {"cpu": "1"}}),
        "pinned": manifest("probe", whole),
    }
    if isolate:
        cases["pinned with isolation"] = manifest("probe", whole, isolate)
    cpus, lateness = len(client.status().cpus), defaultdict(list)
    with ExitStack() as stack:
        rest = {"cpu": f"{1000 * cpus - 1100}m"}
        neighbours = stack.enter_context(admitted(client, manifest("noise", {"requests": rest})))
        for uid in [neighbours] * 2 * cpus + [""] * (cpus if isolate else 0):
            stack.enter_context(running(client, uid, NOISE, 2 * len(cases) * seconds + 60))
        for name, pod in list(cases.items()) * ROUNDS:
            with admitted(client, pod) as uid, running(client, uid, PROBE, seconds / ROUNDS) as out:
                lateness[name] += map(int, next(out).split())
    return lateness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each case (default: 20)")
    parser.add_argument(
        "--isolate",
        metavar="MEASURE,...",
        default="",
        help="add a case with these, such as processes,interrupts, and busy host processes to all",
    )
    options = parser.parse_args()
    load = os.getloadavg()[0]
    isolation = {"allow": options.isolate.replace(",", " ").split()}
    config = {"kubeReserved": {"cpu": "100m"}, "corelet": {"isolation": isolation}}
    with scratch() as folder, daemon(folder, config, topology=None) as node:
        lateness = measure(node.client, options.seconds, options.isolate)

    print(f"{os.cpu_count()} CPUs, Linux {os.uname().release}, load {load:.1f} beforehand\n")
    rows = []
    for name, late in lateness.items():
        figures = (statistics.median(late), p99(late), max(late))
        rows.append([name, f"{len(late):,}", *(f"{ns / 1000:,.0f}" for ns in figures)])
    table(["Probe", "Wake-ups", "p50, µs", "p99, µs", "Worst, µs"], rows)


if __name__ == "__main__":
    main()
