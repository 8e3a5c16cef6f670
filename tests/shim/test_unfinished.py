"""Creations and updates that were begun and not finished, or finished behind the plugin's back."""

import pytest

from corelet.proto.cri import cri_pb2 as cri
from corelet.proto.nri import nri_pb2 as nri
from corelet.shim import nri as plugin
from support.builders.pods import app, init, pod
from support.fakes.kubelet import linux_resources
from support.fakes.node import mock_node
from support.waiting import wait_for_value


@pytest.fixture
def plugin_node(daemon):
    with mock_node("nri", daemon) as node:
        yield node


def described(node, container):
    sandboxes, containers = node.runtime.nri_listing()
    [shown] = [each for each in containers if each.id == container.id]
    return {"pod": sandboxes[0], "container": shown}


def test_a_container_that_was_never_started_does_not_hide_its_successor(node):
    abandoned = node.direct.run(pod("a", 1))["main"]
    abandoned.state = cri.CONTAINER_CREATED
    node.direct.start(abandoned.sandbox, app(2))
    # A listing has no order.
    node.runtime.containers[abandoned.id] = node.runtime.containers.pop(abandoned.id)
    node.start_shim()
    wait_for_value(node.cpus, {"a": {"main": "1,5"}}, seconds=10)


def test_an_init_container_that_was_never_started_takes_no_cpu_from_one_that_runs(node):
    node.start_shim()
    sandbox = node.kubelet.run_sandbox(pod("a", init(2), app(2)))
    abandoned = node.kubelet.start(sandbox, init(2))
    node.runtime.exit(abandoned)
    node.runtime.exit(node.kubelet.start(sandbox, init(2)))
    main = node.kubelet.start(sandbox, app(2))
    abandoned.state = cri.CONTAINER_CREATED
    node.stop_shim()
    node.start_shim().run(pod("b", 1))
    assert (node.cpus()["a"]["main"], main.cpus, node.conflicts()) == ("1,5", "1,5", [])


def test_an_update_that_the_plugin_missed_is_learnt_from_the_event_after_it(plugin_node):
    node = plugin_node.start_shim()
    main = node.run(pod("a", 1))["main"]
    main.resources.MergeFrom(linux_resources(app(2).requests, app(2).limits))
    node.runtime.nri.event("PostUpdateContainer", **described(node, main))
    wait_for_value(node.cpus, {"a": {"main": "1,4"}}, seconds=10)


def test_an_update_that_the_runtime_does_not_confirm_is_taken_back(plugin_node, monkeypatch):
    monkeypatch.setattr(plugin, "_UPDATE_SECONDS", 0.1)
    node = plugin_node.start_shim()
    main = node.run(pod("a", 2))["main"]
    node.kubelet.resize(main, app(1))
    larger = nri.LinuxResources(cpu={"shares": {"value": 2048}})
    reply = node.runtime.nri.event(
        "UpdateContainer", **described(node, main), linux_resources=larger
    )
    [update] = nri.ContainerUpdates.FromString(reply).update
    assert update.linux.resources.cpu.cpus == "1,5"
    wait_for_value(node.cpus, {"a": {"main": "1"}}, seconds=10)


def test_a_new_shim_numbers_its_calls_above_those_of_the_last(node):
    node.start_shim().run(pod("a", 2))
    before = node.last_call_number()
    node.stop_shim()
    assert node.start_shim().run(pod("b", 2))["main"].cpus == "2,6"
    assert node.last_call_number() > before > 0
