"""The tuner, on dials that are only a dictionary."""

import errno
import itertools
import json

import pytest

from corelet.admission.wishes import Measure
from corelet.cpumanager.cpuset import CpuSet
from corelet.daemon.isolation.dials import Dial, Need
from corelet.daemon.isolation.tuner import Tuner
from corelet.state.errors import DamagedState, NewerState
from corelet.state.folder import Folder
from corelet.state.originals import Originals

START = {"top": "0-7", "top/a": "0-7", "top/b": "0-3"}


class Crash(BaseException):
    pass


class Board:
    """A dial's name is its path. `before_write` may raise, or change the dials."""

    kind, measure = "mask", Measure.INTERRUPTS

    def __init__(self, *, nested=False):
        self.values, self.nested = dict(START), nested
        self.before_write = lambda name: None
        self.blind, self.excuse = CpuSet(), ""

    def survey(self, need, records):
        for name in sorted(self.values):
            value, parent = CpuSet.parse(self.values[name]), name.rpartition("/")[0]
            options = {"parents": (parent,), "blind": self.blind, "excuse": self.excuse}
            yield Dial(name, value - self.blind, lambda was: was - need.cpus, **options)

    def write(self, name, value):
        self.before_write(name)
        self.values[name] = str(value - self.blind)
        for child, cpus in self.values.items() if self.nested else ():
            assert CpuSet.parse(cpus) <= CpuSet.parse(self.values["top"]), f"{child} sticks out"


def quiet(cpus):
    return Need({"/pod": CpuSet.parse(cpus)})


def tuner_in(folder, boot="boot"):
    originals = Originals(folder if isinstance(folder, Folder) else Folder(folder), boot)
    return Tuner(originals, originals.load())


def test_dials_follow_the_need_and_nothing_is_left_afterwards(tmp_path):
    board, tuner = Board(), tuner_in(tmp_path)
    tuner.tune(board, quiet("1,5"))
    assert board.values == {"top": "0,2-4,6-7", "top/a": "0,2-4,6-7", "top/b": "0,2-3"}
    tuner.tune(board, quiet("6"))
    assert board.values == {"top": "0-5,7", "top/a": "0-5,7", "top/b": "0-3"}
    assert not tuner.tune(board, quiet("6")).turned
    tuner.tune(board, Need())
    assert (board.values, tuner.idle, list(tmp_path.iterdir())) == (START, True, [])


@pytest.mark.parametrize("nested", [False, True])
def test_after_a_crash_at_any_step_the_originals_come_back(tmp_path, nested):
    class Mortal(Folder):
        def __getattribute__(self, name):
            if name in ("create", "write", "rename", "unlink", "sync_names"):
                step(name)
            return super().__getattribute__(name)

    def step(_):
        if next(steps) == fatal:
            raise Crash

    for fatal in itertools.count():
        board, steps = Board(nested=nested), itertools.count()
        board.before_write = step
        tuner = tuner_in(Mortal(tmp_path))
        try:
            for need in (quiet("1,5"), quiet("2,5"), quiet("6"), Need()):
                tuner.tune(board, need)
        except Crash:
            assert not tuner_in(tmp_path).tune(board, Need()).failures
            assert board.values == START, f"after a crash at step {fatal}"
        else:
            break
    assert fatal > 25


def test_a_value_that_someone_else_has_set_is_kept(tmp_path):
    board = Board()
    tuner_in(tmp_path).tune(board, quiet("1,5"))
    board.values["top/a"] = "6"
    outcome = tuner_in(tmp_path).tune(board, Need())
    assert board.values == {**START, "top/a": "6"}
    assert [dial.name for dial in outcome.kept] == ["top/a"]


def test_if_theirs_is_on_quiet_cpus_it_is_narrowed_and_becomes_the_original(tmp_path):
    board, tuner = Board(), tuner_in(tmp_path)
    tuner.tune(board, quiet("1,5"))
    board.values["top/a"] = "4-5"
    tuner.tune(board, quiet("1,5"))
    assert board.values["top/a"] == "4"
    tuner.tune(board, Need())
    assert board.values["top/a"] == "4-5"


