"""A file that any release wrote opens whole in every later one. Never edit a sample: add one."""

import json

import pytest

from corelet.admission.healing import restore
from corelet.state.codec import VERSION, decode, encode
from support.ledgers import cpus_of, settings_of
from support.machines import flat
from support.paths import DATA

VERSIONS = range(1, VERSION + 1)


def sample(version):
    return (DATA / "state" / f"version-{version}.json").read_bytes()


def own_data(file):
    return json.loads(json.loads(file)["corelet"]["data"])


@pytest.mark.parametrize("version", VERSIONS)
def test_each_versions_sample_gives_the_same_node(version):
    saved = decode(sample(version))
    ledger = restore(settings_of(flat(8)), saved.entries, saved.objects)
    assert cpus_of(ledger) == {
        "db": {"init": "1", "main": "1-2"},
        "run": {"main": "3"},
        "early": {},
        "guessed": {"main": "6"},
        "imported": {"main": "7"},
    }
    assert str(ledger.pool) == "0,4-5"
    assert ledger.awaited_uids == {"rebooted"}
    assert [str(each.key) for each in saved.objects] == [
        "resourcequota/pods",
        "priorityclass/high",
        "namespace/prod",
    ]


def test_no_field_of_the_present_version_is_dropped_or_renamed():
    assert own_data(encode(decode(sample(VERSION)))) == own_data(sample(VERSION))
