"""An unmodified kubelet and containerd, through each shim.

Siblings are 0-1, 2-3, 4-5 and 6-7, and CPU 0 is reserved. test_audit.py shows what the
same kubelet does by itself.
"""

import json
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import grpc
import pytest

from corelet.cpumanager.cpuset import CpuSet
from corelet.proto.client import Unreachable
from corelet.proto.podresources import SERVICE
from corelet.proto.podresources import pod_resources_pb2 as pod_resources
from corelet.state.codec import decode
from guest.beside_kubelet import (
    NO_QUOTA,
    PROXY_ENDPOINT,
    beside_kubelet,
    http_get,
    is_ready,
    kubelet_fields,
    quotas,
    start_runtime,
)
from guest.cluster import PODS, STAY, clean_cluster, runnable
from guest.containers import POD_SECONDS, REPORT_CPUS, cpus_at_start, running_containers
from guest.host_settings import DEFAULT_MASK, NIC, WORKQUEUES, isolated_cpus, mems, movable_irqs_on
from guest.installation import CONFIG, STATE
from guest.layout import KUBECONFIG
from guest.node_services import CONTAINERD_SOCKET, NRI_SOCKET, kubelet_flags
from guest.relay import relay
from guest.units import journal, systemctl, thread_cpus
from support.builders.pods import app, init, manifest, sidecar
from support.cli import invoke
from support.commands import run
from support.kernel import allowed_cpus
from support.waiting import wait_for_value, wait_until

BYSTANDER = "bystander"
STATE_FILE = STATE / "cpu_manager_state"
LIFTED = (NO_QUOTA, NO_QUOTA)
CORELETS_LABEL = {"app.kubernetes.io/name": "corelet"}
"""A tenant can set it too, so it must exempt no pod."""


@pytest.fixture(scope="module", params=["nri", "cri-proxy"])
def installed_node(request, kubernetes):
    shim = request.param
    with clean_cluster() as cluster:
        cluster.configure_kubelet(**kubelet_fields(shim))
        start_runtime(cluster, shim)
        with beside_kubelet(cluster, shim) as node:
            cluster.start_kubelet()
            cluster.run(manifest(BYSTANDER, app()))
            yield node


@pytest.fixture
def node(installed_node):
    with tidied(installed_node):
        yield installed_node


@contextmanager
def tidied(node):
    """A Burstable pod runs throughout. Afterwards the others go, and their CPUs must come back."""
    yield
    cluster = node.cluster
    others = f"{PODS}?fieldSelector=metadata.name!={BYSTANDER}"
    cluster.api.delete(others, gracePeriodSeconds=1)
    wait_until(lambda: not cluster.api.get(others)["items"], "the pods to go", POD_SECONDS)
    # Well before the kubelet's garbage collection, which comes once a minute.
    wait_for_value(lambda: cluster.container(BYSTANDER).cpus, "0-7", seconds=15)


def kubectl(*arguments):
    return run("kubectl", f"--kubeconfig={KUBECONFIG}", *arguments)


def kill(unit):
    """SIGKILL, and then keep systemd from restarting it."""
    systemctl("kill", "--signal=KILL", "--kill-whom=main", unit)
    systemctl("stop", unit)


@contextmanager
def killed(unit):
    kill(unit)
    try:
        yield
    finally:
        systemctl("start", unit)


@contextmanager
def frozen(unit):
    systemctl("kill", "--signal=STOP", "--kill-whom=main", unit)
    try:
        yield
    finally:
        systemctl("kill", "--signal=CONT", "--kill-whom=main", unit)


@contextmanager
def configured(node, setting):
    """Add a line under `corelet`."""
    original = CONFIG.read_text()
    CONFIG.write_text(f"{original}  {setting}\n")
    try:
        node.client.reload()
        yield
    finally:
        CONFIG.write_text(original)
        node.client.reload()


def saved_pods():
    return {entry.pod.name for entry in decode(STATE_FILE.read_bytes()).entries}


def exactly(milli):
    return (f"{milli}00 100000",) * 2


