"""Beside a kubelet, on every back end. The rig makes cgroups as the kubelet and runtimes do."""

from dataclasses import replace

import pytest

from corelet.cgroups.errors import CgroupError
from corelet.kube.pod import Pod, QosClass
from support.pods import amounts, app, pod
from support.rigs import grant

PINNED = pod("pinned", app(1), app("417m", "helper"))
LIMITED = pod("limited", app("417m", memory=None))


@pytest.fixture
def enforcer(rig):
    for tier in rig.names.tiers.values():
        rig.make(tier)
    enforcer = rig.open(standalone=False)
    assert enforcer.repair(rig.wanted()).errors == []
    return enforcer


def run(rig, owner, identity, runtime="containerd"):
    """Start a container under the name that a runtime gives it. Return its pid and cgroup."""
    if rig.driver == "systemd":
        name = f"{'cri-containerd' if runtime == 'containerd' else runtime}-{identity}.scope"
    else:
        name = identity if runtime == "containerd" else f"{runtime}-{identity}"
    pid = rig.spawn()
    return pid, rig.make(f"{rig.names.pod(owner)}/{name}", pid)


@pytest.mark.parametrize("runtime", ["containerd", "crio"])
def test_only_the_pinned_container_runs_on_its_cpu(rig, enforcer, runtime):
    pod_path = rig.make(rig.names.pod(PINNED))
    rig.write_quota(pod_path, 141_700)
    (main, pinned), (helper, shared) = (run(rig, PINNED, each, runtime) for each in ("aa", "bb"))
    rig.write_quota(pinned, 100_000)
    rig.write_quota(shared, 42_000)
    others = [helper, run(rig, PINNED, "sandbox", runtime)[0], run(rig, LIMITED, "cc", runtime)[0]]
    others.append(run(rig, PINNED, "aa", "crio-conmon")[0])
    weight = rig.view.weight(pod_path)

    with rig.changes() as changes:
        enforcer.enforce(rig.wanted(grant(PINNED, {"main": "aa", "helper": "bb"}, main="1")))
    rig.reload()
    assert rig.cpus_of(main) == "1"
    assert set(map(rig.cpus_of, others)) == {rig.without("1")}
    quotas = list(map(rig.view.quota, (pod_path, pinned, shared)))
    assert quotas == ["max 100000", "max 100000", "41700 100000"]
    assert (rig.view.weight(pod_path), rig.view.limit(pod_path, "memory")) == (weight, None)
    assert {each.name for each in changes} <= {"write", "replace", "SetUnitProperties"}


def test_nothing_is_created_removed_or_killed(rig, enforcer):
    pid, container = run(rig, LIMITED, "aa")
    wanted = rig.wanted(grant(PINNED, {"main": "gone"}, main="1"), LIMITED)
    enforcer.enforce(wanted)
    assert not rig.view.exists(enforcer.pod_path(PINNED))
    enforcer.empty(wanted.pods[LIMITED.uid])
    with pytest.raises(CgroupError, match="the runtime does that"):
        enforcer.attach(wanted, LIMITED.uid, "main", rig.spawn())
    enforcer.enforce(rig.wanted())
    assert enforcer.repair(rig.wanted()).errors == []
    enforcer.dismantle()
    assert rig.view.pids(container) == {pid}


def test_it_starts_before_the_kubelet_has_made_anything(rig):
    enforcer, wanted = rig.open(standalone=False), rig.wanted(grant(PINNED, main="1"))
    assert enforcer.repair(wanted).errors == []
    assert not rig.view.exists(rig.names.roots[0])
    pid, _ = run(rig, LIMITED, "aa")
    assert enforcer.repair(wanted).errors == []
    assert rig.cpus_of(pid) == rig.without("1")


def test_a_stopped_or_unreported_pod_keeps_no_granted_cpu(rig, enforcer):
    stopped, _ = run(rig, PINNED, "aa")
    enforcer.enforce(rig.wanted(grant(PINNED, {"main": "aa"}, main="1")))
    unreported, _ = run(rig, pod("unreported", "500m"), "bb")
    enforcer.enforce(rig.wanted(grant(pod("next", 1), main="1")))
    assert rig.cpus_of(stopped) == rig.cpus_of(unreported) == rig.without("1")


def test_a_container_that_a_static_kubelet_confined_follows_the_pool(rig, enforcer):
    pid, container = run(rig, LIMITED, "aa")
    rig.write_cpus(container, "0")
    enforcer.enforce(wanted := rig.wanted(LIMITED))
    assert rig.cpus_of(pid) == str(rig.online)
    enforcer.enforce(rig.wanted(*wanted.pods.values(), grant(PINNED, main="0")))
    assert rig.cpus_of(pid) == rig.without("0")


