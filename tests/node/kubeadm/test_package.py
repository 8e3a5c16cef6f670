"""The .deb, from a static kubelet to corelet and back."""

import json
import subprocess
from pathlib import Path

import pytest

from corelet.proto.client import Client
from guest.beside_kubelet import NO_QUOTA, quotas
from guest.containers import cpus_at_start
from guest.layout import SHARE
from guest.node_services import KUBELET_STATE
from guest.units import loaded_units, unit_property
from guest.watching import node_state, step, undisturbed
from support.commands import run
from support.waiting import wait_for_value

CORELET = Path("/usr/bin/corelet")

# Run alone, the test also waits for the node to join.
pytestmark = pytest.mark.timeout(1800)


def dpkg(*arguments):
    with step(f"dpkg {arguments[0]}"):
        run("dpkg", *arguments)


def report(command):
    return json.loads(subprocess.run([CORELET, command, "-ojson"], stdout=subprocess.PIPE).stdout)


def test_install_starts_nothing_and_upgrade_and_purge_disturb_no_container(joined, static, old):
    [package] = SHARE.glob("corelet_*.deb")
    stock = node_state()
    assert sorted(each.cpus for each in old) == ["2-3", "4-5"]
    with undisturbed(old):
        dpkg("--install", package)
        assert not loaded_units("corelet*")
        assert node_state().keys() - stock.keys() == {"/opt/corelet", str(CORELET)}
        with step("audit and doctor"):
            audit, checks = report("audit"), report("doctor")["checks"]
        # crun 1.21 gives a container that a static kubelet has pinned 1% of a CPU.
        assert [(each["kind"], each["name"]) for each in audit["findings"]] == [
            ("Throttled", "old-crun")
        ]
        assert [each["name"] for each in checks if each["status"] == "failed"] == ["kubelet"]

        with step("node enable"):
            assert "no container ended or restarted" in run(CORELET, "node", "enable")
        [new] = joined.start_pods({"new": "crun"}, 2)
        assert cpus_at_start("new") == "6-7"
        wait_for_value(lambda: set(map(quotas, [*old, new])), {(NO_QUOTA, NO_QUOTA)})

    with undisturbed([*old, new]):
        first = unit_property("corelet", "MainPID")
        dpkg("--install", package)
        second = unit_property("corelet", "MainPID")
        assert second not in (first, "0")
        assert Path(f"/proc/{second}/exe").readlink().is_relative_to("/opt/corelet")
        with Client(timeout=60) as client:
            assert len([pod for pod in client.list_pods() if pod.cpus]) == 3
            assert not client.status().warnings

        dpkg("--purge", "corelet")
    assert node_state() == stock
    entries = json.loads(KUBELET_STATE.read_text())["entries"].values()
    assert sorted(entry["main"] for entry in entries) == ["2-3", "4-5", "6-7"]
