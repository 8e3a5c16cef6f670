"""A listing too large for one step is recorded in slices."""

import grpc
import pytest

from corelet.config.config import Config, Mode
from corelet.cpumanager.cpuset import CpuSet
from corelet.daemon.commit.engine import Engine
from corelet.host.machine import Machine
from corelet.kube.limits import MAX_CONTAINERS
from corelet.proto.v1 import resource_manager_pb2 as api
from simulation.disk import Disk
from support.builders.machines import machine
from support.fakes import in_process
from support.fakes.kernel import FakeClock

SHARED = [f"shared-{n}" for n in range(700)]


@pytest.fixture
def daemon():
    config = Config(mode=Mode.KUBELET, reserved_cpus=CpuSet.parse("0"))
    return in_process.start(config, Machine(machine(), None), Disk(), FakeClock())


@pytest.fixture
def sizes(monkeypatch):
    """How many pods each save records."""
    found, publish = [], Engine._publish

    def counting(engine, after):
        found.append(len(list(after.changes_since(engine.ledger))))
        publish(engine, after)

    monkeypatch.setattr(Engine, "_publish", counting)
    return found


def listing(*uids, **cpusets):
    """Those with a cpuset, even an empty one, are due two CPUs."""
    request = api.SynchronizeRequest()
    for uid in uids:
        tier = "" if uid in cpusets else "burstable/"
        request.sandboxes.add(id=f"s-{uid}", pod_uid=uid, cgroup_parent=f"/kubepods/{tier}pod{uid}")
        resources = api.Resources(cpu_shares=2048, cpuset=cpusets.get(uid))
        request.containers.add(id=uid, pod_uid=uid, name="main", resources=resources)
    return request


def test_a_pod_that_is_listed_last_keeps_the_cpus_that_it_runs_on(daemon, sizes):
    request = listing("unpinned", *SHARED, "pinned", unpinned="", pinned="1,5")
    given = in_process.call(daemon, "Synchronize", request).assignments
    assert (given["pinned"].cpuset, given["unpinned"].cpuset) == ("1,5", "2,6")
    assert {given[uid].cpuset for uid in SHARED} == {"0,3-4,7"}
    assert sum(sizes) >= len(given) == 702
    assert max(sizes) < 350


def test_pods_that_have_gone_leave_in_slices_and_the_others_stay(daemon, sizes):
    in_process.call(daemon, "Synchronize", listing(*SHARED, "old", old="1,5"))
    request = listing(*SHARED[::100], "new", new="1,5")
    assert in_process.call(daemon, "Synchronize", request).assignments["new"].cpuset == "1,5"
    assert {entry.pod.uid for entry in daemon.engine.ledger.live} == {*SHARED[::100], "new"}
    assert max(sizes) < 350


def test_a_pod_keeps_its_grant_through_slices_that_come_before_its_own(daemon, monkeypatch):
    in_process.call(daemon, "Synchronize", listing("a", "b", a="1,5", b="2,6"))
    monkeypatch.setattr("corelet.admission.listing.LISTING_STEPS", 1)
    request = listing("unpinned", "b", "a", "found", unpinned="", a="1,5", b="2,6", found="3,7")
    in_process.call(daemon, "Synchronize", request)
    held = {uid: str(entry.held) for uid, entry in daemon.engine.ledger.entries.items()}
    assert held == {"a": "1,5", "b": "2,6", "found": "3,7", "unpinned": ""}


def test_a_pod_past_a_limit_in_the_last_slice_changes_nothing(daemon):
    request, before = listing(*SHARED), daemon.engine.ledger
    for n in range(MAX_CONTAINERS):
        request.containers.add(pod_uid=SHARED[-1], name=f"c{n}")
    with pytest.raises(in_process.Aborted, match="has more containers than") as caught:
        in_process.call(daemon, "Synchronize", request)
    assert caught.value.code is grpc.StatusCode.INVALID_ARGUMENT
    assert daemon.engine.ledger is before