def test_a_new_dial_has_its_parents_original_but_an_old_one_that_looks_alike_does_not(tmp_path):
    board = Board()
    board.values["top/alike"] = "0-6"
    tuner_in(tmp_path).tune(board, quiet("7"))
    board.values |= {"top/new": "0-6", "top/new/newer": "0-6", "top/alike/new": "0-6"}
    tuner_in(tmp_path).tune(board, Need())
    assert [name for name, cpus in board.values.items() if cpus == "0-6"] == [
        "top/alike",
        "top/alike/new",
    ]


def test_a_dial_that_is_born_during_a_pass_is_caught(tmp_path):
    def fork(name):
        if name == "top":
            board.values[f"top/child{len(board.values)}"] = board.values["top"]

    board, tuner = Board(), tuner_in(tmp_path)
    board.before_write = fork
    for need, cpus in ((quiet("7"), "0-6"), (quiet("6-7"), "0-5"), (Need(), "0-7")):
        tuner.tune(board, need)
        assert {value for name, value in board.values.items() if "child" in name} == {cpus}


def test_cpus_that_the_kernel_drops_are_not_taken_for_someone_elses_change(tmp_path):
    board, tuner = Board(), tuner_in(tmp_path)
    tuner.tune(board, quiet("1"))
    board.blind = CpuSet.parse("7")
    tuner.tune(board, quiet("1-2"))
    board.blind = CpuSet()
    assert not tuner.tune(board, Need()).kept
    assert board.values == START


def test_a_dial_that_will_not_move_is_a_failure_unless_it_is_excused(tmp_path):
    def refuse(name):
        if name == "top/a":
            tries.append(name)
            raise OSError(errno.EIO, "Input/output error")

    board, tuner, tries = Board(), tuner_in(tmp_path), []
    board.before_write, board.excuse = refuse, "stuck"
    for _ in range(3):
        outcome = tuner.tune(board, quiet("7"))
        assert ([dial.name for dial in outcome.excused], outcome.failures) == (["top/a"], [])
    assert not tuner.tune(board, Need()).failures
    assert tries == ["top/a"]

    board.excuse = ""
    (failure,) = tuner.tune(board, quiet("7")).failures
    assert failure.message == "cannot set mask of top/a to 0-6: Input/output error"
    restarted = tuner_in(tmp_path)
    assert not restarted.tune(board, Need()).failures
    assert (board.values, restarted.idle) == (START, True)


def test_a_failure_to_put_back_is_remembered_for_next_time(tmp_path):
    def refuse(name):
        raise OSError(errno.EROFS, "Read-only file system")

    board = Board()
    tuner_in(tmp_path).tune(board, quiet("7"))
    board.before_write = refuse
    assert len(tuner_in(tmp_path).tune(board, Need()).failures) == 2
    board.before_write = lambda name: None
    tuner_in(tmp_path).tune(board, Need())
    assert board.values == START


def test_on_a_full_disk_nothing_is_changed_but_everything_is_put_back(tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    board, folder = Board(), Folder(tmp_path)
    tuner = tuner_in(folder)
    tuner.tune(board, quiet("7"))
    folder.write = full
    (failure,) = tuner.tune(board, quiet("6-7")).failures
    assert ("No space left" in failure.message, board.values["top"]) == (True, "0-6")
    assert not tuner.tune(board, Need()).failures
    assert board.values == START


def test_records_of_another_boot_count_for_nothing(tmp_path):
    board = Board()
    tuner_in(tmp_path).tune(board, quiet("7"))
    assert not tuner_in(tmp_path, "later").tune(board, Need()).turned


def test_a_damaged_or_newer_file_is_never_believed(tmp_path):
    tuner_in(tmp_path).tune(Board(), quiet("7"))
    file = tmp_path / "host_settings"
    sound = file.read_bytes()
    for damaged in (b"", b"[]", b"\xff", sound[:-9], sound.replace(b"0-7", b"0-5")):
        file.write_bytes(damaged)
        with pytest.raises(DamagedState, match="host_settings"):
            tuner_in(tmp_path)
    file.write_text(json.dumps({"version": 2}))
    with pytest.raises(NewerState):
        tuner_in(tmp_path)
