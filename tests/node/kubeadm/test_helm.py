"""The chart and the image, from a node without corelet and back to it."""

import re
import subprocess
from urllib.request import urlopen

import pytest

from corelet.proto.client import Client
from guest.beside_kubelet import NO_QUOTA, quotas
from guest.containers import POD_SECONDS, cpus_at_start, running_containers
from guest.kubeadm import import_image
from guest.layout import CHECKOUT, SHARE
from guest.watching import node_state, step, undisturbed
from support.commands import run
from support.waiting import wait_for_value

CHART = CHECKOUT / "deploy/chart"
INSTALL = ("upgrade", "--install", "corelet", CHART)
UPGRADE = ("upgrade", "corelet", CHART, "--reuse-values")
FLAGS = ("--namespace=kube-system", "--wait", "--timeout=10m")
PREPARE = "--set=node.prepare=true"
METRICS = "http://10.0.2.15:10270/metrics"
PODS = "/api/v1/namespaces/kube-system/pods"
RELEASES = "/api/v1/namespaces/kube-system/secrets?labelSelector=owner=helm"

# The test also waits for the node to join.
pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module", autouse=True)
def image(joined):
    with step("importing the image"):
        import_image(SHARE / "corelet-image.tar")


@pytest.fixture(autouse=True)
def no_release_left(joined):
    yield
    if joined.api.get(RELEASES)["items"]:
        helm("uninstall", "corelet")


def helm(*arguments):
    with step(f"helm {arguments[0]}"):
        return run("helm", *arguments, *FLAGS)


def uninstall(cluster):
    helm("uninstall", "corelet")
    wait_for_value(lambda: cluster.api.get(PODS)["items"], [], POD_SECONDS)


def daemon():
    [found] = [each for (_, name), each in running_containers().items() if name == "daemon"]
    return found


def status():
    with Client(timeout=60) as client:
        return client.status()


def wait_for_reload(cluster, reserved):
    # Any change to the pod has the kubelet renew its ConfigMap now, and not in a minute.
    for pod in cluster.api.get(f"{PODS}?labelSelector=app.kubernetes.io/name")["items"]:
        note = {"metadata": {"annotations": {"test": reserved}}}
        cluster.api.patch(f"{PODS}/{pod['metadata']['name']}", note)
    wait_for_value(lambda: status().reserved, reserved, POD_SECONDS)


def test_from_a_stock_node_and_back_no_pinned_container_moves(joined, nri_off, old):
    """One scenario, since each start of corelet's pod takes minutes here."""
    stock, limited = node_state(), [quotas(each) for each in old]
    with step("a helm install that fails"):
        refused = subprocess.run(["helm", *INSTALL, *FLAGS], capture_output=True, text=True)
    assert refused.returncode
    assert re.search(r"(?s)turn NRI on.*set node\.prepare=true", refused.stderr), refused.stderr
    assert node_state() == stock

    helm(*INSTALL, PREPARE)
    wait_for_value(lambda: sorted(each.cpus for each in old), ["2-3", "4-5"], POD_SECONDS)
    wait_for_value(lambda: [quotas(each) for each in old], [(NO_QUOTA,) * 2] * 2, POD_SECONDS)
    # The specs came by the kubelet's credentials, which the pod found for itself.
    assert not [pod.name for pod in status().pods if pod.inferred]
    assert not status().warnings

    with undisturbed(old):
        first = daemon()
        helm(*UPGRADE, "--set=metrics.expose=true", "--set=credentials=serviceAccount")
        second = daemon()
        assert second != first
        [new] = joined.start_pods({"new": "runc"}, 1)
        assert cpus_at_start("new") == new.environment["CORELET_CPUS"] == "1"
        assert not [pod.name for pod in status().pods if pod.inferred]
        with urlopen(METRICS, timeout=60) as reply:
            assert b"\ncorelet_cpu_manager_exclusive_cpu_allocation_count 5.0\n" in reply.read()

    with undisturbed([*old, new]):
        helm(*UPGRADE, r"--set=settings.reservedSystemCPUs=0\,7")
        wait_for_reload(joined, "0,7")
        helm("rollback", "corelet")
        wait_for_reload(joined, "0")
        assert daemon() == second
        uninstall(joined)
    assert node_state() == stock
    assert [quotas(each) for each in old] == limited
