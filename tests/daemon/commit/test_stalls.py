"""No request holds the writer for long. Work is counted here, and timed by the benchmarks."""

import json
from functools import partial
from itertools import islice

import pytest
from msgspec.structs import replace

from corelet.admission.decide import decide
from corelet.admission.healing import restore
from corelet.admission.model import cluster
from corelet.admission.model.entry import Entry, Origin
from corelet.admission.model.refusal import Refusal
from corelet.admission.rules.objects import apply_object, apply_objects, checked_cluster
from corelet.cpumanager.work import spend, spent, within
from corelet.daemon.api.requests import read_sandbox
from corelet.kube import limits
from corelet.kube.affinity import HOSTNAME, Term
from corelet.kube.encode import pod_to_json
from corelet.kube.errors import InputError
from corelet.kube.objects import Namespace, ResourceQuota
from corelet.kube.parse.annotations import own_annotations
from corelet.kube.parse.manifest import read_manifest
from corelet.kube.parse.pods import pod_from_json
from corelet.kube.selector import Operator, Requirement
from corelet.kube.sizes import TooLarge, stored_size
from corelet.proto.v1 import resource_manager_pb2 as api
from corelet.state.codec import Encoder, decode
from simulation.disk import Disk
from support.builders import stalls
from support.builders.ledgers import admitted, check_promises, empty_ledger
from support.builders.pods import app, manifest, pod

MOST_STEPS = 75_000


def run(stall, slices=None):
    """Return the engine, and the steps of the request and of each slice after it."""
    engine, holds = stall.holds(Disk())
    steps = []
    for hold in islice(holds, slices):
        since, result = spent(), hold()
        assert isinstance(result, Refusal) or not isinstance(result, Exception)
        steps.append(spent() - since)
    return engine, steps


@pytest.mark.parametrize("name", stalls.ROWS)
def test_the_work_of_a_request_is_bounded(name):
    stall = stalls.ROWS[name]()
    stall.waiting = stall.waiting[:12]  # Enough to pass the bound, were they all tried at once.
    assert max(run(stall, slices=4)[1]) < MOST_STEPS


def test_waiting_pods_get_in_in_order_across_slices():
    engine, steps = run(stalls.room())
    assert len(steps) > 1
    assert [e.pod.name for e in engine.ledger.live if e.held] == [f"w{n}" for n in range(84)]


def test_healing_goes_on_in_slices_until_it_is_done():
    engine, steps = run(stalls.listing(stalls.PODS, 3, pinned=80))
    assert len(steps) > 1
    assert (len(engine.ledger.held), engine.ledger.unmet_uids) == (240, set())


def test_a_shared_pod_retries_no_pod_that_is_short():
    stall = stalls.after_smt_off()
    assert stall.ledger.unmet_uids
    since = spent()
    decide(stall.ledger, stall.change)
    assert spent() - since < 500


def test_past_its_steps_a_placement_drops_what_is_preferred_and_keeps_the_promises():
    stall = stalls.hinted()
    check_promises(decide(stall.ledger, stall.change))


def test_past_its_steps_a_strict_policy_refuses_with_the_cause(monkeypatch):
    monkeypatch.setattr("corelet.admission.rules.placing.PLACEMENT_STEPS", 10)
    with pytest.raises(Refusal, match="No aligned placement was found within the limit"):
        admitted(stalls.node(topology_policy="restricted"), pod("a", 2))


def test_the_limit_that_is_reached_is_the_one_that_ends_the_work():
    def inner(steps):
        return within(steps, partial(spend, 50)) or "the outer one went on"

    assert within(100, partial(inner, 10)) == "the outer one went on"
    assert within(10, partial(inner, 100)) is None


def with_selector(*requirements):
    return pod("a", terms=(Term(HOSTNAME, requirements, anti=True),))


def of_size(size):
    return pod("a", labels={"a": "x" * (size - stored_size(pod("a", labels={"a": ""})))})


