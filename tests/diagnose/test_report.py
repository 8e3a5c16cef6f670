"""`corelet report`, of a node that is a folder and of copied files."""

import gzip
import io
import json
import os
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corelet.cli.commands import audit as command
from corelet.cpumanager.cpuset import CpuSet
from corelet.host import archive
from corelet.host.archive import Part, pack, unpack
from corelet.host.machine import read_machine
from corelet.state.codec import Saved, encode
from corelet.state.kubelet import kubelet_keys
from support.builders.damage import damaged_json
from support.builders.pods import app, init, manifest
from support.cli import invoke
from support.daemon import EIGHT_CPUS
from support.fakes.apiserver import mock_api_server
from support.fakes.node_tree import NodeTree
from support.paths import DATA, EXAMPLES, KUBELET

BROUGHT = DATA / "brought"
LEAKY = EXAMPLES / "leaky-node"
SECRET = "s3cr3t"
STATE = "/var/lib/kubelet/cpu_manager_state"
FILES = (
    *("--state", LEAKY / "cpu_manager_state", "--pods", LEAKY / "pods.json"),
    *("--config", BROUGHT / "misspelt.yaml", "--topology", EIGHT_CPUS),
)


@pytest.fixture
def report(tmp_path):
    return tmp_path / "node.tar.gz"


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A node whose journal has one line of the daemon's, and one that is not corelet's."""
    tree = NodeTree(tmp_path / "root")
    line = json.dumps({"timestamp": "1", "event": "failed", "cause": "full", "thread": SECRET})
    script = f"""#!/bin/sh
