"""Switching a live node to corelet and back, as docs/reference/switching.md has it."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from corelet.proto.client import Client
from guest.beside_kubelet import Node, start_runtime
from guest.cluster import NODE
from guest.containers import POD_SECONDS
from guest.installation import CONFIG, STATE, install, installable, installed, uninstall
from guest.layout import EARLIER_RELEASE, KUBECONFIG
from guest.units import systemctl, unit_property
from guest.watching import node_state, step, undisturbed
from support.builders.pods import app, init, manifest
from support.commands import run
from support.waiting import wait_for_value, wait_until

DROP_IN = Path("/etc/kubernetes/corelet.conf.d/zz-corelet.conf")
KUBEADM_CREDENTIALS = Path("/etc/kubernetes/kubelet.conf")
"""The only place where the earlier release's shim looks."""


def switch(*words):
    with step(" ".join(words)):
        print(said := run("corelet", "node", *words))
    return said


def cut_off(command, when):
    with step(f"{command}, cut off"), subprocess.Popen(["corelet", "node", command]) as process:
        try:
            wait_until(lambda: when() or process.poll() is not None, "its step", POD_SECONDS)
        finally:
            process.kill()
    assert process.returncode == -9


@contextmanager
def daemon_fails_unless(condition):
    """It fails only once it has been ready, and so after all that it writes at its start."""
    drop_in = Path("/run/systemd/system/corelet.service.d/fail.conf")
    drop_in.parent.mkdir(exist_ok=True)
    drop_in.write_text(f"[Service]\nExecStartPost=/bin/sh -c '{condition}'\n")
    try:
        yield
    finally:
        shutil.rmtree(drop_in.parent)
        systemctl("daemon-reload")


def remove_what_outlives_corelet():
    for folder in (CONFIG.parent, STATE, "/run/corelet"):
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def client(cluster):
    remove_what_outlives_corelet()
    with Client(timeout=120) as client:
        yield client
    if DROP_IN.exists() or Path("/etc/systemd/system/corelet.service").exists():
        systemctl("stop", "kubelet")
        cluster.configure_kubelet()
        shutil.rmtree(STATE / "node", ignore_errors=True)
        switch("disable")
    remove_what_outlives_corelet()


def start_static_node(cluster, driver="systemd", **settings):
    """NRI is off. Return a pinned container, whose pod has leaked CPU 1, and a shared one."""
    cluster.configure_kubelet(cpuManagerPolicy="static", cgroupDriver=driver, **settings)
    cluster.start_containerd(driver, disable=True, plugin_request_timeout="15s")
    cluster.start_kubelet()
    cluster.run(manifest("leaky", init(1), app(2)), manifest("shared", app()))
    leaky, shared = cluster.container("leaky"), cluster.container("shared")
    wait_for_value(lambda: (leaky.cpus, shared.cpus), ("2-3", "0,4-7"), POD_SECONDS)
    return leaky, shared


def pin_another(node, shared):
    # CPU 1 is back.
    wait_for_value(lambda: shared.cpus, "0-1,4-7", POD_SECONDS)
    node.cluster.run(manifest("new", init(1), app(2)))
    node.wait_for_promises()
    new = node.cluster.container("new")
    assert (new.cpus, shared.cpus) == ("4-5", "0-1,6-7")
    return new


def assert_the_kubelet_has_taken_over(cluster, shared):
    assert shared.cpus == "0-1,6-7"
    # Nothing that corelet set keeps it from widening the pool.
    cluster.delete("new")
    cluster.run(manifest("last", 1))
    last = cluster.container("last")
    wait_for_value(lambda: (last.cpus, shared.cpus), ("1", "0,4-7"), POD_SECONDS)
    assert cluster.container("shared") == shared


def test_from_static_and_back_though_each_way_is_cut_off(cluster, client):
    options = {"full-pcpus-only": "false"}  # Policy none takes no option, even one that is off.
    leaky, shared = start_static_node(cluster, cpuManagerPolicyOptions=options)
    before = node_state()
    with undisturbed([leaky]):
        cut_off("enable", when=DROP_IN.exists)
        assert "finishing `enable`, which was cut off" in switch("enable")
        assert json.dumps(options) in CONFIG.read_text()
        with undisturbed([pin_another(Node("nri", cluster, client), shared)]):
            cut_off("disable", when=lambda: not DROP_IN.exists())
            switch("disable")
        remove_what_outlives_corelet()
        assert node_state() == before
        assert_the_kubelet_has_taken_over(cluster, shared)


def test_the_installer_fails_cleanly_and_then_takes_a_static_node_to_the_proxy(cluster, client):
    leaky, shared = start_static_node(cluster, "cgroupfs", cgroupRoot="/kubelet")
    runtime = unit_property("containerd", "MainPID")
    with installable():
        with undisturbed([leaky]):
            before = node_state()
            failure = r"(?s)failed at step \d/\d \(install and start corelet.service\).*as it was"
            with (
                step("a failing installation"),
                daemon_fails_unless("false"),
                pytest.raises(RuntimeError, match=failure),
            ):
                install("--shim", "cri-proxy")
            assert node_state() == before

            with step("the installation"):
                assert "no container ended or restarted, of 2" in install("--shim", "cri-proxy")
            new = pin_another(Node("cri-proxy", cluster, client), shared)
            with step("uninstalling"), undisturbed([new]):
                assert "no container ended or restarted, of 3" in uninstall()
            assert_the_kubelet_has_taken_over(cluster, shared)
        assert unit_property("containerd", "MainPID") == runtime
        cluster.wipe()


@pytest.mark.skipif(not EARLIER_RELEASE.exists(), reason="this clone lacks the earlier release")
@pytest.mark.timeout(1500)
def test_a_stock_node_with_the_earlier_release_is_upgraded_and_given_back(cluster, client):
    def allocatable():
        return cluster.api.get(f"/api/v1/nodes/{NODE}")["status"]["allocatable"]["cpu"]

    cluster.configure_kubelet(reservedSystemCPUs="")
    start_runtime(cluster, "nri")
    cluster.start_kubelet()
    KUBEADM_CREDENTIALS.unlink(missing_ok=True)
    KUBEADM_CREDENTIALS.symlink_to(KUBECONFIG)
    before, node = node_state(), Node("nri", cluster, client)
    with installed("--shim", "nri", release=EARLIER_RELEASE):
        cluster.run(manifest("pinned", init(1), app(2)), manifest("shared", app()))
        pinned, shared = cluster.container("pinned"), cluster.container("shared")
        assert (pinned.cpus, shared.cpus, allocatable()) == ("2-3", "0-1,4-7", "8")
        with undisturbed([pinned, shared]):
            earlier = node_state()
            is_earlier = "test ! -d /opt/corelet/lib/*/site-packages/corelet/install"
            failure = "(?s)failed at the step 'restart the services'.*the node is as it was"
            with (
                step("a failing upgrade"),
                daemon_fails_unless(is_earlier),
                pytest.raises(RuntimeError, match=failure),
            ):
                install()
            assert node_state() == earlier
            with Client(timeout=120) as afresh:
                assert Node("nri", cluster, afresh).granted()["pinned"]["main"] == "2-3"

            with step("the upgrade"):
                print(install("--shim", "nri"))
            node.wait_for_promises()
            wait_for_value(allocatable, "7", POD_SECONDS)

        with step("uninstalling"), undisturbed([pinned]):
            print(uninstall("--purge"))
        assert node_state() == before
        assert cluster.container("shared") == shared
        wait_for_value(lambda: (allocatable(), shared.cpus), ("8", "0-7"), POD_SECONDS)
        cluster.wipe()