def wait_for_event(cluster, pod, text):
    def seen():
        return any(text in event["message"] for event in cluster.events(pod))

    wait_until(seen, f"an Event with {text!r}", POD_SECONDS)


def test_the_daemon_and_the_shim_keep_to_the_reserved_cpu(node):
    for unit in ("corelet", node.shim_unit):
        wait_for_value(partial(thread_cpus, unit), {"0"}, despite=FileNotFoundError)


def test_three_pods_hold_six_cpus_and_a_fourth_runs(node):
    cluster, names = node.cluster, ("a", "b", "c")
    cluster.run(*(manifest(name, init(1), app(2)) for name in names))
    mains = [cluster.container(name) for name in names]
    assert sorted(main.cpus for main in mains) == ["2-3", "4-5", "6-7"]
    for name, main in zip(names, mains, strict=True):
        assert cpus_at_start(name) == main.cpus == main.environment["CORELET_CPUS"]
        first = CpuSet.parse(cpus_at_start(name, "init"))
        assert len(first) == 1
        assert first <= CpuSet.parse(main.cpus)

    # Its first act is to look where the Burstable container may run.
    bystander = cluster.container(BYSTANDER)
    assert bystander.cpus == "0-1"
    fourth = manifest("fourth", 1)
    look = REPORT_CPUS.replace("/proc/self", f"/host/{bystander.pid}")
    fourth["spec"]["volumes"] = [{"name": "proc", "hostPath": {"path": "/proc"}}]
    fourth["spec"]["containers"][0] |= {
        "command": ["sh", "-c", f"{look}; {STAY}"],
        "volumeMounts": [{"name": "proc", "mountPath": "/host", "readOnly": True}],
    }
    cluster.run(fourth)
    assert cpus_at_start("fourth") == "0"
    mains.append(cluster.container("fourth"))
    assert mains[-1].cpus == "1"
    assert {quotas(main) for main in mains} == {LIFTED}
    node.wait_for_promises()
    systemctl("daemon-reload")
    assert node.broken_promises() == []

    with grpc.insecure_channel("unix:/run/corelet/pod-resources/kubelet.sock") as channel:
        reply = channel.unary_unary(f"/{SERVICE}/List")(b"", timeout=60)
    listed = pod_resources.ListPodResourcesResponse.FromString(reply).pod_resources
    assert {p.name: [str(CpuSet.of(c.cpu_ids)) for c in p.containers] for p in listed} == {
        name: [main.cpus] for name, main in zip((*names, "fourth"), mains, strict=True)
    } | {BYSTANDER: [""]}


@pytest.fixture(scope="class")
def two_pods(installed_node):
    """A node with two pods that the tests of a class share, and that none of them may restart."""
    with tidied(installed_node):
        installed_node.cluster.run(manifest("limited", "300m"), manifest("grown", "500m"))
        before = running_containers()
        yield installed_node
        assert running_containers() == before


class TestResizes:
    def test_quotas_are_exact_on_the_way_up_and_down(self, two_pods):
        limited = two_pods.cluster.container("limited")
        for milli in (417, 365):
            two_pods.cluster.resize("limited", cpu=f"{milli}m")
            wait_for_value(lambda: quotas(limited), exactly(milli))
            systemctl("daemon-reload")
            assert quotas(limited) == exactly(milli)

    def test_whole_cpus_lift_the_quota_and_a_fraction_restores_it(self, two_pods):
        grown = two_pods.cluster.container("grown")
        for cpu, *wanted in [
            (2, "2-3", LIFTED),
            (3, "1-3", LIFTED),
            ("1500m", "0-7", exactly(1500)),
        ]:
            two_pods.cluster.ask_for_resize("grown", cpu=cpu)
            wait_for_value(lambda: [grown.cpus, quotas(grown)], wanted, POD_SECONDS)

    def test_an_outage_undoes_none_and_a_pending_one_changes_nothing(self, two_pods):
        cluster = two_pods.cluster
        limited, grown = cluster.container("limited"), cluster.container("grown")
        cluster.resize("grown", cpu="1500m")
        since = time.monotonic()
        # Of the 7 CPUs that are allocatable, the other pod has a part.
        for unit, milli, cpus, verdict in [
            ("corelet", 617, 7, "Deferred"),
            (two_pods.shim_unit, 283, 20, "Infeasible"),
        ]:
            cluster.ask_for_resize("grown", cpu=cpus)
            cluster.wait_for_pending_resize("grown", verdict)
            with killed(unit):
                cluster.ask_for_resize("limited", cpu=f"{milli}m")
                if unit != "corelet-cri-proxy":  # Without it the kubelet has no runtime.
                    cluster.resize("limited", cpu=f"{milli}m")
            two_pods.wait_for_listing()
            wait_for_value(lambda: quotas(limited), exactly(milli), POD_SECONDS)
            assert (two_pods.granted(), grown.cpus, quotas(grown)) == ({}, "0-7", exactly(1500))

        def a_minute_has_passed():
            assert (quotas(limited), quotas(grown)) == (exactly(283), exactly(1500))
            return time.monotonic() - since > 65

        wait_until(a_minute_has_passed, "the kubelet's once-a-minute pass", 120)
        two_pods.wait_for_promises()


