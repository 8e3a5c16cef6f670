"""`corelet plan` on files as people bring them: what it counts, refuses and cannot know."""

import json

import pytest

from corelet.kube.limits import MAX_CLUSTER_OBJECTS
from support.builders.machines import smt, write_sysfs
from support.builders.pods import app, manifest
from support.cli import invoke
from support.daemon import EIGHT_CPUS
from support.paths import DATA

BROUGHT = DATA / "brought"


@pytest.fixture
def plan(tmp_path):
    def run(source, topology=EIGHT_CPUS, output="json", **settings):
        (config := tmp_path / "config").write_text(json.dumps({"maxPods": 110, **settings}))
        flags = ("--topology", topology, "--config", config, "-o", output)
        if isinstance(source, str):
            return invoke("plan", BROUGHT / source, *flags)
        return invoke("plan", "-", *flags, input=json.dumps(source))

    return run


def results(done, key):
    return [each[key] for each in json.loads(done.stdout)["results"]]


def not_checked(done):
    return json.loads(done.stdout)["summary"]["notChecked"]


def paged(name, amount, size="2Mi"):
    return manifest(name, app("100m", limits={f"hugepages-{size}": amount}))


@pytest.mark.parametrize(
    ("file", "cpus"),
    [("get-all.yaml", ["1,5", "2,6"]), ("job.yaml", ["1,5", "2,6"]), ("limit-range.yaml", ["1,5"])],
)
def test_pods_are_counted_as_the_cluster_would(plan, file, cpus):
    done = plan(file)
    assert (done.exit_code, done.stderr) == (0, "")
    assert results(done, "cpus") == [{"main": each} for each in cpus]


def test_a_kind_with_a_nested_template_is_named(plan):
    done = plan("mpi-job.yaml")
    assert results(done, "name") == ["web"]
    assert "mpi-job.yaml:2: kind: skipped: corelet does not know which pods MPIJob" in done.stderr


def test_generated_names_repeat_from_run_to_run(plan):
    nameless = manifest("p", 1) | {"metadata": {"generateName": "p-"}}
    assert plan([nameless]).stdout == plan([nameless]).stdout != ""


def test_devices_steer_a_pod_only_under_a_topology_policy(plan):
    free, bound = plan("gpu-pod.yaml"), plan("gpu-pod.yaml", topologyManagerPolicy="restricted")
    assert results(free, "cpus") == results(bound, "cpus") == [{"main": "1,5"}]
    assert free.stderr == ""
    assert "NUMA nodes of the nvidia.com/gpu devices will steer default/train" in bound.stderr
    assert not_checked(free) == ["memory", "devices"]


def test_the_memory_manager_steers_every_pinned_pod(plan):
    done = plan("job.yaml", topologyManagerPolicy="best-effort", memoryManagerPolicy="Static")
    assert "free memory will steer default/encode-0 and 1 other pod," in done.stderr


def test_unknown_caches_are_a_warning_where_placement_reads_them(plan, tmp_path):
    (listing := tmp_path / "lscpu").write_text("# CPU,Core,Socket,Node\n0,0,0,0\n1,1,0,0\n")
    option = {"prefer-align-cpus-by-uncorecache": "true"}
    assert plan([manifest("p", 1)], listing).stderr == ""
    done = plan([manifest("p", 1)], listing, cpuManagerPolicyOptions=option)
    assert "the listing tells no caches" in done.stderr


def test_what_a_listing_does_not_tell_is_said_to_be_unchecked(plan):
    pods = [manifest("p", app(1, memory="100Ti")), paged("q", "100Gi")]
    assert not_checked(plan(pods)) == ["memory", "huge pages"]
    assert "not checked: the node's memory, huge pages" in plan(pods, output="text").stdout
    done = plan(pods, BROUGHT / "three-nodes.numactl")
    assert (results(done, "reason"), not_checked(done)) == (["OutOfmemory", ""], ["huge pages"])
    shown = plan(pods, BROUGHT / "three-nodes.numactl", output="text")
    assert shown.output.count("does not tell siblings") == 1


@pytest.mark.parametrize("folder", ["kernel/mm", "devices/system/node/node0"])
def test_huge_pages_must_fit(plan, tmp_path, folder):
    root = write_sysfs(tmp_path / "node", smt(8))
    (pages := root / "sys" / folder / "hugepages/hugepages-2048kB").mkdir(parents=True)
    (pages / "nr_hugepages").write_text("4\n")
    pods = [paged("a", "6Mi"), paged("b", "4Mi", "2048Ki"), paged("c", "1Gi", "1Gi")]
    pods += [paged("a", "6Mi") | {"status": {"phase": "Succeeded"}}, paged("d", "8Mi")]
    done = plan(pods, root)
    assert results(done, "reason") == ["", "OutOfhugepages-2Mi", "OutOfhugepages-1Gi", "", ""]
    assert "huge pages" not in not_checked(done)


def test_too_many_namespaces_are_refused_before_any_is_applied(plan, monkeypatch):
    monkeypatch.setattr("corelet.cli.commands.plan.decide", None)
    count = MAX_CLUSTER_OBJECTS + 1
    done = plan([{"kind": "Namespace", "metadata": {"name": f"n{i}"}} for i in range(count)])
    assert done.exit_code == 2
    assert "standard input: [15000]: the quotas, priority classes and namespaces" in done.stderr
