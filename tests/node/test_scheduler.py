"""From the real scheduler, by the extender, to the real kubelet; and a refused pod's way back.

CPU 0 is reserved, and the NUMA nodes are CPUs 0-3 and 4-7. The scheduler, the extender and the
controller run beside the API server, on the host.
"""

import pytest

from corelet.kube.node_ledger import PLANNED_CPUS, PLURAL
from guest.beside_kubelet import beside_kubelet, start_runtime
from guest.cluster import NODE, PODS, clean_cluster, runnable
from guest.containers import POD_SECONDS
from guest.installation import CONFIG
from guest.layout import KUBECONFIG
from support.builders.pods import init, manifest
from support.cluster import EXTENDED
from support.commands import run
from support.waiting import wait_for_value, wait_until

REPLICA_SETS = "/apis/apps/v1/namespaces/default/replicasets"


def kubectl(*arguments, **options):
    return run("kubectl", f"--kubeconfig={KUBECONFIG}", *arguments, **options)


@pytest.fixture
def node(kubernetes):
    manifests = run("corelet", "scheduler", "--print", "manifests", "-n", "default")
    with clean_cluster() as cluster:
        # First, so that the extender is ready well before the kubelet is.
        kubectl("apply", "--validate=false", "--filename=-", input=manifests)
        try:
            cluster.configure_kubelet()
            start_runtime(cluster, "nri")
            with beside_kubelet(cluster, "nri") as node:
                with CONFIG.open("a") as file:
                    file.write("  topologyManagerPolicy: single-numa-node\n")
                node.client.reload()
                cluster.start_kubelet()
                yield node
        finally:
            cluster.api.delete(REPLICA_SETS)
            kubectl("delete", "--filename=-", input=manifests)


def unbound(name, *containers, scheduler=EXTENDED):
    pod = runnable(manifest(name, *containers))
    del pod["spec"]["nodeName"]
    pod["spec"]["schedulerName"] = scheduler
    return pod


def await_columns(*wanted):
    """The free CPUs, the free cores, the largest pod and the health."""

    def row():
        return tuple(kubectl("get", PLURAL, NODE, "--no-headers").split()[1:5])

    wait_for_value(row, tuple(map(str, wanted)), POD_SECONDS, despite=RuntimeError)


def await_event(cluster, name, reason):
    def messages():
        return [each["message"] for each in cluster.events(name) if each["reason"] == reason]

    return wait_until(messages, f"the Event {reason} of {name}", POD_SECONDS)[-1]


def planned_and_given(cluster, name):
    given = cluster.container(name).cpus
    return cluster.pod(name)["metadata"]["annotations"][PLANNED_CPUS], given


def test_a_pod_waits_until_it_fits_and_one_that_was_bound_blindly_goes_back(node):
    cluster, api = node.cluster, node.cluster.api
    await_columns(7, 3, 4, "Healthy")
    api.create(PODS, unbound("a", init(1), 2))
    api.create(PODS, unbound("b", 2))
    assert planned_and_given(cluster, "a") == ("2-3", "2-3")
    assert planned_and_given(cluster, "b") == ("4-5", "4-5")
    await_columns(3, 1, 2, "Healthy")

    # Three CPUs are free, but in two NUMA nodes.
    api.create(PODS, unbound("c", 3))
    assert "TopologyAffinityError" in await_event(cluster, "c", "FailedScheduling")
    assert "nodeName" not in cluster.pod("c")["spec"]

    labels = {"app": "blind"}
    template = {
        "metadata": {"labels": labels},
        "spec": unbound("blind", 3, scheduler="none")["spec"],
    }
    spec = {"selector": {"matchLabels": labels}, "template": template}
    api.create(REPLICA_SETS, {"metadata": {"name": "blind"}, "spec": spec})

    def replicas():
        found = api.get(f"{PODS}?labelSelector=app=blind")["items"]
        return {each["metadata"]["name"]: each["spec"].get("nodeName") for each in found}

    [first] = wait_until(replicas, "the replica")
    api.create(f"{PODS}/{first}/binding", {"metadata": {"name": first}, "target": {"name": NODE}})
    assert "TopologyAffinityError" in await_event(cluster, first, "HandedBack")
    wait_for_value(lambda: list(replicas().values()), [None], POD_SECONDS)

    cluster.delete("a")
    assert planned_and_given(cluster, "c") == ("1-3", "1-3")
    await_columns(2, 1, 2, "Healthy")
    node.wait_for_promises()
