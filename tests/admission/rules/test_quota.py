"""What the API server's recorded answers cannot show: refunds, late quotas and the backstop."""

from functools import partial

import pytest

from corelet.admission.decide import decide, remove
from corelet.admission.listing import synchronize
from corelet.admission.model.entry import Origin
from corelet.admission.model.refusal import Refusal
from corelet.admission.rules.objects import apply_object, apply_objects
from corelet.admission.rules.quota import accounts_in
from corelet.admission.runtime import SandboxReport, start_sandbox, stop_sandbox
from corelet.kube.errors import InputError
from corelet.kube.limits import MAX_CLUSTER_OBJECTS
from corelet.kube.objects import Namespace, ResourceQuota
from support.builders.ledgers import admitted, empty_ledger
from support.builders.objects import applied, priority_class, quota
from support.builders.pods import pod


def used(ledger):
    [account] = accounts_in(ledger, "default")
    return {name: str(amount) for name, amount in account.used.items()}


def test_a_quota_counts_the_pods_that_were_there_and_evicts_none():
    ledger = admitted(empty_ledger(), pod("a", 2), pod("b", 1), pod("c", 1, namespace="other"))
    ledger = applied(ledger, quota("q", {"pods": 1, "limits.cpu": 10}))
    assert (used(ledger), len(ledger.live)) == ({"pods": "2", "limits.cpu": "3"}, 3)
    with pytest.raises(Refusal) as refused:
        admitted(ledger, pod("d", 1))
    assert refused.value.reason == "ExceededQuota"
    assert refused.value.message == (
        'pods "d" is forbidden: exceeded quota: q, requested: pods=1, used: pods=2, limited: pods=1'
    )
    assert admitted(ledger, pod("a", 2)) is ledger
    assert used(admitted(ledger, pod("a", 3))) == {"pods": "2", "limits.cpu": "4"}


def test_shrinking_finishing_and_leaving_are_refunded_at_once():
    ledger = applied(empty_ledger(), quota("q", {"cpu": 4, "count/pods": 2}))
    ledger = admitted(ledger, pod("a", 3), pod("b", 1))
    with pytest.raises(Refusal, match="requested: cpu=1, used: cpu=4, limited: cpu=4"):
        admitted(ledger, pod("b", 2))
    ledger = admitted(ledger, pod("a", 2), pod("b", 2), pod("a", 2, finished=True))
    assert used(ledger) == {"cpu": "2", "count/pods": "1"}
    assert used(remove(ledger, pod("b").uid)) == {"cpu": "0", "count/pods": "0"}


def test_a_running_pod_need_not_state_what_a_later_quota_limits():
    ledger = applied(admitted(empty_ledger(), pod("a")), quota("q", {"cpu": 4}))
    [entry] = admitted(ledger, pod("a", labels={"new": "label"})).live
    assert entry.pod.labels == {"new": "label"}
    with pytest.raises(Refusal, match="must specify cpu for: main"):
        admitted(ledger, pod("b"))


def test_the_default_class_is_written_in_once():
    ledger = applied(
        admitted(empty_ledger(), pod("early")),
        priority_class("high", 9, default=True),
        priority_class("usual", 1, default=True),
        quota("q", {"pods": 5}, ("PriorityClass", "In", "usual")),
    )
    ledger = admitted(ledger, pod("early"), pod("late"), pod("stored", priority=0))
    assert [entry.pod.priority_class for entry in ledger.live] == ["", "usual", ""]
    ledger = applied(ledger, priority_class("usual", 1))
    assert admitted(ledger, pod("late")) is ledger
    assert used(ledger) == {"pods": "1"}
    with pytest.raises(Refusal, match="priority class of running pod default/late cannot change"):
        admitted(ledger, pod("late", priority_class="high"))


def test_applying_an_object_again_changes_nothing():
    ledger = applied(empty_ledger(), quota("q", {"pods": 1}))
    assert applied(ledger, quota("q", {"pods": "1"})) is ledger


def test_the_number_of_objects_is_limited():
    names = map(str, range(MAX_CLUSTER_OBJECTS))
    ledger = apply_objects(empty_ledger(), [Namespace(name=name) for name in names])
    with pytest.raises(InputError, match="above the limit of 15,000"):
        applied(ledger, quota("q", {}))


def test_beside_a_kubelet_a_quota_needs_the_backstop():
    with pytest.raises(Refusal, match=r"corelet\.quotaBackstop"):
        apply_object(empty_ledger(kubelet=True), ResourceQuota(namespace="default", name="q"))


def test_the_backstop_holds_back_only_new_pods_from_the_api_server():
    def sandbox(built, origin=Origin.SPEC):
        return SandboxReport(id=built.name, pod=built, origin=origin)

    def started(ledger, *arguments):
        return decide(ledger, partial(start_sandbox, sandbox=sandbox(*arguments)))

    ledger = applied(empty_ledger(kubelet=True, quota_backstop=True), quota("q", {"pods": 1}))
    ledger = stop_sandbox(started(ledger, pod("dormant")), pod("dormant").uid, "")
    ledger = started(ledger, pod("a"))
    with pytest.raises(Refusal, match="exceeded quota"):
        started(ledger, pod("b"))
    assert used(started(ledger, pod("dormant"))) == {"pods": "2"}
    assert used(started(ledger, pod("static", uid="0123456789abcdef" * 2))) == {"pods": "2"}
    assert used(started(ledger, pod("b"), Origin.INFERRED)) == {"pods": "1"}
    assert used(synchronize(ledger, [sandbox(pod("a")), sandbox(pod("b"))], [])) == {"pods": "2"}