SIZES = {
    limits.MAX_SPEC_CONTAINERS: lambda n: pod("a", *[app("1m")] * n),
    limits.MAX_LABELS: lambda n: pod("a", labels={f"k{k}": "" for k in range(n)}),
    limits.MAX_TERMS: lambda n: pod("a", terms=(Term(HOSTNAME, ()),) * n),
    limits.MAX_REQUIREMENTS: lambda n: with_selector(*[Requirement("k", Operator.EXISTS)] * n),
    limits.MAX_VALUES: lambda n: with_selector(Requirement("k", Operator.IN, ("v",) * n)),
    limits.MAX_POD_BYTES: of_size,
}


@pytest.mark.parametrize("limit", SIZES)
def test_a_pod_past_a_limit_is_refused_unless_it_is_stored_or_a_kubelets(limit):
    assert pod_from_json(pod_to_json(SIZES[limit](limit))) == SIZES[limit](limit)
    large = SIZES[limit](limit + 1)
    text, cause = pod_to_json(large), f"above the limit of {limit:,}$"
    with pytest.raises(TooLarge, match=cause):
        pod_from_json(text)
    with pytest.raises(InputError, match=f"^pods.json.*{cause}"):
        read_manifest(text.encode(), "pods.json")

    sandbox = api.Sandbox(pod_uid=large.uid, pod_json=text)
    sandbox.cgroup_parent = f"/kubepods/besteffort/pod{large.uid}"
    assert read_sandbox(sandbox).origin is Origin.INFERRED
    ledger = empty_ledger().put(Entry(large))
    saved = decode(Encoder("boot").encode(ledger))
    assert restore(ledger.settings, saved.entries).entries == ledger.entries


def test_only_a_listing_forgives_a_spec_that_is_malformed():
    sandbox = api.Sandbox(pod_uid="u", pod_json="{", cgroup_parent="/kubepods/besteffort/podu")
    assert read_sandbox(sandbox, forgiven=InputError).origin is Origin.INFERRED
    with pytest.raises(InputError, match=r"^sandbox: "):
        read_sandbox(sandbox)


def test_of_annotations_only_what_it_takes_to_grant_or_refuse_is_kept():
    noise = '"' * 250_000
    noted = pod_from_json(json.dumps(manifest("a", 1, annotations={"corelet/note": noise})))
    assert noted == pod("a", 1)
    for key, cause in (("isolat", "did you mean corelet/isolate"), ("isolate", "limit of 256")):
        kept = own_annotations({f"corelet/{key}": noise, "corelet/affinity": noise})
        assert stored_size(kept) < 1200
        with pytest.raises(Refusal, match=cause):
            admitted(empty_ledger(), replace(noted, annotations=kept))


def test_a_namespace_may_keep_more_quotas_than_the_limit_but_not_gain_them():
    quotas = [ResourceQuota(namespace="a", name=f"q{n}") for n in range(402)]
    with pytest.raises(InputError, match=r"401 quotas, .* in namespace a .* limit of 400"):
        checked_cluster(quotas[:401])
    ledger = restore(empty_ledger().settings, (), quotas[:401])
    assert len(apply_object(ledger, Namespace(name="a")).cluster.objects) == 402
    with pytest.raises(InputError, match=r"402 quotas, .* in namespace a"):
        apply_object(ledger, quotas[401])


def test_the_objects_have_a_limit_in_bytes():
    labels = dict.fromkeys(stalls.LABELS, "v" * 63)
    with pytest.raises(InputError, match=f"above the limit of {limits.MAX_CLUSTER_BYTES:,}"):
        checked_cluster(Namespace(name=f"n{n}", labels=labels) for n in range(500))


def test_applying_an_object_looks_at_no_other(monkeypatch):
    ledger = apply_objects(empty_ledger(), [Namespace(name=f"n{n}") for n in range(100)])
    seen, quota = [], ResourceQuota(namespace="a", name="q")
    monkeypatch.setattr(cluster, "stored_size", lambda found: seen.append(found) or 1)
    after = apply_object(ledger, quota)
    assert seen == [quota]
    assert after.cluster.namespaces is ledger.cluster.namespaces
