"""A pod that names a host interface, however the daemon first hears of it."""

import time

import pytest

from support.builders.machines import machine, write_sysfs
from support.builders.pods import app, pod
from support.daemon import daemon_in_folder
from support.fakes.node import kubelet_mode
from support.waiting import wait_until

ASKS = {"corelet/near-nic": "eth0"}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = write_sysfs(tmp_path_factory.mktemp("machine"), machine(nodes=2, adjacent=True))
    (root / "sys/class/net/eth0/device").mkdir(parents=True)
    (root / "sys/class/net/eth0/device/numa_node").write_text("1\n")
    with daemon_in_folder(topology=root) as daemon:
        daemon.configure(kubelet_mode(daemon, isolation={"allow": ["nic"]}))
        yield daemon.start()


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_pod_is_placed_near_its_interface(node, is_listed):
    if is_listed:
        node.direct.run(pod("p", 1), annotations=ASKS)
        node.start_shim()
    else:
        node.start_shim().kubelet.run(pod("p", 1), annotations=ASKS)
    assert wait_until(lambda: node.cpus().get("p"), "its CPU") == {"main": "4"}
    assert not node.daemon.client.status().conflicts


def test_a_listing_that_repeats_the_last_is_read_under_new_settings(node):
    daemon = node.daemon
    daemon.reload(kubelet_mode(daemon))
    sandbox = node.direct.run_sandbox(pod("p", 1), annotations=ASKS)
    node.start_shim(period=0.05)
    wait_until(lambda: daemon.client.list_pods(), "the pod")
    daemon.reload(kubelet_mode(daemon, isolation={"allow": ["nic"]}))
    now = time.time()
    wait_until(
        lambda: daemon.client.status().shim_contact.last_listing_unix_seconds > now, "a listing"
    )
    assert node.kubelet.start(sandbox, app(1)).cpus == "4"
