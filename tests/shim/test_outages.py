"""Either side may be down. Each test ends with the daemon having caught up."""

import shutil
import signal
from contextlib import contextmanager
from functools import partial

import grpc
import pytest
from msgspec.structs import replace

from corelet.proto.cri import cri_pb2 as cri
from corelet.shim import nri, proxy
from support.builders.pods import app, init, pod
from support.fakes.node import NODE, kubelet_mode, mock_node
from support.waiting import wait_for_value, wait_until

POOL = "0,3-4,7"
OWN_LABEL = {"app.kubernetes.io/name": "corelet"}


def values(*containers):
    return [(each.cpus, each.quota) for each in containers]


@contextmanager
def held_back():
    with pytest.raises(grpc.RpcError, match="corelet: exclusive CPUs need the daemon"):
        yield


def test_only_a_new_pinned_container_waits_for_the_daemon(node):
    node.start_shim(api_server=True, own_namespace="corelet")
    mixed = node.run(pod("mixed", app(2), app("500m", "helper")))
    leaving = node.run(pod("leaving", 2))["main"]
    node.daemon.stop(signal.SIGKILL)

    waiting = node.kubelet.run_sandbox(pod("waiting", 2))
    with held_back():
        node.kubelet.start(waiting, app(2))
    shared = [node.run(pod("burstable", app(2, memory=None))), node.run(pod("fraction", "500m"))]
    assert values(*(each["main"] for each in shared)) == [("", 200000), (POOL, 50000)]
    static = node.kubelet.run(pod(f"etcd-{NODE}", 1), source="file")["main"]
    own = node.run(pod("corelet-x", 1, namespace="corelet", labels=OWN_LABEL))["main"]
    assert values(static, own) == [(POOL, 100000)] * 2

    node.kubelet.resize(mixed["main"], app(2, memory="1Gi"))
    node.runtime.exit(mixed["helper"])
    helper = node.kubelet.start(mixed["main"].sandbox, app("500m", "helper"))
    assert values(mixed["main"], helper) == [("1,5", -1), (POOL, 50000)]
    node.kubelet.stop_sandbox(leaving.sandbox)

    node.daemon.start()
    started = node.kubelet.start(waiting, app(2))
    wait_for_value(lambda: [quota for _, quota in node.corrected(static, own)], [-1, -1])
    wait_for_value(lambda: node.corrected(shared[1]["main"]), [("0-7", 50000)])
    assert node.cpus() == {
        "mixed": {"main": "1,5"},
        "waiting": {"main": started.cpus},
        f"etcd-{NODE}": {"main": static.cpus},
        "corelet-x": {"main": own.cpus},
        "burstable": {},
        "fraction": {},
    }
    assert (len(node.pool().split(",")), node.conflicts()) == (2, [])


def test_open_starts_containers_unpinned_and_they_are_pinned_as_cpus_allow(node):
    node.daemon.reload(kubelet_mode(node.daemon, onDaemonDown="open"))
    node.start_shim()
    first = node.run(pod("first", 4))["main"]
    held = first.cpus
    node.daemon.stop()
    fits, too_big = (node.run(each)["main"] for each in (pod("fits", 2), pod("too-big", 4)))
    assert values(fits, too_big) == [(POOL, 200000), (POOL, 400000)]

    node.daemon.configure(kubelet_mode(node.daemon))
    node.daemon.start()
    wait_for_value(lambda: node.corrected(fits), [("3,7", -1)])
    assert (first.cpus, node.conflicts()) == (held, ["too-big"])
    node.kubelet.stop_sandbox(first.sandbox)
    assert (node.cpus()["too-big"], node.conflicts()) == ({"main": held}, [])


@pytest.mark.parametrize("own_namespace", [None, "corelet"])
def test_a_label_alone_exempts_no_pod(node, own_namespace):
    node.start_shim(own_namespace=own_namespace).run(pod("big", 6))
    with pytest.raises(grpc.RpcError, match="not enough cpus"):
        node.run(pod("tenant", 4, labels=OWN_LABEL))
    node.daemon.stop()
    with held_back():
        node.run(pod("another", 1, labels=OWN_LABEL))


