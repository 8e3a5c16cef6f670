"""The dearest requests that the limits allow, on 256 CPUs with 250 pods.

The tests count their work, and `benchmarks/stalls.py` times them.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from msgspec.structs import replace as changed

from corelet.admission.decide import Change, admit, decide, remove
from corelet.admission.healing import finish_healing, reconfigure
from corelet.admission.listing import slices, synchronize
from corelet.admission.model.entry import Entry, Origin, Resources
from corelet.admission.model.ledger import Ledger
from corelet.admission.rules.objects import apply_object, checked_cluster
from corelet.admission.runtime import ContainerReport, SandboxReport
from corelet.config.config import Config
from corelet.cpumanager.cpuset import CpuSet
from corelet.cpumanager.hints import Hint, ProviderHints
from corelet.cpumanager.policy import Policy
from corelet.cpumanager.topology import Topology
from corelet.daemon.api.requests import MAX_HINTS
from corelet.daemon.commit.engine import Request
from corelet.daemon.commit.waiting import WaitingCall
from corelet.host.machine import Machine
from corelet.kube import limits
from corelet.kube.affinity import HOSTNAME, INNER_KEYS, Term
from corelet.kube.objects import Namespace, ResourceQuota, Scope
from corelet.kube.pod import Pod, QosClass
from corelet.kube.quantity import Quantity
from corelet.kube.selector import Operator, Requirement
from corelet.kube.sizes import check_size, stored_size
from support.builders.ledgers import empty_ledger
from support.builders.machines import machine
from support.builders.pods import app, init, pod, sidecar
from support.fakes import in_process

PODS = 250
MOST = limits.MAX_SPEC_CONTAINERS
LABELS = {f"k{n}": "v" for n in range(limits.MAX_LABELS)}
DEVICES = [f"a.io/{n}" for n in range(limits.MAX_QUOTA_RESOURCES)]


@dataclass
class Stall:
    ledger: Ledger
    change: Change
    waiting: tuple[Pod, ...] = ()
    later_slices: tuple[Change, ...] = ()

    def holds(self, folder):
        """Return the engine, and a function for each time that the request takes the writer."""
        engine = in_process.start(Config(), Machine(machine()), folder, time).engine
        [ready] = engine.commit([Request(lambda _: self.ledger)])
        assert isinstance(ready, Ledger), ready
        for each in self.waiting:
            engine.commit_or_wait(WaitingCall(each, partial(admit, pod=each), lambda: True))
        assert len(engine.waiting.queue.waiters) == len(self.waiting)

        def holds():
            for change in (self.change, *self.later_slices):
                yield lambda change=change: engine.commit([Request(change)])[0]
            while engine.ledger.to_heal or engine.waiting.next_due(engine.ledger):
                yield engine.resume

        return engine, holds()


ROWS: dict[str, Callable[[], Stall]] = {}


def row(name):
    return lambda build: ROWS.setdefault(name, build)


def node(nodes=8, kubelet=False, **policy):
    topology = machine(sockets=2, nodes=nodes, caches=max(nodes, 32), cores=128)
    return empty_ledger(topology, policy=Policy(**policy), kubelet=kubelet, max_pods=1000)


def filled(ledger, pinned=0, shape=lambda number: {}, **fields):
    """Add pods up to 250, of which the first few have a CPU each, spread over the machine."""
    free = list(ledger.free)
    cpus = Random(0).sample(free, pinned)
    entries = []
    for n in range(PODS - len(ledger.entries)):
        built = checked(pod(f"p{n}", 1 if n < pinned else "1m", **fields, **shape(n)))
        entries.append(Entry(built, {"main": CpuSet.of([cpus[n]])} if n < pinned else {}))
    return ledger.put_all(entries)


def checked(found):
    check_size(found)
    return found


def arrival(*containers, hints=(), **fields):
    return partial(admit, pod=checked(pod("new", *containers, **fields)), hints=hints)


def most_terms(operator, tag="", *, keys=INNER_KEYS, weight=1, **fields):
    """As many terms as may be, which share out all the requirements and values."""
    count = limits.MAX_REQUIREMENTS // limits.MAX_TERMS
    values = tuple(f"{tag}v{n}" for n in range(limits.MAX_VALUES // limits.MAX_REQUIREMENTS))
    selectors = (
        tuple(Requirement(f"k{n + place}", operator, values) for place in range(count))
        for n in range(limits.MAX_TERMS)
    )
    return tuple(
        Term(keys[n % len(keys)], selector, anti=True, weight=weight and n + 1, **fields)
        for n, selector in enumerate(selectors)
    )


def scored(ledger, pinned=200):
    """Every term of every pod matches every other pod."""
    return filled(ledger, pinned, lambda n: {"terms": most_terms(Operator.NOT_IN, str(n))})


def intricate(name, **fields):
    """Its sidecars leave its init containers no NUMA node, but only a search can show that."""
    first = [each for n in range(MOST // 2 - 1) for each in (sidecar(1), init(30 + n % 3))]
    return checked(pod(name, *first, app(1), **fields))


def most_hints(nodes, providers):
    random = Random(0)
    offers = range(MAX_HINTS // providers - 1)
    return tuple(
        ProviderHints(
            f"device-{n}", tuple(Hint(CpuSet(random.getrandbits(nodes)), False) for _ in offers)
        )
        for n in range(providers)
    )


def most_quotas(namespace):
    hard = {f"requests.{name}": Quantity.of(10**6) for name in DEVICES}
    scopes = [
        Requirement(Scope.PRIORITY_CLASS, Operator.NOT_IN, tuple(map(str, range(32))))
    ] * limits.MAX_QUOTA_SCOPES
    return [
        checked(ResourceQuota(namespace=namespace, name=f"q{n}", hard=hard, scopes=tuple(scopes)))
        for n in range(limits.MAX_NAMESPACE_QUOTA_PARTS // (1 + len(hard) + len(scopes)))
    ]


def without_smt(ledger):
    topology = Topology(cpu for cpu in ledger.settings.topology.cpus.values() if cpu.id < 128)
    return partial(reconfigure, settings=replace(ledger.settings, topology=topology))


@row("A plain pinned pod")
def plain():
    return Stall(filled(node(), 80), arrival(2))


@row("Anti-affinity terms that list the same values")
def same_values():
    terms = most_terms(Operator.IN, keys=[HOSTNAME], weight=0)
    return Stall(filled(node(), terms=terms), arrival(2, terms=terms, labels=LABELS))


@row("Removing such a pod")
def removal():
    stall = same_values()
    return Stall(decide(stall.ledger, stall.change), partial(remove, uid=pod("new").uid))


@row("One term with many labels and a long list, the first on a node of many labels")
def wide_term():
    single = [Requirement(f"k{n}", Operator.IN, ("v",)) for n in range(limits.MAX_REQUIREMENTS - 1)]
    values = tuple(map(str, range(limits.MAX_VALUES - len(single))))
    term = Term(HOSTNAME, (*single, Requirement("x", Operator.IN, values)), anti=True)
    ledger = filled(node(), 80, lambda n: {"labels": dict.fromkeys(LABELS, str(n))})
    return Stall(ledger, arrival(2, terms=(term,)))


@row("Terms with a `namespaceSelector`, beside pods in 250 namespaces")
def namespace_selectors():
    ledger = filled(node(), 250, lambda n: {"namespace": f"n{n}"})
    ledger = ledger.with_cluster(
        checked_cluster(Namespace(name=f"n{n}", labels=LABELS) for n in range(PODS))
    )
    terms = [
        changed(term, selector=(), namespace_selector=term.selector)
        for term in most_terms(Operator.NOT_IN)
    ]
    return Stall(ledger, arrival(1, terms=tuple(terms)))


@row("A plain pod, beside pods with preferred `NotIn` terms")
def beside_terms():
    return Stall(decide(scored(node()), partial(admit, pod=pod("first", 1))), arrival(2))


@row("A pinned pod, while 256 wait that each need a search")
def waiting():
    ledger = filled(node(topology_policy="single-numa-node"))
    containers = [init(18), *[app(18)] * 9]
    pods = tuple(pod(f"w{n}", *containers, labels={"own": str(n)}) for n in range(256))
    return Stall(ledger, arrival(1), pods)


@row("Making room for 250 waiting pods at once")
def room():
    ledger = decide(filled(node()), arrival(253))
    pods = tuple(pod(f"w{n}", 3 if n else 4) for n in range(250))
    return Stall(ledger, partial(remove, uid=pod("new").uid), pods)


@row("Many sidecars and large init containers, under a topology policy")
def sidecars():
    ledger = filled(node(topology_policy="single-numa-node"), 8)
    return Stall(ledger, partial(admit, pod=intricate("new")))


@row("The same with preferred terms, on every pod")
def sidecars_and_terms():
    ledger = scored(node(topology_policy="best-effort"), 100)
    ledger = decide(ledger, partial(admit, pod=pod("first", 1)))
    return Stall(ledger, partial(admit, pod=intricate("new", terms=most_terms(Operator.NOT_IN))))


@row("Twelve containers of 6 to 64 CPUs, on 16 nodes under `restricted`")
def twelve():
    containers = [*map(init, (64, 48, 31)), *map(app, (6, 7, 9, 11, 13, 15, 17, 21, 23))]
    return Stall(filled(node(16, topology_policy="restricted"), 12), arrival(*containers))


@row("Four providers' hints for each container, on 16 nodes under `best-effort`")
def hinted():
    ledger = filled(node(16, topology_policy="best-effort"), 8)
    return Stall(ledger, arrival(*[2] * MOST, hints=most_hints(16, 4)))


@row("Two providers' hints, on 64 nodes with `prefer-closest-numa-nodes`")
def hinted_closest():
    ledger = filled(node(64, topology_policy="best-effort", prefer_closest=True), 8)
    return Stall(ledger, arrival(40, hints=most_hints(64, 2)))


@row("SMT goes off under many sidecars and init containers")
def smt_off():
    change = arrival(*[sidecar(4)] * (MOST // 2), *[init(30)] * (MOST // 2 - 1), app(2))
    ledger = filled(decide(node(topology_policy="best-effort"), change))
    return Stall(ledger, without_smt(ledger))


@row("Then a shared pod starts, while some pod has a term")
def after_smt_off():
    stall = smt_off()
    with_term = pod("term", terms=(Term(HOSTNAME, (), weight=1),))
    ledger = finish_healing(decide(stall.ledger, stall.change))
    return Stall(decide(ledger, partial(admit, pod=with_term)), partial(admit, pod=pod("shared")))


@row("SMT goes off under 100 pinned pods that all have terms")
def smt_off_with_terms():
    ledger = decide(scored(node(), 100), arrival(1))
    return Stall(ledger, without_smt(ledger))


def with_devices():
    return filled(node(), overhead=dict.fromkeys(DEVICES, 1))


@row("`ReplaceObjects` with quotas for a namespace of 250 pods")
def replace_quotas():
    cluster = checked_cluster(most_quotas("default"))
    return Stall(with_devices(), partial(Ledger.with_cluster, cluster=cluster))


@row("The first admission under those quotas")
def under_quotas():
    stall = replace_quotas()
    return Stall(stall.change(stall.ledger), arrival(2, overhead=dict.fromkeys(DEVICES, 1)))


@row("The first admission under 200 small quotas")
def under_small_quotas():
    cluster = checked_cluster(
        ResourceQuota(namespace="default", name=f"q{n}", hard={"cpu": Quantity.of(1000)})
        for n in range(limits.MAX_NAMESPACE_QUOTA_PARTS // 2)
    )
    return Stall(filled(node()).with_cluster(cluster), arrival(2))


def most_objects():
    hard = {"pods": Quantity.of(1000), "requests.cpu": Quantity.of(1000)}
    count = limits.MAX_CLUSTER_OBJECTS - 1
    return checked_cluster(
        ResourceQuota(namespace=f"n{n}", name="q", hard=hard) for n in range(count)
    )


@row("`ReplaceObjects` with 15,000 quotas")
def replace_most():
    return Stall(filled(node()), partial(Ledger.with_cluster, cluster=most_objects()))


@row("`ApplyObject` beside them")
def apply_one_more():
    ledger = filled(node()).with_cluster(most_objects())
    return Stall(ledger, partial(apply_object, found=Namespace(name="new")))


@row("A plain pod, beside 250 pods of the largest size")
def beside_largest():
    spare = limits.MAX_POD_BYTES - stored_size(pod("p249", "1m", labels={"a": ""}))
    return Stall(filled(node(), labels={"a": "x" * spare}), arrival(2))


def in_slices(ledger, sandboxes, reports):
    """As in the daemon, the listing is split before it reaches the writer."""
    first, *later = (
        partial(synchronize, sandboxes=each.sandboxes, containers=each.containers, part=each)
        for each in slices(ledger, sandboxes, reports)
    )
    return Stall(ledger, first, later_slices=tuple(later))


def listing(pods, containers, pinned=0):
    return in_slices(node(kubelet=True), *listed(pods, containers, pinned))


def migration(containers):
    """Each pod has one container that a static kubelet pinned."""
    sandboxes, reports = listed(PODS, containers, pinned=PODS)
    for place, report in enumerate(reports):
        cpu, is_shared = divmod(place, containers)
        own = {"resources": Resources(shares=10)} if is_shared else {"cpuset": CpuSet.of([cpu + 1])}
        reports[place] = changed(report, **own)
    return in_slices(node(kubelet=True), sandboxes, reports)


def empty_listing(pods):
    return in_slices(synchronize(node(kubelet=True), *listed(pods, 1)), [], [])


def listed(pods, containers, pinned=0):
    sandboxes, reports = [], []
    for n in range(pods):
        qos = QosClass.GUARANTEED if n < pinned else QosClass.BURSTABLE
        bare = Pod(namespace="default", name=f"p{n}", uid=f"u-{n}", qos=qos, containers=())
        sandboxes.append(SandboxReport(id=f"s{n}", pod=bare, origin=Origin.INFERRED))
        reports += [
            ContainerReport(
                id=f"c{n}-{c}", pod_uid=bare.uid, name=f"c{c}", resources=Resources(shares=1024)
            )
            for c in range(containers)
        ]
    return sandboxes, reports


row("A first `Synchronize` of 250 pods of 3 containers, 80 of them pinned")(
    partial(listing, PODS, 3, pinned=80)
)
row("A first `Synchronize` of one pinned pod of 1,000 containers")(
    partial(listing, 1, limits.MAX_CONTAINERS, pinned=1)
)
