"""Beside a kubelet a quota is lifted, put back or unrounded, and never otherwise changed."""

from dataclasses import replace

import pytest

from corelet.cpumanager.cpuset import CpuSet
from support.builders.pods import pod
from support.rigs import grant, told

# Its spec says nothing that any test expects to find.
POD = grant(pod("a", "123m"), {"main": "aa"})
PINNED = replace(POD, cpus={"main": CpuSet.parse("1")})


class Levels:
    """A pod's cgroup and its container's, with the quotas that a kubelet and a runtime wrote."""

    def __init__(self, rig, of_pod, of_container):
        self.rig = rig
        self.pod, self.container = rig.names.pod(POD.pod), rig.run(POD.pod, "aa")[1]
        for path, quota in ((self.pod, of_pod), (self.container, of_container)):
            if quota:
                rig.write_quota(path, quota)

    def quotas(self):
        texts = (self.rig.view.quota(path).split()[0] for path in (self.pod, self.container))
        return tuple(None if text == "max" else int(text) for text in texts)


@pytest.mark.parametrize(
    ("written", "meant", "kept"),
    [
        (42_000, 41_700, 41_700),
        (41_000, 41_700, 41_700),
        (41_700, 41_700, 41_700),
        (43_000, 41_700, 43_000),
        (42_000, 41_000, 42_000),
        (60_000, 30_000, 60_000),
        (None, 41_700, None),
    ],
)
def test_only_a_rounding_is_undone_and_that_lasts(rig, enforcer, written, meant, kept):
    levels = Levels(rig, written, written)
    enforcer.enforce(wanted := rig.wanted(told(POD, meant, main=meant)))
    rig.reload()
    assert levels.quotas() == (kept, kept)
    assert enforcer.repair(wanted).fixed == []
    assert not any(each.differs for each in enforcer.inspect(wanted, POD.pod.uid))


@pytest.mark.parametrize(("written", "period"), [(41_900, 100_000), (42_000, 50_000)])
def test_a_near_quota_need_not_be_a_rounding(rig, enforcer, written, period):
    levels = Levels(rig, None, None)
    enforcer.enforce(wanted := rig.wanted(told(POD, 41_700, main=41_700)))
    for path in (levels.pod, levels.container):
        rig.write_quota(path, written, period)
    assert enforcer.repair(wanted).fixed == []
    assert rig.view.quota(levels.pod) == rig.view.quota(levels.container) == f"{written} {period}"


def test_a_quota_that_was_taken_for_a_rounding_comes_back(rig, enforcer):
    levels = Levels(rig, 42_000, 42_000)
    enforcer.enforce(rig.wanted(told(POD, 41_700, main=41_700)))
    enforcer.enforce(rig.wanted(told(POD, 41_700, 42_000, main=42_000)))
    assert levels.quotas() == (42_000, 42_000)


def test_a_later_daemon_puts_back_what_the_kubelet_wrote_last(rig, enforcer):
    levels = Levels(rig, 100_000, 100_000)
    enforcer.enforce(wanted := rig.wanted(PINNED))
    rig.write_quota(levels.pod, 150_000)
    (lift,) = enforcer.repair(wanted).fixed
    assert (lift.routine, levels.quotas()) == (True, (None, None))
    assert rig.open(standalone=False).repair(rig.wanted(POD)).errors == []
    assert levels.quotas() == (150_000, 100_000)


@pytest.mark.parametrize("after", [[told(POD, main=100_000)], []], ids=["shared", "released"])
def test_a_container_that_was_created_pinned_gets_its_quota(rig, enforcer, after):
    levels = Levels(rig, 100_000, None)
    enforcer.enforce(rig.wanted(told(PINNED, main=100_000)))
    enforcer.enforce(rig.wanted(*after))
    assert levels.quotas() == (100_000, 100_000)


@pytest.mark.parametrize("first", [100_000, None])
def test_the_least_quota_that_crun_makes_of_none_is_lifted_and_never_put_back(rig, enforcer, first):
    levels = Levels(rig, 100_000, first)
    enforcer.enforce(wanted := rig.wanted(PINNED))
    rig.write_quota(levels.container, 1000)
    assert (enforcer.repair(wanted).errors, levels.quotas()) == ([], (None, None))
    enforcer.enforce(rig.wanted())
    assert levels.quotas() == (100_000, first)


def test_losing_cpus_brings_no_quota_where_the_kubelet_set_none(rig, enforcer):
    levels = Levels(rig, None, None)
    for each in (PINNED, POD):
        enforcer.enforce(rig.wanted(told(each, 100_000)))
    assert levels.quotas() == (None, None)


def test_a_static_kubelet_finds_its_pinned_containers_without_a_quota(rig, enforcer):
    levels = Levels(rig, 100_000, 100_000)
    enforcer.enforce(rig.wanted(PINNED))
    assert enforcer.repair(replace(rig.wanted(), handed_over=True)).errors == []
    assert levels.quotas() == (None, None)


def test_the_pods_quota_is_lifted_while_the_runtime_writes_a_rounded_one(rig, enforcer):
    rig.write_quota(path := rig.make(rig.names.pod(POD.pod)), 409_600)
    for identity in ("first", "restarted"):
        exact = told(grant(POD.pod, {"main": identity}), 409_600, main=409_600)
        enforcer.enforce(rig.wanted(replace(exact, quota_lifted=True)))
        _, container = rig.run(POD.pod, identity)
        rig.write_quota(container, 410_000)
        enforcer.enforce(rig.wanted(exact))
        assert rig.view.quota(container) == rig.view.quota(path) == "409600 100000"


def test_an_unknown_childs_rounding_does_not_keep_its_pod_from_being_exact(rig, enforcer):
    levels = Levels(rig, 42_000, 42_000)
    rig.run(POD.pod, "bb")
    enforcer.enforce(rig.wanted(told(grant(POD.pod, {"main": "bb"}), 41_700)))
    assert levels.quotas() == (41_700, 41_700 if rig.view.version == 1 else 42_000)


def test_a_container_can_start_with_a_rounded_quota_though_nobody_announces_it(rig, enforcer):
    rig.write_quota(path := rig.make(rig.names.pod(POD.pod)), 42_000)
    enforcer.enforce(wanted := rig.wanted(told(POD, 41_700, main=41_700)))
    _, container = rig.run(POD.pod, "aa")
    rig.write_quota(container, 42_000)
    assert enforcer.repair(wanted).errors == []
    assert rig.view.quota(container) == rig.view.quota(path) == "41700 100000"


@pytest.mark.parametrize(
    ("written", "meant", "on_v1"),
    [
        (42_000, (41_700, 42_000), (42_000, 42_000)),
        (41_000, (41_000, 41_700), (41_000, 41_000)),
    ],
)
def test_what_v1_would_refuse_is_left_undone(rig, enforcer, written, meant, on_v1):
    levels = Levels(rig, written, written)
    enforcer.enforce(rig.wanted(told(POD, meant[0], main=meant[1])))
    assert levels.quotas() == (on_v1 if rig.view.version == 1 else meant)


def test_rounding_up_is_routine_and_rounding_down_is_drift(rig, enforcer):
    levels, wanted = Levels(rig, None, None), rig.wanted(told(POD, main=41_700))
    enforcer.enforce(wanted)
    for written, routine in ((42_000, True), (41_000, False)):
        rig.write_quota(levels.container, written)
        (repair,) = enforcer.repair(wanted).fixed
        assert (repair.uid, repair.container, repair.routine) == (POD.pod.uid, "main", routine)