@pytest.mark.parametrize("asks_for", [2, 3])
def test_a_container_that_has_run_restarts_on_its_cpus_without_the_daemon(node, asks_for):
    old = node.start_shim().run(pod("a", 2))["main"]
    node.daemon.stop()
    node.runtime.exit(old)
    assert node.kubelet.start(old.sandbox, app(asks_for)).cpus == "1,5"


def test_a_container_that_gave_up_its_cpus_without_the_daemon_joins_the_pool(node):
    main = node.start_shim().run(pod("a", 2))["main"]
    node.daemon.stop(signal.SIGKILL)
    node.kubelet.resize(main, app("1500m"))
    node.daemon.start()
    wait_for_value(node.cpus, {"a": {}})
    wait_for_value(lambda: node.corrected(main), [("0-7", 150000)])


def test_it_does_not_restart_on_cpus_that_a_sibling_now_runs_on(node):
    both = node.start_shim(api_server=True).run(pod("a", init(2), app(2)))
    node.daemon.stop()
    with held_back():
        node.kubelet.start(both["init"].sandbox, init(2))


def test_after_one_timeout_a_hung_daemon_is_not_waited_for_until_it_answers(node, monkeypatch):
    monkeypatch.setattr(proxy, "_PATIENCE_SECONDS", 1)
    node.runtime.stop()
    node.runtime.nri_options["seconds"] = 1.5
    node.runtime.start()
    sandbox = node.start_shim().kubelet.run_sandbox(pod("pinned", 2))
    node.daemon.process.send_signal(signal.SIGSTOP)
    try:
        node.run(pod("first", app(1, memory=None)))
        # A call that waited now would outlast the kubelet's patience.
        monkeypatch.setattr(proxy, "_PATIENCE_SECONDS", 600)
        monkeypatch.setattr(nri, "_SHARE_OF_TIMEOUT", 400)
        node.kubelet.timeout = 10
        later = node.run(pod("later", app(1, memory=None)))["main"]
        node.kubelet.resize(later, app(2, memory=None))
        node.kubelet.stop_sandbox(later.sandbox)
        with held_back():
            node.kubelet.start(sandbox, app(2))
    finally:
        node.daemon.process.send_signal(signal.SIGCONT)
    retry = partial(node.kubelet.start, sandbox, app(2))
    assert wait_until(retry, "the daemon", despite=grpc.RpcError).cpus == "1,5"
    assert node.proxied or len(node.runtime.nri.registrations) == 1


def test_a_daemon_that_lost_its_state_moves_no_container(node):
    node.start_shim(on_daemon_down="closed")
    gone, *kept = (node.run(pod(name, 2))["main"] for name in "abc")
    node.kubelet.stop_sandbox(gone.sandbox)
    node.daemon.stop(signal.SIGKILL)
    shutil.rmtree(node.daemon.state_dir)
    node.daemon.start()
    assert node.run(pod("d", 3))["main"].cpus == "1,4-5"
    assert values(*kept) == [("2,6", -1), ("3,7", -1)]
    assert node.cpus() == {"b": {"main": "2,6"}, "c": {"main": "3,7"}, "d": {"main": "1,4-5"}}


def test_a_hung_daemon_gets_an_error_to_the_runtime_before_the_plugin_is_dropped(daemon):
    with mock_node("nri", daemon, seconds=None) as node:
        sandbox = node.start_shim().kubelet.run_sandbox(pod("a", 2))
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            with held_back():
                node.kubelet.start(sandbox, app(2))
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        retry = partial(node.kubelet.start, sandbox, app(2))
        assert wait_until(retry, "the daemon", despite=grpc.RpcError).cpus == "1,5"
        assert len(node.runtime.nri.registrations) == 1