[ "$1 $2" = "--root={tree.root} --unit=corelet.service" ] && echo '{line}' && echo {SECRET}
"""
    tree.write("/bin/journalctl", script).chmod(0o755)
    monkeypatch.setenv("PATH", str(tree.root / "bin"))
    monkeypatch.setattr(command, "ROOT", tree.root)
    return tree


def on_node(tree, report):
    done = invoke("report", "--output", report, "--state-dir", tree.root / "var/lib/corelet")
    assert done.exit_code == 0
    return done


def answer(*arguments):
    done = invoke(*arguments, "-o", "json")
    return done.exit_code, json.loads(done.stdout)


def parts_of(report):
    return unpack(report.read_bytes(), "")


def text_of(report):
    return gzip.decompress(report.read_bytes()).decode()


def test_a_node_gives_the_same_answers_from_its_report_which_has_no_secret(tree, report):
    pod = manifest("a", init(1), app(2), uid="a")
    pod["metadata"]["annotations"] = {"example.com/token": SECRET}
    pod["spec"]["containers"][0] |= {
        "env": [{"name": "TOKEN", "value": SECRET}],
        "command": [SECRET],
        "image": SECRET,
    }
    tree.write(STATE, kubelet_keys("static", "0,2-3,6-7", {"a": {"init": "4", "main": "1,5"}}))
    tree.kubelet(
        *("--kubeconfig=/kubeconfig", "--hostname-override=n1", f"--token={SECRET}"),
        *("--reserved-cpus=0", f"--cgroup-root=/corelet-test-absent-{os.getpid()}"),
        cpuManagerPolicy="static",
        staticPodURLHeader={"Authorization": [SECRET]},
        featureGates={"token": SECRET},
    )
    tree.write("/etc/corelet/config.yaml", "corelet: {mode: kubelet, reservedSystemCPUs: 0-1}")
    tree.write("/var/lib/corelet/cpu_manager_state", encode(Saved()).decode())
    shim = json.dumps({"timestamp": "2", "event": "no connection", "cause": SECRET})
    tree.write(
        "/var/log/pods/kube-system_corelet-x_1/nri/0.log", f"2026-01-01T00:00:00Z stderr F {shim}\n"
    )
    tree.write("/sys/class/net/eth0/device/numa_node", "0")
    with mock_api_server(tree.root / "kubeconfig") as api:
        api.put(pod)
        assert "Not gathered" not in on_node(tree, report).stdout
        live = answer("audit")

    assert report.stat().st_mode & 0o777 == 0o600
    assert SECRET not in text_of(report)
    assert (live[1]["leakedCpus"], live[1]["unchecked"]) == ("4", [])
    assert answer("audit", report) == live
    assert read_machine(report) == read_machine(tree.root)
    assert read_machine(report).nic_nodes("eth0") == CpuSet.of([0])
    assert list(map(json.loads, parts_of(report)[Part.LOG].splitlines())) == [
        {"source": "daemon", "timestamp": "1", "event": "failed", "cause": "full"},
        {"source": "nri", "timestamp": "2", "event": "no connection"},
    ]
    _, planned = answer("plan", report, "--topology", report, "--config", report, "--state", report)
    assert [each["cpus"] for each in planned["results"]] == [{"init": "2", "main": "2,6"}]


def test_it_says_what_it_could_not_gather_and_keeps_the_causes_out(tree, report):
    tree.kubelet("--kubeconfig=/kubeconfig")
    tree.write("/kubeconfig", f"token: [{SECRET}")
    absent = on_node(tree, report).stdout.partition("Not gathered")[2]
    assert "kubelet-state.json: " in absent
    assert "not a kubeconfig" in absent
    assert "kubeconfig" not in text_of(report)
    assert Part.PODS in json.loads(parts_of(report)[Part.INDEX])["missing"]
    assert "has no state file" in invoke("audit", report).stderr
    assert "has no pods.json" in invoke("plan", report, "--topology", report).stderr


def test_copied_files_give_the_same_answers_from_their_report(report):
    done = invoke("report", "--output", report, *FILES)
    assert "log.jsonl: it needs the node itself" in done.stdout
    assert answer("audit", report) == answer("audit", *FILES)
    same = ("--state", report, "--config", report, "--topology", report)
    originals = (*FILES[:2], *FILES[4:])
    new = BROUGHT / "pod-of-2.yaml"
    assert answer("plan", report, new, *same) == answer("plan", FILES[3], new, *originals)


@pytest.mark.parametrize("listing", [BROUGHT / "hybrid.lscpu", KUBELET / "topologies/snc-96.lscpu"])
def test_a_topology_alone(report, listing):
    invoke("report", "--output", report, "--topology", listing)
    assert read_machine(report) == read_machine(listing)
    assert answer("topology", "--topology", report) == answer("topology", "--topology", listing)


@pytest.mark.parametrize(
    "config",
    [
        f"machine: {{token: {SECRET}, kubelet: {{extraConfig: {{cpuManagerPolicy: static}}}}}}",
        f"token: {SECRET}\nkubelet-arg: [reserved-cpus=0-1, token={SECRET}]",
        "{cpuManagerPolicy: static, podMaxPids: 9}",
        "kind: NodeConfig\nspec: {kubelet: {flags: [--kube-reserved=memory=1Gi --max-pods=9]}}",
    ],
)
def test_a_distributions_settings_survive_and_its_tokens_do_not(tmp_path, report, config):
    (file := tmp_path / "config").write_text(config)
    files = ("--state", BROUGHT / "holds-1.state", "--config", file, "--topology", EIGHT_CPUS)
    invoke("report", "--output", report, *files)
    assert SECRET not in text_of(report)
    first, second = invoke("audit", report), invoke("audit", *files)
    assert (first.exit_code, first.stdout) == (second.exit_code, second.stdout)


@pytest.mark.parametrize(
    "state",
    [
        f"token: {SECRET}",
        json.dumps({**kubelet_keys("static", "0-7", {}), "checksum": 1, "x": SECRET}),
    ],
)
def test_a_damaged_state_file_is_reported_but_not_copied_blindly(tmp_path, report, state):
    (file := tmp_path / "state").write_text(state)
    invoke("report", "--output", report, "--state", file)
    assert SECRET not in text_of(report)
    assert answer("audit", report) == answer("audit", "--state", file)


def test_it_replaces_an_old_file_or_a_link_but_no_input_or_folder(tmp_path, report):
    (other := tmp_path / "other").write_text("mine")
    report.symlink_to(other)
    assert invoke("report", "--output", report, *FILES).exit_code == 0
    assert (other.read_text(), report.lstat().st_mode & 0o777) == ("mine", 0o600)
    assert invoke("report", "--output", other, "--state", other).exit_code == 2
    assert invoke("report", "--output", tmp_path, *FILES).exit_code == 2
    assert invoke("report", "--output", tmp_path / "no/such", *FILES).exit_code == 3
    assert sorted(tmp_path.iterdir()) == [report, other]


def linked():
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w:gz") as tar:
        member = tarfile.TarInfo("corelet-report/report.json")
        member.type, member.linkname = tarfile.SYMTYPE, "elsewhere"
        tar.addfile(member)
    return plain.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"{}", "not an archive"),
        (gzip.compress(b"text"), "not an archive"),
        (pack({Part.INDEX: b"{}"})[:-20], "damaged"),
        (linked(), "it has no report.json"),
        (pack({Part.INDEX: b'{"format": 2}'}), "newer corelet"),
        (pack({Part.INDEX: b'{"format": 1}'}), "[report.json]: Object missing"),
        (gzip.compress(bytes(2 << 20)), "above the limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_report_is_refused(monkeypatch, report, data, cause):
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 1 << 20)
    report.write_bytes(data)
    done = invoke("audit", report)
    assert (done.exit_code, str(report) in done.stderr, cause in done.stderr) == (2, True, True)


@given(data=st.data())
def test_a_damaged_part_gives_no_traceback(tmp_path_factory, data):
    good, bad = (tmp_path_factory.getbasetemp() / name for name in ("good.tgz", "bad.tgz"))
    if not good.exists():
        invoke("report", "--output", good, *FILES)
    parts = parts_of(good)
    part = data.draw(st.sampled_from(sorted(parts)))
    bad.write_bytes(pack({**parts, part: data.draw(damaged_json(json.loads(parts[part])))}))
    assert invoke("audit", bad).exit_code in (0, 1, 2)
