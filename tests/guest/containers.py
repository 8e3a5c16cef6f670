"""Inside the guest: containers as the runtime and the kernel know them, with no API server.

A pod is named as the kubelet names it, so a static pod `a` is `a-test-node`.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from support.kernel import allowed_cpus
from support.waiting import wait_until

BUNDLES = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io")
LOGS = Path("/var/log/pods")
POD_SECONDS = 240
REPORT_CPUS = "grep Cpus_allowed_list /proc/self/status"


@dataclass(frozen=True)
class RunningContainer:
    id: str
    pid: int
    cgroup: str

    @property
    def outer_cgroup(self):
        """crun keeps the processes one level down."""
        return self.cgroup.removesuffix("/container")

    @property
    def pod_cgroup(self):
        return self.outer_cgroup.rpartition("/")[0]

    @property
    def cpus(self):
        """The CPUs that its first process may run on, read from the container's own /proc."""
        return allowed_cpus(f"{self.pid}/root/proc/1")

    @property
    def environment(self):
        entries = Path(f"/proc/{self.pid}/environ").read_text().split("\0")[:-1]
        return dict(entry.split("=", 1) for entry in entries)


def running_containers():
    """Return them by (pod, container). A sandbox is its pod's container ""."""
    found = {}
    for bundle in BUNDLES.glob("*"):
        # A container may be starting or stopping just now.
        with suppress(OSError, ValueError):
            notes = json.loads((bundle / "config.json").read_text())["annotations"]
            pid = int((bundle / "init.pid").read_text())
            cgroup = Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::")
            # Until the runtime hands over, the process is not yet the container's command.
            if not Path(f"/proc/{pid}/comm").read_text().startswith(("runc", "crun")):
                pod = notes["io.kubernetes.cri.sandbox-name"]
                name = notes.get("io.kubernetes.cri.container-name", "")
                found[pod, name] = RunningContainer(bundle.name, pid, cgroup)
    return found


def cpus_at_start(pod, container="main"):
    """Return the CPUs that the container's latest run saw as it started. Its log may lag."""

    def reported():
        logs = sorted(LOGS.glob(f"*_{pod}_*/{container}/*.log"), key=os.path.getmtime)
        lines = logs[-1].read_text().splitlines() if logs else []
        return next((line.split()[-1] for line in lines if "Cpus_allowed_list:" in line), None)

    return wait_until(reported, f"the first line of {pod}/{container}", POD_SECONDS)
