from functools import partial

from corelet.admission.decide import decide, remove
from corelet.admission.entry import Owner
from corelet.admission.healing import reconfigure, restore
from corelet.cpumanager.cpuset import CpuSet
from corelet.cpumanager.policy import Policy
from corelet.state.importing import imported_entry
from support.ledgers import admitted, cpus_of, empty_ledger, settings_of
from support.machines import flat, machine, without
from support.pods import init, pod


def changed(ledger, *arguments, **options):
    return decide(ledger, partial(reconfigure, settings=settings_of(*arguments, **options)))


def kinds(ledger):
    return [(conflict.kind, str(conflict.cpus)) for conflict in ledger.conflicts]


def imported(uid, **cpus):
    return imported_entry(uid, {name: CpuSet.parse(text) for name, text in cpus.items()})


def test_a_held_cpu_that_becomes_reserved_stays_until_its_pod_leaves():
    ledger = changed(admitted(empty_ledger(), pod("a", 2, uid="a")), reserved="0-1")
    assert cpus_of(ledger) == {"a": {"main": "1,5"}}
    assert kinds(ledger) == [("Reserved", "1")]
    ledger = admitted(remove(ledger, "a"), pod("b", 6))
    assert (cpus_of(ledger), kinds(ledger)) == ({"b": {"main": "2-7"}}, [])


def test_a_change_of_policy_moves_no_running_pod():
    ledger = changed(admitted(empty_ledger(), pod("a", 2)), policy=Policy("none"))
    ledger = changed(admitted(ledger, pod("a", 2), pod("b", 2)))
    ledger = admitted(ledger, pod("b", 2), pod("c", 2))
    assert cpus_of(ledger) == {"a": {"main": "1,5"}, "b": {}, "c": {"main": "2,6"}}
    assert kinds(ledger) == []


def test_a_lost_cpu_is_replaced_whatever_the_options():
    policy = Policy(full_pcpus_only=True)
    ledger = admitted(empty_ledger(policy=policy), pod("a", 2), pod("b", 2), pod("c", 2))
    ledger = changed(ledger, without(machine(), {5}), policy=policy)
    assert (cpus_of(ledger)["a"], kinds(ledger)) == ({"main": "1,4"}, [])


def test_a_pod_keeps_the_rest_until_cpus_come_free():
    pods = pod("a", 3), pod("b", 1, uid="b"), pod("c", 1, uid="c")
    ledger = changed(admitted(empty_ledger(flat(6)), *pods), without(flat(6), {1, 2}))
    assert kinds(ledger) == [("Short", "3")]
    assert admitted(ledger, pods[0]) is ledger
    ledger = decide(ledger, partial(remove, uid="b"))
    assert kinds(ledger) == [("Short", "3-4")]
    ledger = decide(ledger, partial(remove, uid="c"))
    assert (cpus_of(ledger), kinds(ledger)) == ({"a": {"main": "3-5"}}, [])


def test_a_pod_may_shrink_on_a_node_that_is_over_its_allocatable():
    ledger = changed(admitted(empty_ledger(), pod("a", "6500m")), reserved="0-3")
    assert admitted(ledger, pod("a", "5500m")).usage.cpu_milli == 5500


def test_an_imported_leak_returns_when_the_spec_arrives():
    ledger = restore(settings_of(), [imported("u", init="4", main="1,5")])
    assert str(ledger.pool) == "0,2-3,6-7"
    ledger = admitted(ledger, pod("a", init(1), 2, uid="u"))
    assert cpus_of(ledger) == {"a": {"init": "1", "main": "1,5"}}


def test_a_cpu_imported_for_two_pods_is_free_only_when_both_have_left():
    ledger = restore(settings_of(), [imported("p", main="1-2"), imported("q", main="2-3")])
    assert kinds(ledger) == [("Overlap", "2"), ("Overlap", "2")]
    assert str(remove(ledger, "p").held) == "2-3"


def test_a_reboot_ends_only_the_pods_that_had_an_owner():
    a, b = admitted(empty_ledger(), pod("a", 2), pod("b", 2)).live
    ledger = restore(settings_of(), [a, b.with_(owner=Owner(1, 1))], rebooted=True)
    assert cpus_of(ledger) == {"a": {"main": "1,5"}}