@pytest.mark.parametrize("verbose_status", [True, False])
def test_a_returning_shim_reports_what_came_and_went(node, verbose_status):
    node.runtime.verbose_status = verbose_status
    node.start_shim()
    stays, leaves, shrinks = (node.run(pod(name, 2))["main"] for name in ("stays", "b", "shrinks"))
    node.stop_shim()

    node.direct.stop_sandbox(leaves.sandbox)
    node.direct.resize(shrinks, app(1))
    came = node.direct.run(pod("came", init(1), app(2)))["main"]
    shared = [
        node.direct.run(each)["main"]
        for each in (pod("burstable", app(1, memory=None)), pod("fraction", "10m"), pod("effort"))
    ]

    node.start_shim()
    wait_for_value(lambda: values(stays, shrinks, came), [("1,5", -1), ("3", -1), ("2,6", -1)])
    assert values(*shared) == [("", 100000), ("", 1000), ("", 0)]
    classes = {each.name: each.qos_class for each in node.daemon.client.list_pods()}
    assert classes == dict.fromkeys(["stays", "shrinks", "came", "fraction"], "Guaranteed") | {
        "burstable": "Burstable",
        "effort": "BestEffort",
    }
    assert node.pool() == "0,4,7"


def test_a_shim_that_cannot_reach_the_runtime_reports_nothing(node):
    main = node.start_shim(period=0.02).run(pod("a", 2))["main"]
    node.runtime.stop()
    node.daemon.restart()
    assert node.cpus() == {"a": {"main": "1,5"}}

    main.sandbox.ready, main.sandbox.pid, main.state = False, 0, cri.CONTAINER_EXITED
    node.runtime.start()
    wait_for_value(node.pool, "0-7")


def test_the_periodic_pass_restores_what_the_daemon_was_made_to_forget(node):
    main = node.start_shim(period=0.05).run(pod("a", 2))["main"]
    node.daemon.client.stop_sandbox(main.sandbox.config.metadata.uid, removed=True)
    wait_for_value(node.cpus, {"a": {"main": "1,5"}})


def test_without_the_daemon_a_new_sandbox_does_not_get_the_last_ones_cpus(node):
    node.start_shim()
    first = node.kubelet.run(static := pod(f"etcd-{NODE}", 2), source="file")["main"]
    node.run(pod("later", "500m"))  # By now the shim has heard of the grant.
    node.daemon.stop(signal.SIGKILL)
    node.kubelet.stop_sandbox(first.sandbox)
    second = node.kubelet.run(static, source="file")["main"]
    assert values(first, second) == [("1,5", -1), ("0,2-4,6-7", 200000)]


def test_a_static_pod_starts_even_when_it_is_refused(node):
    big = node.start_shim().run(pod("big", 6))["main"]
    static = replace(pod(f"etcd-{NODE}", 2), uid="0123456789abcdef" * 2)
    [(cpus, quota)] = values(node.kubelet.run(static, source="file")["main"])
    # It is given the pool or, if a listing has got its pod in by then, inherits it from the pod.
    assert cpus in ("0,4", "0-7")
    assert quota == 200000
    wait_for_value(node.conflicts, [static.name])
    node.kubelet.stop_sandbox(big.sandbox)
    assert node.cpus() == {static.name: {"main": "1,5"}}


def test_a_static_kubelets_containers_stay_put_or_are_set_free(node):
    pinned = node.direct.run(pod("pinned", 2))["main"]
    shared = node.direct.run(pod("shared", app("417m", memory=None)))["main"]
    pinned.resources.cpuset_cpus, pinned.resources.cpu_quota = "3,7", -1
    shared.resources.cpuset_cpus = "0-2,4-6"
    node.start_shim()
    wait_for_value(lambda: values(pinned, shared), [("3,7", -1), ("0-7", 41700)])
    assert node.cpus() == {"pinned": {"main": "3,7"}, "shared": {}}


def test_a_new_shim_outnumbers_calls_that_a_new_daemon_has_yet_to_get(node):
    node.start_shim().run(pod("a", 1))
    earlier = node.last_call_number()
    node.stop_shim()
    node.daemon.restart()
    node.start_shim()
    assert wait_until(node.last_call_number, "the new shim's first call") > earlier
