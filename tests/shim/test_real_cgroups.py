"""A shim and a daemon that enforces. The tests make the cgroups, as a kubelet would."""

import grpc
import pytest

from corelet.cpumanager.cpuset import CpuSet
from support.builders.pods import app, pod
from support.daemon import daemon_in_folder
from support.fakes.node import kubelet_mode, mock_node
from support.rigs import open_rig
from support.waiting import wait_for_value, wait_until


@pytest.fixture
def rig():
    with open_rig("real-cgroupfs") as rig:
        for tier in rig.names.tiers.values():
            rig.make(tier)
        yield rig


@pytest.fixture
def enforcing(rig):
    with daemon_in_folder(topology=None, driver="cgroupfs", root=rig.root) as daemon:
        daemon.configure(kubelet_mode(daemon) | {"cpuManagerReconcilePeriod": "1s"})
        yield daemon.start()


def run(kubelet, rig, each):
    """Return the pod's container, its cgroup and its process."""
    kubelet.names = rig.names
    path = rig.make(rig.names.pod(each))
    main, pid = kubelet.run(each)["main"], rig.spawn()
    rig.make(f"{path}/{main.sandbox.id}")
    return main, rig.make(f"{path}/{main.id}", pid), pid


@pytest.mark.parametrize("shim", ["nri", "cri-proxy"])
def test_a_pod_that_the_shim_never_heard_of_makes_it_list_again(rig, enforcing, shim):
    with mock_node(shim, enforcing) as node:
        run(node.start_shim(period=3600).kubelet, rig, pod("heard", "1m"))
        if not node.proxied:
            node.runtime.nri.plugin.mask = 0
        main, _, pid = run(node.direct, rig, pod("missed", 1))
        wait_until(lambda: main.cpus, "a new listing")
        assert rig.cpus_of(pid) == main.cpus == node.cpus()["missed"]["main"]


def test_a_resize_outlasts_a_restart_of_crio_which_forgets_it(rig, enforcing):
    with mock_node("nri", enforcing, name="cri-o") as node:
        main, path, pid = run(node.start_shim().kubelet, rig, pod("a", "500m"))
        node.kubelet.resize(main, app(1))
        rig.write_weight(path, v1=1024, v2=39)
        granted = main.cpus
        node.restart_runtime()
        assert main.resources.cpu_shares == 512
        assert node.cpus() == {"a": {"main": granted}}
        wait_for_value(lambda: rig.cpus_of(pid), granted)


def test_a_first_resize_that_the_runtime_fails_is_undone(rig, enforcing):
    with mock_node("cri-proxy", enforcing) as node:
        main, path, pid = run(node.start_shim().kubelet, rig, pod("a", "500m"))
        rig.write_weight(path, v1=512, v2=20)
        node.runtime.fail.add("UpdateContainerResources")
        with pytest.raises(grpc.RpcError, match="UpdateContainerResources failed"):
            node.kubelet.resize(main, app(1))
        wait_for_value(node.pool, str(rig.online))
        wait_for_value(lambda: rig.cpus_of(pid), str(rig.online))


def test_a_shim_keeps_to_the_reserved_cpus_only_where_the_daemon_enforces(enforcing, daemon):
    for each, wanted in [(enforcing, {CpuSet.parse("0")}), (daemon, set())]:
        moves = set()
        with mock_node("nri", each) as node:
            node.start_shim(confine=moves.add)
        assert moves == wanted
