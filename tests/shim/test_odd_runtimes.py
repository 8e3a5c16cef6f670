"""Runtimes that say less than containerd, or say it late."""

from functools import partial

import grpc
import pytest

from corelet.kube.pod import QosClass
from corelet.proto.nri import nri_pb2 as nri
from support.builders.pods import app, init, manifest, pod
from support.fakes import kubelet as mock_kubelet
from support.fakes.node import NODE, mock_node
from support.fakes.nri import PluginError
from support.fakes.runtime import WORKLOAD
from support.waiting import wait_for_value, wait_until


@pytest.fixture
def plugin_node(daemon):
    with mock_node("nri", daemon) as node:
        yield node


@pytest.fixture
def terse_node(daemon):
    """Its runtime does not tell the proxy a running sandbox's cgroup."""
    with mock_node("cri-proxy", daemon) as node:
        node.runtime.verbose_status = False
        yield node


@pytest.fixture
def crio_node(daemon):
    with mock_node("nri", daemon, name="cri-o", version="1.34.0") as node:
        yield node


def classes(node):
    return {each.name: each.qos_class for each in node.daemon.client.list_pods()}


@pytest.mark.parametrize("same_sandbox", [True, False])
def test_a_late_event_does_not_bring_a_superseded_container_back(plugin_node, same_sandbox):
    node = plugin_node.start_shim()
    old = node.run(pod("a", 2))["main"]
    [sandbox], [container] = node.runtime.nri_listing()
    node.runtime.exit(old)
    if same_sandbox:
        new = node.kubelet.start(old.sandbox, app(2))
    else:
        node.kubelet.stop_sandbox(old.sandbox)
        new = node.run(pod("a", 2))["main"]
    late = nri.StateChangeEvent(
        event=nri.EVENT_POST_START_CONTAINER, pod=sandbox, container=container
    )
    node.runtime.nri.plugin.call("StateChange", late)
    node.kubelet.resize(new, app(4))
    assert (new.cpus, new.quota) == ("1-2,5-6", -1)


@pytest.mark.parametrize("daemon_is_up", [True, False])
@pytest.mark.parametrize("successor", [True, False])
def test_a_late_call_does_not_bring_a_stopped_sandbox_back(node, successor, daemon_is_up):
    node.start_shim(api_server=True, on_daemon_down="open")
    old = node.run(pod("a", 2))["main"].sandbox
    node.kubelet.stop_sandbox(old)
    if successor:
        node.run(pod("a", 2))
    if not daemon_is_up:
        node.daemon.stop()
    with pytest.raises(grpc.RpcError, match="corelet: Superseded"):
        node.kubelet.start(old, app(2))
    node.kubelet.remove_sandbox(old)
    if not daemon_is_up:
        node.daemon.start()
    assert node.run(pod("b", 2))["main"].cpus == ("2,6" if successor else "1,5")
    assert node.api.events == []


def test_a_repeated_creation_does_not_oust_the_container_that_followed(plugin_node):
    node = plugin_node.start_shim()
    old = node.run(pod("a", 2))["main"]
    [sandbox], [container] = node.runtime.nri_listing()
    node.runtime.exit(old)
    new = node.kubelet.start(old.sandbox, app(2))
    with pytest.raises(PluginError, match="Superseded"):
        node.runtime.nri.event("CreateContainer", pod=sandbox, container=container)
    node.kubelet.resize(new, app(4))
    assert new.cpus == "1-2,5-6"


def test_an_update_that_crio_fails_does_not_leave_the_plugin_without_events(crio_node):
    node = crio_node
    node.runtime.not_updatable.add(node.direct.run(pod("stuck", 2))["main"].id)
    assert node.start_shim().run(pod("a", 2))["main"].cpus == "2,6"
    assert node.runtime.nri.failed_syncs == 0


def test_a_crio_pod_that_is_between_containers_keeps_its_cpus(crio_node):
    node = crio_node.start_shim()
    node.kubelet.stop_sandbox(node.run(pod("a", 2))["main"].sandbox)
    between = node.run(pod("a", 2))["main"]
    node.kubelet.stop_sandbox(node.run(pod("stopped", 2))["main"].sandbox)
    node.runtime.exit(between)
    node.stop_shim()
    node.start_shim()
    assert node.run(pod("b", 5))["main"].cpus == "2-4,6-7"
    assert node.kubelet.start(between.sandbox, app(2)).cpus == "1,5"


