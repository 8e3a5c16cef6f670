"""The memory and the CPU that an idle daemon takes, with 250 pods.

As root, a second daemon keeps real cgroups for its pods, under a cgroup of its own.
"""

import os
import time
from contextlib import ExitStack

from .harness import table
from .nodes import full_node

SECONDS = 60
"""Six of the periodic passes."""


def main() -> None:
    with ExitStack() as stack:
        nodes = {"Driver `none`, 256 CPUs": stack.enter_context(full_node())}
        if os.geteuid() == 0:
            real = full_node(pinned=0, topology=None)
            nodes["Real cgroups on this machine"] = stack.enter_context(real)
        before = {name: node.cpu_seconds() for name, node in nodes.items()}
        time.sleep(SECONDS)
        rows = (
            [
                name,
                f"{node.process.memory_info().rss / 2**20:.0f} MiB",
                f"{(node.cpu_seconds() - before[name]) / SECONDS:.2%}",
            ]
            for name, node in nodes.items()
        )
        table(["Daemon", "Resident memory", "Idle, of one CPU"], rows)
