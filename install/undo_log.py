"""Taking a list of steps so that a run which is cut off can be finished or undone by the next.

The whole list, with the text of every file that it replaces, is on disk before the first step.
"""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Final

import msgspec

from ..kube.errors import InputError
from ..state.errors import DamagedState
from .node import RECORDS, Node, UnfitError, cause_of
from .steps import RestartKubelet, Step, Stop
from .system import StepError

UNDO_LOG: Final = f"{RECORDS}/undo_log.json"
_LOCK: Final = "/run/corelet-node.lock"
_FAILURES: Final = (StepError, OSError, InputError, DamagedState)


class SwitchError(Exception):
    """A step failed. The message says which, and whether the node is as it was."""


class UndoLog(msgspec.Struct):
    command: str
    steps: Sequence[Step]
    begun: int = 0
    """All of these steps but the last are done."""
    undoing: bool = False


@contextmanager
def sole_switch(node: Node) -> Iterator[None]:
    path = node.locate(_LOCK)
    try:
        lock = open(path, "a", opener=partial(os.open, mode=0o600))  # noqa: SIM115
    except OSError as error:
        raise UnfitError(f"{cause_of(error)}. Run this as root, on the node") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(lock.fileno()).st_nlink:  # Its last holder has just removed it.
                raise BlockingIOError
        except BlockingIOError:
            raise UnfitError("another `corelet node` command is under way") from None
        try:
            yield
        finally:
            path.unlink()


def unfinished(node: Node) -> UndoLog | None:
    if (text := node.read(UNDO_LOG)) is None:
        return None
    try:
        return msgspec.json.decode(text, type=UndoLog)
    except msgspec.DecodeError as error:
        raise UnfitError(
            f"{UNDO_LOG} cannot be read ({error}). If another release wrote it, let that one "
            "finish. Or else remove it, and run this again"
        ) from None


def finish(node: Node, log: UndoLog) -> None:
    """Take the steps that are left. If one fails, undo them all and raise SwitchError."""
    for index in range(max(log.begun - 1, 0), len(log.steps)):
        step, log.begun = log.steps[index], index + 1
        try:
            _save(node, log)
            if step.title:
                node.say(f"{place(log.steps, index)} {step.title}")
            step.do(node)
        except _FAILURES as error:
            failure = f"step {place(log.steps, index)} ({step.title}): {cause_of(error)}"
            try:
                undo(node, log)
            except SwitchError as second:
                raise SwitchError(f"failed at {failure}\n{second}") from None
            raise SwitchError(f"failed at {failure}\nEvery step was undone.") from None
    node.write(UNDO_LOG, None)


def undo(node: Node, log: UndoLog) -> None:
    """A step that cannot be undone does not hold up the others: one may bring the kubelet back.

    But until the kubelet is back, nothing is taken away, since it may need that to start.
    """
    log.undoing, failures, kubelet_is_back = True, list[str](), True
    for index in reversed(range(log.begun)):
        step = log.steps[index]
        if not (kubelet_is_back or isinstance(step, Stop)):
            continue
        if not failures:
            log.begun = index + 1
            _save_if_possible(node, log)
        try:
            if step.title:
                node.say(f"undoing: {step.title}")
            step.undo(node)
        except _FAILURES as error:
            failures.append(f"Could not undo {step.title or 'the daemon'}: {cause_of(error)}")
            kubelet_is_back &= not isinstance(step, RestartKubelet)
    if failures:
        raise SwitchError("\n".join([*failures, "Mend that, and run this again."]))
    node.write(UNDO_LOG, None)


def place(steps: Sequence[Step], index: int) -> str:
    """A step without a title has nothing to do until it is undone."""
    titled = [bool(step.title) for step in steps]
    return f"{sum(titled[: index + 1])}/{sum(titled)}"


def _save(node: Node, log: UndoLog) -> None:
    node.write(UNDO_LOG, msgspec.json.format(msgspec.json.encode(log)).decode())


def _save_if_possible(node: Node, log: UndoLog) -> None:
    """A full disk may be why the steps are being undone."""
    try:
        _save(node, log)
    except OSError as error:
        node.say(f"cannot record the progress: {cause_of(error)}")
