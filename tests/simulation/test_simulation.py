"""A quick slice of the simulation, and proof that it can fail."""

import inspect
import textwrap

import pytest

from corelet.daemon import recovery
from corelet.daemon.engine import Engine
from corelet.state import folder
from simulation.faults import BUS, CGROUPS, FAULTS
from simulation.node import BACK_ENDS
from simulation.search import explore

SEED, STEPS = 3, 5


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_no_fault_breaks_a_promise(back_end):
    counts = explore(back_end, SEED, STEPS, one_in=7 if back_end.endswith("systemd") else 13)
    absent = {"none": (CGROUPS, BUS), "cgroupfs": (BUS,), "systemd": ()}[back_end.split("-")[-1]]
    assert {fault.name for fault in FAULTS if fault.door not in absent} <= counts.keys()


@pytest.mark.parametrize(
    ("function", "step", "instead", "complaint"),
    [
        (folder.replace_durably, "folder.sync(descriptor)", "pass", "wrong after a power cut"),
        (folder.replace_durably, "folder.sync_names()", "pass", "wrong after a power cut"),
        (Engine._move_to, "self._revert_cgroups()", "pass", "cgroups|CPUs|quota"),
        (Engine._revert_file, "self._save(self._store.revert, self.ledger)", "pass", "a kill"),
        (Engine._end_processes, "if releasing:", "if False:", "lost its process"),
        (recovery._with_running_pods, "if found is None:", "if True:", "wrong after|outlived"),
    ],
)
def test_it_turns_red_without_one_step(monkeypatch, function, step, instead, complaint):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(step) == 1
    defined = {}
    exec(source.replace(step, instead), function.__globals__, defined)
    monkeypatch.setattr(function, "__code__", defined[function.__name__].__code__)
    with pytest.raises(AssertionError, match=complaint):
        explore("v2-cgroupfs", SEED, STEPS, one_in=13)
