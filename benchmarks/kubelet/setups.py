"""Inside the test node: a kubelet alone or with one of corelet's shims, and pods that report."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime

from corelet.cpumanager.cpuset import CpuSet
from guest.cluster import STAY, Cluster, clean_cluster
from guest.containers import LOGS, POD_SECONDS, REPORT_CPUS
from support.builders.pods import app, manifest
from support.waiting import wait_until

SHIMS = {"NRI": "nri", "CRI proxy": "cri-proxy"}
BYSTANDER = "bystander"


@contextmanager
def node_with(shim: str | None, kubelet_policy: str = "none") -> Iterator[Cluster]:
    """Yield a new node on which a Burstable pod runs."""
    # Only the guest can import this.
    from guest.beside_kubelet import beside_kubelet, kubelet_fields, start_runtime

    with clean_cluster() as cluster, ExitStack() as stack:
        cluster.configure_kubelet(cpuManagerPolicy=kubelet_policy, **kubelet_fields(shim))
        start_runtime(cluster, shim)
        if shim:
            stack.enter_context(beside_kubelet(cluster, shim))
        cluster.start_kubelet()
        cluster.run(manifest(BYSTANDER, app()))
        yield cluster


def onlooker(cluster: Cluster, name: str, cpus: int | None) -> dict:
    """Return a pod whose first act is to print where the bystander may run."""
    look = REPORT_CPUS.replace("self", str(cluster.container(BYSTANDER).pid))
    pod = manifest(name, app(cpus))
    pod["spec"]["hostPID"] = True
    pod["spec"]["containers"][0]["command"] = ["sh", "-c", f"{look}; {STAY}"]
    return pod


def first_look(uid: str) -> tuple[float, CpuSet]:
    """Wait for an onlooker. Return when it printed, by the runtime's log, and what it saw."""

    def words() -> list[str]:
        return [w for log in LOGS.glob(f"*_{uid}/main/0.log") for w in log.read_text().split()]

    printed, *_, seen = wait_until(words, "the container's first line", POD_SECONDS)
    return datetime.fromisoformat(printed).timestamp(), CpuSet.parse(seen)
