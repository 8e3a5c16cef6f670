"""What only the proxy has to get right: it stands in the middle of calls that can fail."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.empty_pb2 import Empty

from corelet.proto.cri import cri_pb2 as cri
from support.builders.pods import app, pod
from support.fakes.kubelet import linux_resources
from support.fakes.node import mock_node
from support.waiting import wait_for_value, wait_until

UNKNOWN = b"\xfa\x07\x03new"  # Field 127.


@pytest.fixture
def node(daemon):
    with mock_node("cri-proxy", daemon) as node:
        yield node


def received(node, method):
    return [data for name, data in node.runtime.received if name == method]


@pytest.mark.parametrize("cpu", [2, "500m"])
def test_an_edited_request_keeps_everything_else(node, cpu):
    sandbox, spec = node.start_shim().kubelet.run_sandbox(pod("a", cpu)), app(cpu)
    request = cri.CreateContainerRequest(pod_sandbox_id=sandbox.id, sandbox_config=sandbox.config)
    config = request.config
    config.metadata.name = "main"
    config.envs.add(key="BINARY", value=b"\xff\0")
    config.linux.resources.CopyFrom(linux_resources(spec.requests, spec.limits))
    for part in (request, config, config.linux, config.linux.resources, request.sandbox_config):
        part.MergeFromString(UNKNOWN)
    node.kubelet.call("CreateContainer", request)

    if cpu == 2:
        config.linux.resources.cpuset_cpus, config.linux.resources.cpu_quota = "1,5", -1
        config.envs.add(key="CORELET_CPUS", value=b"1,5")
    [data] = received(node, "CreateContainer")
    assert cri.CreateContainerRequest.FromString(data) == request
    assert data.count(UNKNOWN) == 5


def test_a_refused_pod_never_reaches_the_runtime(node):
    node.start_shim(api_server=True)
    with pytest.raises(grpc.RpcError) as caught:
        node.run(pod("a", 8))
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert received(node, "RunPodSandbox") == []


def test_a_sandbox_that_fails_to_start_gives_its_cpus_back(node):
    node.start_shim(api_server=True).runtime.fail.add("RunPodSandbox")
    with pytest.raises(grpc.RpcError, match="RunPodSandbox failed"):
        node.run(pod("a", 2))
    wait_for_value(node.pool, "0-7", seconds=10)


def test_a_sandbox_that_fails_to_stop_keeps_its_cpus(node):
    main = node.start_shim().run(pod("a", 2))["main"]
    node.runtime.fail.add("StopPodSandbox")
    with pytest.raises(grpc.RpcError, match="StopPodSandbox failed"):
        node.kubelet.stop_sandbox(main.sandbox)
    assert node.run(pod("b", 2))["main"].cpus == "2,6"


def test_a_resize_that_the_runtime_fails_is_undone(node):
    main = node.start_shim(api_server=True).run(pod("a", 2))["main"]
    node.runtime.fail.add("UpdateContainerResources")
    with pytest.raises(grpc.RpcError, match="UpdateContainerResources failed"):
        node.kubelet.resize(main, app(4))
    wait_for_value(node.cpus, {"a": {"main": "1,5"}}, seconds=10)


def test_a_refused_resize_that_the_runtime_has_made_all_the_same_is_a_conflict(node):
    main = node.start_shim(period=0.05).run(pod("a", 2))["main"]
    node.direct.resize(main, app(8))  # As when an earlier proxy sent it, and died.
    with pytest.raises(grpc.RpcError, match="corelet: "):
        node.kubelet.resize(main, app(8))
    wait_until(node.conflicts, "a conflict")
    assert node.cpus() == {"a": {"main": "1,5"}}


def test_a_listing_that_calls_have_overtaken_undoes_none_of_them(node):
    node.start_shim(api_server=True, period=0.01)
    leaving, growing = (node.run(pod(name, 2))["main"] for name in ("leaving", "growing"))

    node.runtime.hold["ListPodSandbox"] = stale = threading.Event()
    wait_until(lambda: node.runtime.holding, "a listing to be held")
    node.kubelet.stop_sandbox(leaving.sandbox)
    node.kubelet.resize(growing, app(3))
    new = node.run(pod("new", 2))["main"]
    wanted = {"growing": {"main": growing.cpus}, "new": {"main": new.cpus}}

    # The next listing waits too, so that it cannot hide what the stale one did.
    node.runtime.hold["ListPodSandbox"] = threading.Event()
    node.runtime.holding.clear()
    stale.set()
    wait_until(lambda: node.runtime.holding, "the next listing")
    assert node.cpus() == wanted


def test_a_sandbox_that_is_slow_to_start_keeps_its_cpus_meanwhile(node):
    node.start_shim(api_server=True, period=0.01)
    node.runtime.delay["RunPodSandbox"] = slow = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(node.run, pod("a", 2))
        try:
            wait_until(lambda: received(node, "RunPodSandbox"), "the call")
            before = len(received(node, "ListPodSandbox"))
            wait_until(lambda: len(received(node, "ListPodSandbox")) > before + 2, "listings")
            assert node.cpus() == {"a": {"main": "1,5"}}
        finally:
            slow.set()
    assert starting.result()["main"].cpus == "1,5"


def test_lists_that_are_too_large_for_one_message_are_streamed(node):
    for name in "abcdefgh":
        node.direct.run(pod(name, "100m"))
    node.runtime.largest_message = 1000
    node.start_shim()
    with pytest.raises(grpc.RpcError, match=r"the runtime has not listed .*larger than max"):
        node.run(pod("held", 2))
    node.runtime.streams_lists = True
    assert node.run(pod("pinned", 2))["main"].cpus == "1,5"
    assert len(node.cpus()) == 10


def test_a_restored_pod_is_pinned(node):
    node.start_shim().run(pod("before", 2))
    restored = node.direct.run(pod("restored", 2))["main"]
    node.kubelet.call("RestorePod", Empty())
    assert node.cpus()["restored"] == {"main": "2,6"}
    wait_for_value(lambda: restored.cpus, "2,6", seconds=10)


def test_a_repeated_call_that_the_runtime_fails_ousts_nothing(node):
    first = node.start_shim().kubelet.run_sandbox(both := pod("a", app(2), app(2, "second")))
    main = node.kubelet.start(first, app(2))
    node.runtime.fail.add("RunPodSandbox")
    with pytest.raises(grpc.RpcError, match="RunPodSandbox failed"):
        node.kubelet.run_sandbox(both)
    with pytest.raises(grpc.RpcError, match="corelet: Superseded"):
        node.kubelet.start(first, app(2))
    assert (main.cpus, node.kubelet.start(first, app(2, "second")).cpus) == ("1,5", "2,6")


def test_a_correction_does_not_land_on_top_of_a_later_resize(node):
    found = [node.direct.run(pod(name, 2))["main"] for name in "ab"]
    node.runtime.hold["UpdateContainerResources"] = slow = threading.Event()
    node.start_shim()
    wait_until(lambda: node.runtime.holding, "the first correction")
    del node.runtime.hold["UpdateContainerResources"]
    [waiting] = [each for each in found if each.quota > 0]
    node.kubelet.resize(waiting, app("1500m"))
    slow.set()
    # Corrections go out one at a time, so this one follows any that was left.
    last = node.direct.run(pod("c", 1))["main"]
    node.kubelet.call("RestorePod", Empty())
    wait_for_value(lambda: last.quota, -1)
    sent = received(node, "UpdateContainerResources")
    updates = map(cri.UpdateContainerResourcesRequest.FromString, sent)
    assert [u.linux.cpu_quota for u in updates if u.container_id == waiting.id] == [150_000]
