"""Pod-level CPUs through either shim."""

import shutil

import grpc
import pytest

from corelet.kube.encode import pod_to_object
from corelet.proto.cri import cri_pb2 as cri
from corelet.proto.podresources import SERVICE
from corelet.proto.podresources import pod_resources_pb2 as pod_resources
from support.builders.pods import app, block_pod, sharing
from support.daemon import daemon_in_folder
from support.fakes.kubelet import inheriting
from support.fakes.node import kubelet_mode
from support.waiting import wait_for_value, wait_until

A, B = app(2, "a"), sharing()


@pytest.fixture(scope="module")
def daemon():
    with daemon_in_folder() as daemon:
        settings = kubelet_mode(
            daemon,
            featureGates={"PodLevelResourceManagers": True},
            topologyManagerPolicy="best-effort",
            topologyManagerScope="pod",
        )
        daemon.configure(settings)
        yield daemon.start()


def block(node):
    [pod] = node.daemon.client.list_pods()
    return pod.block, dict(pod.cpus), dict(pod.pod_pools)


def test_a_block_is_divided_reported_and_resized(node):
    node.start_shim(api_server=True)
    a, b = node.run(block_pod("p", 4, A, B)).values()
    assert [(a.cpus, a.quota), (b.cpus, b.quota)] == [("1,5", -1), ("2,6", 400_000)]

    socket = node.daemon.socket.parent / "pod-resources" / "kubelet.sock"
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        reply = channel.unary_unary(f"/{SERVICE}/List")(b"", timeout=30)
    [listed] = pod_resources.ListPodResourcesResponse.FromString(reply).pod_resources
    assert [each.cpu_ids for each in (listed, *listed.containers)] == [[1, 2, 5, 6], [1, 5], []]

    # Not every runtime passes a pod's new totals on, but each tells of this container's.
    node.kubelet.resize(b, inheriting(block_pod("p", 6, A, B), B))
    assert (b.cpus, b.quota, node.pool()) == ("2-3,6-7", 600_000, "0,4")
    node.kubelet.resize(b, inheriting(block_pod("p", 3, A, B), B))
    assert block(node) == ("1-2,5", {"a": "1,5"}, {"b": "2"})
    assert node.conflicts() == []


def test_a_claim_raises_limits_and_changes_no_count(node):
    spec = block_pod("p", 4, A, B)
    written = pod_to_object(spec)
    written["status"]["nodeAllocatableResourceClaimStatuses"] = [
        {"containers": ["a", "b"], "mapping": [{"name": "cpu", "quantity": "1"}]},
        {
            "containers": ["a"],
            "overhead": [
                {"name": "cpu", "perPod": "200m", "perContainer": "50m"},
                {"name": "memory", "perPod": "1Mi"},
            ],
        },
    ]
    node.api.put(written)
    node.start_shim(api_server=True)
    sandbox = node.kubelet.run_sandbox(spec)
    a = node.kubelet.start(sandbox, app("3250m", "a", memory="65Mi", requests={"cpu": 2}))
    b = node.kubelet.start(sandbox, app(5, "b", requests={"cpu": 4}))
    assert [(a.cpus, a.quota), (b.cpus, b.quota)] == [("1,5", -1), ("2,6", 500_000)]
    node.kubelet.resize(b, app(4, "b", requests={"cpu": 3}))
    assert (block(node), node.conflicts()) == (("1-2,5", {"a": "1,5"}, {"b": "2"}), [])


def test_a_pod_that_leaves_a_container_nothing_is_refused(node):
    node.start_shim(api_server=True)
    with pytest.raises(grpc.RpcError, match="EmptyPodSharedPoolError"):
        node.run(block_pod("p", 2, A, B))
    assert node.pool() == "0-7"


def test_a_late_spec_makes_the_block_around_what_runs(node):
    spec = block_pod("p", 4, A, B)
    node.start_shim()
    node.kubelet.run(spec)
    node.stop_shim()
    node.api.put(pod_to_object(spec))
    node.start_shim(api_server=True)
    wait_until(lambda: not node.inferred(), "the spec to arrive")
    assert block(node) == ("1-2,5-6", {"a": "1,5"}, {"b": "2,6"})
    assert node.conflicts() == []


def test_totals_that_the_kubelet_read_from_the_pods_cgroup_are_no_resize(node):
    saved = node.daemon.state_file.read_text
    node.start_shim(api_server=True)
    a, b = node.run(block_pod("p", 4, A, B)).values()
    wait_until(lambda: b.id in saved(), "the deferred save")
    before = saved()
    # 4,096 shares are a weight of 157, which reads back as 4,091. The quota has been lifted.
    totals = {"cpu_shares": 4091, "cpu_quota": -1, "cpu_period": 100_000}
    request = cri.UpdatePodSandboxResourcesRequest(pod_sandbox_id=a.sandbox.id, resources=totals)
    node.kubelet.call("UpdatePodSandboxResources", request)
    assert saved() == before
    assert block(node) == ("1-2,5-6", {"a": "1,5"}, {"b": "2,6"})

    node.daemon.stop()
    shutil.rmtree(node.daemon.state_dir)
    node.daemon.start()
    wait_for_value(lambda: [pod.block for pod in node.daemon.client.list_pods()], ["1-2,5-6"])
