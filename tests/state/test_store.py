import json

import pytest
from fnv_hash_fast import fnv1a_32

from corelet.admission.healing import reconfigure
from corelet.cpumanager.policy import Policy
from corelet.state.checkpoint import read_checkpoint
from corelet.state.codec import Encoder
from corelet.state.errors import NewerState, SaveError
from corelet.state.exporting import ExportError, export
from corelet.state.folder import Folder
from corelet.state.store import FILE, Store
from support.ledgers import admitted, empty_ledger, settings_of
from support.machines import flat
from support.paths import KUBELET
from support.pods import init, pod

ONE = admitted(empty_ledger(), pod("a", 2, uid="8bb3a3e4-53cd-5333-92ab-5309c63d3b78"))
TWO = admitted(ONE, pod("b", init(1), 2, uid="b"))


def store_in(path):
    return Store(Folder(path), "boot")


@pytest.fixture
def file(tmp_path):
    store = store_in(tmp_path)
    store.save(ONE)
    store.save(TWO)
    return tmp_path / FILE


def test_the_kubelets_keys_are_what_it_would_write():
    written = json.loads(Encoder("boot").encode(ONE))
    own = written.pop("corelet")
    assert written == json.loads((KUBELET / "state" / "static-one.state").read_text())
    assert (own["version"], own["checksum"]) == (1, fnv1a_32(own["data"].encode()))


def test_policy_none_is_written_as_the_kubelet_writes_it():
    written = json.loads(Encoder("boot").encode(empty_ledger(policy=Policy("none"))))
    del written["corelet"]
    assert written == {"policyName": "none", "defaultCpuSet": "", "checksum": 1353318690}


def test_loads_what_was_saved(file):
    loaded = store_in(file.parent).load()
    assert (loaded.saved.entries, loaded.saved.boot_id, loaded.damage) == (TWO.live, "boot", ())
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("damage", "cause", "survivor"),
    [
        (lambda data: b"", "empty", ONE),
        (lambda data: data[:60], "not valid JSON", ONE),
        (lambda data: data.replace(b"2,6", b"3,7"), "corelet.checksum", ONE),
        (lambda data: b"\0" * 20 + data[20:], "not valid JSON", TWO),
        (lambda data: data.replace(b'"main":"2,6', b'"main":"3,7'), "checksum is", TWO),
    ],
)
def test_a_damaged_file_is_kept_aside(file, damage, cause, survivor):
    damaged = damage(file.read_bytes())
    file.write_bytes(damaged)
    store = store_in(file.parent)
    loaded = store.load()
    assert (loaded.saved.entries, loaded.saved.partial) == (survivor.live, survivor is ONE)
    assert cause in loaded.damage[0]
    store.save(survivor)
    assert [path.read_bytes() for path in file.parent.glob("*.damaged-*")] == [damaged]


def test_a_missing_file_is_restored_from_the_copy(file):
    file.unlink()
    loaded = store_in(file.parent).load()
    assert loaded.saved.entries == ONE.live
    assert "missing" in loaded.damage[0]


def test_a_newer_file_is_refused_and_left_alone(file):
    file.write_text('{"corelet": {"version": 99, "data": ["another shape"]}}')
    before = {path: path.read_bytes() for path in file.parent.iterdir()}
    with pytest.raises(NewerState, match=f"{file}: format version 99"):
        store_in(file.parent).load()
    assert {path: path.read_bytes() for path in file.parent.iterdir()} == before


def test_a_failed_save_leaves_the_file(file):
    (file.parent / f"{FILE}.new").mkdir()
    store = store_in(file.parent)
    with pytest.raises(SaveError, match="Is a directory"):
        store.save(ONE)
    assert not store.intact()
    assert store.load().saved.entries == TWO.live


def test_export_keeps_init_entries_and_drops_our_key():
    exported = export(Encoder("boot").encode(TWO))
    assert list(json.loads(exported)) == ["policyName", "defaultCpuSet", "entries", "checksum"]
    assert read_checkpoint(exported).entries["b"] == TWO.entries["b"].cpus


NONE = admitted(empty_ledger(policy=Policy("none")), pod("a", 2))
STRICT = empty_ledger(flat(4), policy=Policy(strict_cpu_reservation=True))


@pytest.mark.parametrize(
    ("ledger", "obstacle"),
    [
        (NONE, "the policy is 'none'"),
        (reconfigure(NONE, settings_of()), "default/a: it was admitted under policy 'none'"),
        (reconfigure(ONE, settings_of(reserved="0-1")), "default/a: holds reserved CPUs 1"),
        (admitted(STRICT, pod("a", 3)), "the shared pool is empty"),
    ],
)
def test_export_names_what_prevents_it(ledger, obstacle):
    with pytest.raises(ExportError, match=obstacle):
        export(Encoder("boot").encode(ledger))
