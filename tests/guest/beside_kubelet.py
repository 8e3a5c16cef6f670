"""Inside the guest: corelet installed beside the kubelet, by the steps in docs/kubernetes.md."""

from contextlib import contextmanager
from dataclasses import dataclass
from urllib.error import HTTPError
from urllib.request import urlopen

import psutil

from corelet.cpumanager.cpuset import CpuSet
from corelet.proto.client import Client, Unreachable
from support.kernel import CgroupView
from support.waiting import wait_until

from .cluster import Cluster
from .containers import POD_SECONDS, running_containers
from .installation import installed
from .units import loaded_units, systemctl, unit_property

PROXY_ENDPOINT = "unix:///run/corelet-cri/cri.sock"
NO_QUOTA = "max 100000"

view = CgroupView()


def start_runtime(cluster, shim, driver="systemd"):
    # Under emulation the plugin may not be run at all for two seconds together.
    cluster.start_containerd(driver, disable=shim != "nri", plugin_request_timeout="15s")


def kubelet_fields(shim):
    return {"containerRuntimeEndpoint": PROXY_ENDPOINT} if shim == "cri-proxy" else {}


def quotas(container):
    """Return its pod's and its own. It has two of its own if crun's levels differ."""
    own = dict.fromkeys(map(view.quota, (container.outer_cgroup, container.cgroup)))
    return view.quota(container.pod_cgroup), *own


def http_get(path):
    with urlopen(f"http://127.0.0.1:10270{path}", timeout=60) as reply:
        return reply.read().decode()


def is_ready():
    try:
        http_get("/readyz")
    except HTTPError as error:
        error.close()
        return False
    return True


@dataclass
class Node:
    shim: str
    cluster: Cluster
    client: Client

    @property
    def shim_unit(self):
        return f"corelet-{self.shim}"

    def granted(self):
        """Return the exclusive CPUs of each pod that has any, by container."""
        return {pod.name: dict(pod.cpus) for pod in self.client.list_pods() if pod.cpus}

    def pool(self):
        return self.client.status().default_cpu_set

    def wait_for_listing(self):
        """Wait until the shim that runs now has told the daemon that runs now of every pod."""
        started = psutil.Process(int(unit_property(self.shim_unit, "MainPID"))).create_time()

        def listed():
            return self.client.status().shim_contact.last_listing_unix_seconds >= started

        wait_until(listed, "a listing", POD_SECONDS, despite=Unreachable)

    def broken_promises(self):
        """Hold the ledger against what the kernel says of every process that a pod started with."""
        status = self.client.status()
        broken = [conflict.message for conflict in status.conflicts] + list(status.problems)
        pods = {pod.name: pod for pod in status.pods}
        held = [CpuSet.union(map(CpuSet.parse, pod.cpus.values())) for pod in status.pods]
        if sum(map(len, held)) + len(CpuSet.parse(status.default_cpu_set)) != len(status.cpus):
            broken.append(f"the pods' CPUs {held} and the pool do not add up to the machine")
        for (pod, name), container in running_containers().items():
            own = pods[pod].cpus.get(name) if pod in pods else None
            if pod not in pods:
                broken.append(f"{pod} is not in the ledger")
            elif container.cpus != (own or status.default_cpu_set):
                broken.append(f"{pod}/{name} runs on {container.cpus}, and was given {own}")
            elif own and quotas(container) != (NO_QUOTA, NO_QUOTA):
                broken.append(f"{pod}/{name} is pinned, with the quotas {quotas(container)}")
        return broken

    def wait_for_promises(self):
        def hold():
            broken = self.broken_promises()
            assert not broken, broken
            return True

        despite = (AssertionError, Unreachable, OSError)  # A container may end as it is read.
        wait_until(hold, "every promise to hold", POD_SECONDS / 2, despite=despite)


@contextmanager
def beside_kubelet(cluster, shim):
    """Install corelet on a node whose kubelet has been configured."""
    with installed("--shim", shim, unpacked=True), Client(timeout=120) as client:
        try:
            yield Node(shim, cluster, client)
        finally:
            # It would write to the cgroups as they are wiped. The test may have removed it.
            if running := loaded_units("corelet.service"):
                systemctl("stop", *running)
            cluster.wipe()
