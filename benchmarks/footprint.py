"""The memory and the CPU that an idle daemon takes, with 250 pods, beside a bare gRPC server.

As root, a second daemon keeps real cgroups for its pods, under a cgroup of its own.
"""

import os
import statistics
import time
from contextlib import ExitStack
from itertools import pairwise

import psutil

from .harness import ratio, table
from .nodes import full_node
from .servers import bare, cpu_seconds, scratch

ROUNDS, SECONDS = 5, 20
"""A round has two of the periodic passes. One more comes first, for the daemons to settle."""
BARE = "A bare gRPC server"


def main() -> None:
    with ExitStack() as stack:
        servers: dict[str, psutil.Process] = {
            BARE: stack.enter_context(bare(stack.enter_context(scratch()) / "bare", "answer", 0)),
            "Driver `none`, 256 CPUs": stack.enter_context(full_node()).process,
        }
        if os.geteuid() == 0:
            real = full_node(pinned=0, topology=None)
            servers["Real cgroups on this machine"] = stack.enter_context(real).process
        readings: dict[str, list[float]] = {name: [] for name in servers}
        for _ in range(ROUNDS + 1):
            time.sleep(SECONDS)
            for name, process in servers.items():
                readings[name].append(cpu_seconds(process))
        shares = {
            name: [(later - earlier) / SECONDS for earlier, later in pairwise(each)]
            for name, each in readings.items()
        }
        rows = (
            [
                name,
                f"{process.memory_info().rss / 2**20:.0f} MiB",
                f"{statistics.mean(shares[name]):.3%}",
                ratio(shares[name], shares[BARE]),
            ]
            for name, process in servers.items()
        )
        table(["Server", "Resident memory", "Idle, of one CPU", "Against the bare one"], rows)