def test_a_failed_resize_goes_back_to_the_last_amounts_though_crio_lists_the_first(daemon):
    with mock_node("cri-proxy", daemon, name="cri-o", version="1.34.0") as node:
        main = node.start_shim().run(pod("a", 2))["main"]
        node.kubelet.resize(main, app(4))
        node.stop_shim()
        node.restart_runtime()
        assert main.resources.cpu_shares == 2048
        node.start_shim().runtime.fail.add("UpdateContainerResources")
        for _ in range(2):  # The kubelet tries again.
            with pytest.raises(grpc.RpcError, match="UpdateContainerResources failed"):
                node.kubelet.resize(main, app(6))
            assert node.cpus() == {"a": {"main": "1-2,5-6"}}


def test_a_cpuset_that_crio_chose_is_kept_less_the_granted_cpus(crio_node):
    def start(name):
        shared = pod(name, app(1, memory=None))
        return node.kubelet.run(shared, annotations={WORKLOAD: "{}"})["main"]

    node = crio_node
    before = start("before")
    node.start_shim()
    after = start("after")
    node.restart_runtime()
    assert node.corrected(before, after) == [("0-1", 100000)] * 2
    assert node.run(pod("pinned", 2))["main"].cpus == "1,5"
    for each in (before, after):
        node.kubelet.resize(each, app("500m", memory=None))
    assert (before.cpus, after.cpus, start("last").cpus) == ("0", "0", "0")


@pytest.mark.parametrize("shim", ["nri", "cri-proxy"])
def test_a_pods_new_total_counts_though_the_runtime_still_reports_the_first(daemon, shim):
    with mock_node(shim, daemon, version="2.2.0") as node:
        sandbox = node.start_shim().kubelet.run_sandbox(pod("a", app(1), app(1, "second")))
        node.kubelet.start(sandbox, app(1))
        node.kubelet.resize_sandbox(sandbox, pod("a", app(1), app(2, "second")))
        node.restart_runtime()
        start = partial(node.kubelet.start, sandbox, app(2, "second"))
        assert wait_until(start, "the runtime", 5, despite=grpc.RpcError).cpus == "1,5"


@pytest.mark.parametrize(("name", "source"), [(f"etcd-{NODE}", ""), ("renamed", "file")])
def test_a_static_pod_is_found_unmarked_or_by_the_uid_in_its_file(plugin_node, name, source):
    plugin_node.add_static_pod("etcd.yaml", manifest("etcd", init(4), app(2), uid="own"))
    plugin_node.start_shim().kubelet.run_sandbox(pod(name, init(4), app(2), uid="own"), source)
    assert plugin_node.cpus() == {name: {"init": "1-2,5-6", "main": "1,5"}}


def test_a_pod_that_requests_only_memory_is_not_taken_for_guaranteed(terse_node):
    terse_node.direct.run(pod("a", app(None)))
    terse_node.start_shim()
    wait_for_value(lambda: classes(terse_node), {"a": "Burstable"}, seconds=10)


def test_limits_tell_a_guaranteed_pod_where_oom_scores_are_not_reported(terse_node, monkeypatch):
    monkeypatch.setattr(mock_kubelet, "OOM_SCORES", dict.fromkeys(QosClass, 0))
    terse_node.direct.run(pod("a", 2))
    terse_node.direct.run(pod("b", app(2, memory=None)))
    terse_node.start_shim()
    wanted = {"a": "Guaranteed", "b": "Burstable"}
    wait_for_value(lambda: classes(terse_node), wanted, seconds=10)


def test_a_class_guessed_for_an_empty_sandbox_gives_way_to_the_real_one(terse_node):
    sandbox = terse_node.direct.run_sandbox(pod("a", 2))
    terse_node.start_shim()
    wait_for_value(terse_node.inferred, ["a"], seconds=10)
    assert terse_node.kubelet.start(sandbox, app(2)).cpus == "1,5"