def test_a_refused_resize_is_said_once_and_the_pod_can_still_restart(node):
    def refusals():
        return journal("kubelet", f"--since=@{since}").count("corelet: TopologyAffinityError")

    def traces():
        ours = [each for each in cluster.events("db") if each["reason"] == "TopologyAffinityError"]
        logs = [journal(unit, f"--since=@{since}") for unit in ("corelet", node.shim_unit)]
        return {
            "events": sum(each.get("count") or 1 for each in ours),
            "warnings": [log.count("TopologyAffinityError") for log in logs],
            "saved": STATE_FILE.stat().st_mtime_ns,
            "drift": [line for line in http_get("/metrics").splitlines() if "drift" in line],
        }

    cluster = node.cluster
    with configured(node, "topologyManagerPolicy: single-numa-node"):
        cluster.run(manifest("db", 1))
        old, since = cluster.container("db"), int(time.time())
        cpus = old.cpus
        wait_until(lambda: old.id in STATE_FILE.read_text(), "the deferred save")
        # Forgetting the pods of earlier tests would be a save too.
        wait_for_value(saved_pods, {BYSTANDER, "db"}, POD_SECONDS)
        cluster.ask_for_resize("db", cpu=5)  # A NUMA node has 4.
        wait_until(lambda: traces()["events"], "an Event", POD_SECONDS)
        first, tries = traces(), refusals()
        wait_until(lambda: refusals() >= tries + 6, "the kubelet to try again", POD_SECONDS)
        assert traces() == first
        assert (first["events"], max(first["warnings"]), old.cpus) == (1, 1, cpus)

        run("kill", "-KILL", old.pid)
        wait_until(lambda: cluster.container("db") != old, "a restart", POD_SECONDS)
        assert (cluster.container("db").cpus, node.granted()) == (cpus, {"db": {"main": cpus}})
        [conflict] = node.client.status().conflicts
        assert conflict.name == "db"
        wait_for_event(cluster, "db", conflict.message)


def test_every_kind_of_isolation_works_under_the_shipped_unit(node):
    def host():
        return {
            "processes": {allowed_cpus(pid) for pid in (1, 2)} | thread_cpus("containerd"),
            "masks": (WORKQUEUES.read_text(), DEFAULT_MASK.read_text()),
            "irqs": movable_irqs_on("4-5"),
            "partition": isolated_cpus(),
        }

    before, measures = host(), ["interrupts", "load-balancing", "memory", "processes"]
    asks = {"corelet/isolate": ",".join(measures), "corelet/near-nic": NIC}
    with configured(node, f"isolation: {{allow: {[*measures, 'nic']}}}"):
        node.cluster.run(manifest("quiet", 1, annotations=asks))
        quiet = node.cluster.container("quiet")
        assert (cpus_at_start("quiet"), quiet.cpus, mems(quiet.pid)) == ("4", "4", "1")
        # The host leaves the sibling too.
        assert before["irqs"]
        assert host() == {
            "processes": {"0-3,6-7"},
            "masks": ("cf\n", "cf\n"),
            "irqs": [],
            "partition": "4",
        }

        def in_force():
            rows = node.client.explain_pod(name="quiet").cgroup_values
            return [row.setting for row in rows if row.present == "in force"]

        wait_for_value(in_force, [f"isolation.{measure}" for measure in measures])
        assert is_ready()
        node.cluster.delete("quiet")
        wait_for_value(host, before, POD_SECONDS)


