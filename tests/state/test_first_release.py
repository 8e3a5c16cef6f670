"""What the daemon of commit c57938e wrote, with the status that it gave at the time."""

import json

import pytest
from fnv_hash_fast import fnv1a_32
from google.protobuf.json_format import MessageToDict

from corelet.host.processes import boot_id
from corelet.proto.v1 import resource_manager_pb2 as api
from corelet.state.codec import VERSION, decode, decode_entry
from support.daemon import daemon_in_folder
from support.paths import DATA

SAMPLES = DATA / "state" / "c57938e"


def from_this_boot(mode):
    file = json.loads((SAMPLES / f"{mode}.json").read_text())
    data = json.dumps(json.loads(file["corelet"]["data"]) | {"boot_id": boot_id()})
    file["corelet"] |= {"data": data, "checksum": fnv1a_32(data.encode())}
    return json.dumps(file)


@pytest.fixture
def daemon(mode):
    own = {"mode": mode, "quotaBackstop": True, "isolation": {"allow": ["interrupts"]}}
    with daemon_in_folder(config={"reservedSystemCPUs": "0", "corelet": own}) as daemon:
        daemon.state_dir.mkdir()
        daemon.state_file.write_text(from_this_boot(mode))
        yield daemon.start()


@pytest.mark.parametrize("mode", ["standalone", "kubelet"])
def test_the_node_is_as_it_was_before_and_after_the_file_is_rewritten(daemon, mode):
    expected = json.loads((SAMPLES / f"{mode}.status.json").read_text()) | {"conflicts": None}
    for _ in ("upgraded", "restarted"):
        status = MessageToDict(daemon.client.status())
        # That release stored each sandbox's id, but did not report it.
        ids = [pod.pop("sandboxId", "") for pod in status["pods"]]
        assert any(ids) == (mode == "kubelet")
        assert {key: status.get(key) for key in expected} == expected
        assert json.loads(daemon.state_file.read_text())["corelet"]["version"] == VERSION
        daemon.restart()
    db, web = decode(daemon.state_file.read_bytes()).entries[:2]
    assert (db.pod.annotations, len(web.pod.terms)) == ({"corelet/isolate": "interrupts"}, 2)


@pytest.mark.parametrize("mode", ["kubelet"])
def test_a_runtime_carries_on_where_it_was(daemon):
    client, before = daemon.client, daemon.cpus()
    resting = api.Sandbox(id="s2", pod_uid="resting", cgroup_parent="/kubepods/podresting")
    assert client.start_sandbox(resting).pod.cpus == {"main": "2"}
    late = api.Container(id="older", pod_uid="db", name="main")
    late.resources.cpu_shares = 1024
    client.update_container(late)
    second = api.Container(id="c", pod_uid="guessed", name="second")
    second.resources.cpu_shares = 1024
    assert client.create_container(second).assignment.cpuset == "7"
    assert daemon.cpus()["db"] == before["db"]


def test_the_record_on_a_pods_cgroup_opens():
    db = decode((SAMPLES / "standalone.json").read_bytes()).entries[0]
    assert decode_entry((SAMPLES / "record.json").read_bytes()) == db
    assert {name: str(cpus) for name, cpus in db.cpus.items()} == {"init": "1", "main": "1,5"}
