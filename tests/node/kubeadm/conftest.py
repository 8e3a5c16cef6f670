import os

import pytest

from guest import kubeadm
from guest.cluster import PODS, Cluster
from guest.containers import POD_SECONDS, cpus_at_start
from guest.layout import KUBELET_PORT_FILE
from guest.node_services import KUBELET_CONFIG, KUBELET_STATE
from guest.units import systemctl
from guest.watching import step
from support.apiserver import ApiError
from support.builders.objects import with_spec
from support.builders.pods import manifest
from support.waiting import wait_until


class JoinedCluster(Cluster):
    def start_pods(self, runtimes, cpus):
        """Have the scheduler place a pod under each runtime, by name. Return their containers."""
        with step(f"starting {', '.join(runtimes)}"):
            for name, runtime in runtimes.items():
                fields = {"runtimeClassName": runtime, "automountServiceAccountToken": False}
                self.create(with_spec(manifest(name, cpus), nodeName="", **fields))
            for name in runtimes:
                cpus_at_start(name)
        return [self.container(name) for name in runtimes]


@pytest.fixture(scope="package")
def joined(tmp_path_factory):
    """Joining takes long, so the tests share the node. Each leaves it as it was."""
    if not KUBELET_PORT_FILE.exists():
        pytest.skip("these need PROFILE=kubeadm")
    os.environ.update(GOMAXPROCS="1", GOGC="400")  # For Helm and kubeadm, as for the services.
    cluster = JoinedCluster()
    with step("kubeadm join"):
        kubeadm.join(cluster.api, tmp_path_factory.mktemp("kubeadm"))
    node = wait_until(
        lambda: cluster.api.get(f"/api/v1/nodes/{kubeadm.NODE}"), "the node", despite=ApiError
    )
    assert node["status"]["nodeInfo"]["containerRuntimeVersion"].startswith("containerd://2.")
    return cluster


@pytest.fixture
def nri_off(joined):
    """As containerd 1.7 comes."""
    kubeadm.CONTAINERD_CONFIG.write_text(f"{kubeadm.CONTAINERD}disable = true\n")
    systemctl("restart", "containerd")
    yield
    kubeadm.CONTAINERD_CONFIG.write_text(kubeadm.CONTAINERD)
    systemctl("restart", "containerd")


@pytest.fixture
def static(joined):
    """The kubelet on policy static, with CPU 0 reserved."""

    def restart_kubelet(config):
        systemctl("stop", "kubelet")
        KUBELET_CONFIG.write_text(config)
        KUBELET_STATE.unlink(missing_ok=True)
        systemctl("start", "kubelet")
        wait_until(KUBELET_STATE.exists, "the kubelet's CPU manager to start", POD_SECONDS)

    stock = KUBELET_CONFIG.read_text()
    restart_kubelet(f'{stock}cpuManagerPolicy: static\nreservedSystemCPUs: "0"\n')
    yield
    restart_kubelet(stock)


@pytest.fixture
def old(joined):
    """A container of two CPUs under each runtime, from before corelet came."""
    yield joined.start_pods({f"old-{name}": name for name in kubeadm.RUNTIMES}, 2)
    joined.api.delete(PODS)
    wait_until(lambda: not joined.api.get(PODS)["items"], "the pods to go", POD_SECONDS)
