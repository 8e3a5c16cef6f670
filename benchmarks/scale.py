"""The real daemon on a full node, and on one ten times the size.

Times are the daemon's own CPU time, which a busy machine disturbs less than the clock. The cgroup
driver is `none`, as no machine at hand has that many CPUs.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from corelet.proto.client import Client, Unreachable

CPUS, PODS, NUMA_NODES = 96, 110, 2
LEAST_SECONDS = 1.0
"""CPU time comes in ticks of 10 ms, so quick work is repeated for this long."""


def listing(times: int, threads: int) -> str:
    cores = times * CPUS // 2
    rows = (
        (cpu, cpu % cores, cpu % cores * times * NUMA_NODES // cores)
        for cpu in range(threads * cores)
    )
    lines = (f"{cpu},{core},{node},{node}\n" for cpu, core, node in rows)
    return "# CPU,Core,Socket,Node\n" + "".join(lines)


def pod(number: int) -> dict[str, Any]:
    """One pod in three is pinned to a core, and has an init container."""

    def container(name: str, cpu: str) -> dict[str, Any]:
        return {"name": name, "resources": {"limits": {"cpu": cpu, "memory": "64Mi"}}}

    spec = {"containers": [container("main", "100m")]}
    if number % 3 == 0:
        spec = {"initContainers": [container("init", "1")], "containers": [container("main", "2")]}
    return {"metadata": {"name": f"pod-{number}"}, "spec": spec}


@contextmanager
def serving(folder: Path) -> Iterator[tuple[psutil.Process, Client]]:
    files = [(f"--{name}", folder / name) for name in ("socket", "state-dir", "config", "topology")]
    command = [sys.executable, "-m", "corelet.cli", "serve", *(f"{k}={v}" for k, v in files)]
    command += ["--cgroup-driver=none", "--metrics-address="]
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon,
        Client(folder / "socket") as client,
    ):
        try:
            while not answers(client):
                if daemon.poll() is not None:
                    raise SystemExit(f"the daemon exited with status {daemon.returncode}")
                time.sleep(0.05)
            yield psutil.Process(daemon.pid), client
        finally:
            daemon.terminate()


def answers(client: Client) -> bool:
    try:
        client.list_pods("no-such-namespace")
    except Unreachable:
        return False
    return True


def cpu_seconds(daemon: psutil.Process) -> float:
    return sum(daemon.cpu_times()[:2])


def cost(daemon: psutil.Process, work: Callable[[], object]) -> float:
    start, repeats = cpu_seconds(daemon), 0
    while (spent := cpu_seconds(daemon) - start) < LEAST_SECONDS:
        work()
        repeats += 1
    return spent / repeats


def measure(folder: Path, times: int) -> dict[str, float]:
    count = times * PODS
    (folder / "config").write_text(json.dumps({"maxPods": count + 1}))
    (folder / "topology").write_text(listing(times, threads=2))

    def admit(number: int) -> str:
        reply = client.admit_pod(pod(number))
        if not reply.admitted:
            raise SystemExit(f"pod {number} was refused: {reply.message}")
        return reply.pod_uid

    def switch_smt() -> None:
        for threads in (1, 2):
            (folder / "topology").write_text(listing(times, threads))
            if bool(client.reload().conflicts) != (threads == 1):
                raise SystemExit("pods should be short of CPUs only while SMT is off")

    with serving(folder) as (daemon, client):
        start = cpu_seconds(daemon)
        for number in range(count):
            admit(number)
        figures = {
            "Admitting every pod": cpu_seconds(daemon) - start,
            "One more admission and its release": cost(
                daemon, lambda: client.remove_pod(admit(3 * count))
            ),
            "Status": cost(daemon, client.status),
            "SMT off and on": cost(daemon, switch_smt),
            "Resident memory after all that": daemon.memory_info().rss,
            "Size of the state file": (folder / "state-dir/cpu_manager_state").stat().st_size,
        }
    return figures | {"Restart": min(restart(folder) for _ in range(3))}


def restart(folder: Path) -> float:
    with serving(folder) as (daemon, _):
        return cpu_seconds(daemon)


def main() -> None:
    with tempfile.TemporaryDirectory() as full, tempfile.TemporaryDirectory() as tenfold:
        small, large = measure(Path(full), 1), measure(Path(tenfold), 10)
    print(f"| Cost of | {10 * PODS} pods on {10 * CPUS} CPUs, against {PODS} on {CPUS} |")
    print("|---|---|")
    for name in small:
        print(f"| {name} | {large[name] / small[name]:.1f} times |")


if __name__ == "__main__":
    main()