def test_containers_of_every_kind_come_and_go(node):
    cluster = node.cluster
    job = manifest("job", 1)
    job["spec"] |= {"restartPolicy": "Never"}
    job["spec"]["containers"][0]["command"] = ["sh", "-c", REPORT_CPUS]
    cluster.create(job)
    cluster.run(manifest("mixed", sidecar(1), init(1), app(2), app("100m", "helper")))
    cluster.wait_for_phase("job", "Succeeded")
    assert len(CpuSet.parse(cpus_at_start("job"))) == 1
    wait_for_value(lambda: list(node.granted()), ["mixed"], seconds=15)
    granted = node.granted()["mixed"]
    assert {name: cpus_at_start("mixed", name) for name in granted} == granted

    [debugger] = runnable(manifest("any", app(name="debugger", memory=None)))["spec"]["containers"]
    patch = {"spec": {"ephemeralContainers": [debugger]}}
    cluster.api.patch(f"{PODS}/mixed/ephemeralcontainers", patch)
    assert cluster.container("mixed", "debugger").cpus == node.pool()

    for victim in ("main", ""):  # The container, and then its sandbox.
        old = cluster.container("mixed")
        run("kill", "-KILL", cluster.container("mixed", victim).pid)
        wait_until(lambda old=old: cluster.container("mixed") != old, "a restart", POD_SECONDS)
        assert cluster.container("mixed").cpus == granted["main"]
    node.wait_for_promises()
    assert node.granted() == {"mixed": granted}

    cluster.delete("mixed", force=True)
    wait_for_value(node.pool, "0-7", POD_SECONDS)
    assert not [name for pod, name in running_containers() if pod == "mixed"]


def test_a_refusal_shows_in_kubectl_describe_and_the_pod_starts_once_it_can(node):
    with configured(node, "cpuManagerPolicyOptions: {full-pcpus-only: true}"):
        node.cluster.create(manifest("odd", 1, labels=CORELETS_LABEL))
        wait_for_event(node.cluster, "odd", "corelet: SMTAlignmentError")
        lines = [line.split() for line in kubectl("describe", "pod", "odd").splitlines()]
        [event] = (words for words in lines if words[:2] == ["Warning", "SMTAlignmentError"])
        assert "corelet" in event
        assert node.cluster.pod("odd")["status"]["phase"] == "Pending"
    assert node.cluster.container("odd").cpus == "1"
    wait_for_value(lambda: {pod for pod, _ in running_containers()}, {BYSTANDER, "odd"})


def test_static_pods_start_without_the_api_server_and_without_the_daemon(node):
    cluster, files = node.cluster, []
    try:
        with cluster.api_server_down():
            first, file = cluster.add_static_pod(manifest("first", init(1), app(2)))
            files.append(file)
            assert cluster.container(first).cpus == "2-3"
            assert not node.client.get_pod(name=first).inferred
            with killed("corelet"):
                second, file = cluster.add_static_pod(manifest("second", 2))
                files.append(file)
                unpinned = cluster.container(second)
            wait_for_value(lambda: unpinned.cpus, "4-5", POD_SECONDS)
            node.wait_for_promises()
    finally:
        for file in files:
            file.unlink()
    wait_for_value(node.pool, "0-7", POD_SECONDS)