def test_a_pinned_container_stays_put_while_its_id_is_unknown(rig, enforcer):
    (pid, container), (sandbox, _) = run(rig, PINNED, "aa"), run(rig, PINNED, "sandbox")
    rig.write_cpus(container, "1")
    assert enforcer.repair(rig.wanted(grant(PINNED, main="1"))).errors == []
    assert (rig.cpus_of(pid), rig.cpus_of(sandbox)) == ("1", rig.without("1"))


def test_a_pinned_container_stays_put_while_its_whole_pod_is_unknown(rig, enforcer):
    pid, container = run(rig, PINNED, "aa")
    rig.write_cpus(container, "1")
    assert enforcer.repair(rig.wanted()).errors == []
    assert rig.cpus_of(pid) == "1"


def test_a_stranger_leaves_the_cpus_of_a_container_that_is_running(rig, enforcer):
    run(rig, PINNED, "aa")
    pid, sandbox = run(rig, PINNED, "sandbox")
    rig.write_cpus(sandbox, "1")
    enforcer.enforce(rig.wanted(grant(PINNED, {"main": "aa"}, main="1")))
    assert rig.cpus_of(pid) == rig.without("1")


def test_cruns_nested_cgroup_is_the_container_too(rig, enforcer):
    pid, container = run(rig, PINNED, "aa", "crio")
    nested = rig.make(f"{container}/container", pid)
    if rig.view.version == 2:
        rig.write(container, "cgroup.subtree_control", "+cpu +cpuset")
    rig.write_cpus(nested, "0")
    rig.write_quota(nested, 100_000)
    enforcer.enforce(rig.wanted(grant(PINNED, {"main": "aa"}, main="1")))
    assert (rig.view.text(nested, "cpuset.cpus"), rig.view.quota(nested)) == ("1", "max 100000")


def test_a_quota_that_only_the_file_has_is_made_to_last(rig, enforcer):
    _, container = run(rig, LIMITED, "aa")
    levels = (container, rig.names.pod(LIMITED))
    for level in levels:
        rig.write_quota(level, 41_700)
    enforcer.enforce(wanted := rig.wanted(grant(LIMITED, {"main": "aa"})))
    rig.reload()
    assert set(map(rig.view.quota, levels)) == {"41700 100000"}
    assert enforcer.repair(wanted).fixed == []


def test_the_pods_quota_is_lifted_while_the_runtime_writes_a_rounded_one(rig, enforcer):
    big = pod("big", app("4096m", memory=None))
    pod_path = rig.make(rig.names.pod(big))
    for identity in ("first", "restarted"):
        exact = grant(big, {"main": identity})
        enforcer.enforce(rig.wanted(replace(exact, quota_lifted=True)))
        _, container = run(rig, big, identity)
        rig.write_quota(container, 410_000)
        enforcer.enforce(rig.wanted(exact))
        assert rig.view.quota(container) == rig.view.quota(pod_path) == "409600 100000"


def test_an_inferred_pod_is_held_to_its_totals(rig, enforcer):
    totals = amounts({"cpu": "417m"})
    inferred = Pod(
        namespace="a", name="b", uid="c", qos=QosClass.BURSTABLE, containers=(), limits=totals
    )
    (_, small), (_, rounded) = run(rig, inferred, "aa"), run(rig, inferred, "bb")
    rig.write_quota(small, 10_000)
    rig.write_quota(rounded, 42_000)
    enforcer.enforce(rig.wanted(grant(inferred, {"small": "aa", "rounded": "bb"})))
    assert rig.view.quota(rig.names.pod(inferred)) == "41700 100000"
    assert rig.view.quota(small) == "10000 100000"


def test_an_inferred_pods_container_is_pinned_without_a_spec(rig, enforcer):
    inferred = Pod(namespace="a", name="b", uid="c", qos=QosClass.GUARANTEED, containers=())
    (pid, container), (debugger, _) = run(rig, inferred, "aa"), run(rig, inferred, "bb")
    rig.write_quota(container, 100_000)
    enforcer.enforce(rig.wanted(grant(inferred, {"main": "aa", "debugger": "bb"}, main="1")))
    assert (rig.cpus_of(pid), rig.cpus_of(debugger)) == ("1", rig.without("1"))
    assert rig.view.quota(container) == "max 100000"