def test_each_part_may_be_killed_while_pods_arrive(node):
    cluster = node.cluster
    cluster.run(manifest("old", 2))
    pinned = {"old": cluster.container("old")}
    places = {"old": pinned["old"].cpus}
    for unit in ("corelet", node.shim_unit, "containerd", "kubelet"):
        name = f"without-{unit}"
        with killed(unit):
            cluster.create(manifest(name, 1, labels=CORELETS_LABEL))
            if unit == "corelet":
                wait_for_event(cluster, name, "exclusive CPUs need the daemon")
            elif unit == "corelet-nri":
                cluster.container(name)  # The runtime goes ahead without its plugin.
        pinned[name] = cluster.container(name)
        wait_until(lambda name=name: name in node.granted(), "its CPU", despite=Unreachable)
        node.wait_for_promises()
        places[name] = node.granted()[name]["main"]
        assert {each: cluster.container(each) for each in pinned} == pinned
        assert {each: container.cpus for each, container in pinned.items()} == places


@contextmanager
def deaf_plugin():
    """Hold back the plugin's reply to Synchronize. containerd then sends no event, and stays."""
    real, since = NRI_SOCKET.with_name("real.sock"), f"--since=@{int(time.time())}"
    NRI_SOCKET.rename(real)
    try:
        with relay(NRI_SOCKET, real, trigger=b"Synchronize") as late:
            systemctl("restart", "corelet-nri")
            gave_up = "failed to synchronize plugin: context deadline exceeded"
            wait_until(lambda: gave_up in journal("containerd", since), gave_up, POD_SECONDS)
            late.released.set()
            yield
    finally:
        real.rename(NRI_SOCKET)


@contextmanager
def bypassed_proxy():
    """Leave the kubelet connected straight to containerd, though the proxy runs."""
    path = Path(PROXY_ENDPOINT.removeprefix("unix://"))
    with ExitStack() as stack:
        with killed("corelet-cri-proxy"):
            direct = stack.enter_context(relay(path, CONTAINERD_SOCKET))
            wait_until(lambda: len(direct.connections) >= 2, "the kubelet's two connections")
            path.unlink()
        yield


def test_a_pod_that_the_shim_missed_is_reported_until_the_shim_catches_up(node):
    def complaints():
        checks = json.loads(invoke("doctor", "-o", "json").stdout)["checks"]
        return {
            "status": list(node.client.status().problems),
            "doctor": [each for each in checks if each["status"] == "failed"],
            "readyz": not is_ready(),
            "metric": "\ncorelet_healthy 0.0" in http_get("/metrics"),
        }

    with deaf_plugin() if node.shim == "nri" else bypassed_proxy():
        node.wait_for_listing()
        with frozen(node.shim_unit):  # Or it might catch up before anyone has looked.
            uid = node.cluster.create(manifest("missed", 2))["metadata"]["uid"]
            missed = node.cluster.container("missed")
            wait_until(lambda: uid in str(node.client.status().problems), "the problem", 60)
            assert all((said := complaints()).values()), said
        wait_for_value(lambda: (missed.cpus, quotas(missed)), ("2-3", LIFTED), POD_SECONDS)
        node.wait_for_promises()
        assert not any((said := complaints()).values()), said
        if node.shim == "nri":  # It hears of new pods again.
            node.cluster.run(manifest("heard", 2))
            assert node.cluster.container("heard").environment["CORELET_CPUS"] == "4-5"


def test_the_flags_of_a_restarted_kubelet_count(node):
    """It comes last, so that the kubelet need not be restarted again."""
    cluster = node.cluster
    with kubelet_flags("--reserved-cpus=0-3", "--cpu-cfs-quota=false"):
        cluster.start_kubelet()
    cluster.run(manifest("limited", "417m"), manifest("pinned", 2))
    limited, pinned = cluster.container("limited"), cluster.container("pinned")
    assert (node.client.status().reserved, pinned.cpus) == ("0-3", "4-5")
    assert "policy static, reserving 0-3" in invoke("doctor").stdout

    cluster.ask_for_resize("pinned", cpu="1500m")
    wait_for_value(lambda: pinned.cpus, "0-7", POD_SECONDS)
    node.wait_for_promises()
    assert (quotas(limited), quotas(pinned)) == (LIFTED, LIFTED)
