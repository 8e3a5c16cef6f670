"""The steps of a switch. Each is a plain value, so that the undo log can hold it.

`do` and `undo` may be repeated, and `undo` may follow any part of `do`. No step stops the kubelet
or the runtime: a restart is one job, which systemd finishes whatever becomes of this process.
"""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Final

import msgspec

from ..config.kubelet import find_kubelet
from ..config.source import config_beside
from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..state.errors import DamagedState, NewerState
from ..state.exporting import ExportError, export
from ..state.kubelet import read_checkpoint
from ..state.store import FILE, PREVIOUS
from .node import RECORDS, STATE_DIR, UNITS, Node
from .system import StepError

IN_TRANSIT: Final = f"{RECORDS}/{FILE}"
"""A static kubelet's state, on its way from the kubelet or to it."""
IMPORTED: Final = f"{IN_TRANSIT}.imported"
"""A copy of that state as the kubelet left it."""
_STATE: Final = f"{STATE_DIR}/{FILE}"
_DEVICE_PLUGINS: Final = "/var/lib/kubelet/device-plugins/kubelet.sock"
"""A kubelet listens here only once its CPU manager has accepted the state."""


class Edit(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file's text, or a link's target. None stands for no file."""

    path: str
    before: str | None
    after: str | None
    link: bool = False

    def is_overtaken(self, node: Node) -> bool:
        """Days may pass between a run that was cut off and the next."""
        text = node.read_link(self.path) if self.link else node.read(self.path)
        return text not in (self.before, self.after)

    def diff(self) -> Iterator[str]:
        if self.link:
            yield f"remove {self.path}" if self.after is None else f"link {self.path}"
        elif self.after is None:
            yield f"remove {self.path}"
        else:
            yield f"{'create' if self.before is None else 'change'} {self.path}"
            old, new = (self.before or "").splitlines(), self.after.splitlines()
            lines = list(difflib.unified_diff(old, new, n=0, lineterm=""))[2:]
            yield from (f"  {line}" for line in lines if not line.startswith("@@"))


def edits(node: Node, wanted: Iterable[tuple[str, str | None]]) -> list[Edit]:
    """Return an edit for each file that is not as wanted."""
    every = (Edit(path, node.read(path), text) for path, text in wanted)
    return [each for each in every if each.before != each.after]


class _Step(msgspec.Struct, frozen=True, tag=True):
    title: str
    edits: Sequence[Edit] = ()

    def do(self, node: Node) -> None:
        if changed := [each.path for each in self.edits if each.is_overtaken(node)]:
            raise StepError(f"something else has changed {', '.join(changed)} meanwhile")
        _write(node, [(each, each.after) for each in self.edits])

    def undo(self, node: Node) -> None:
        ours = [each for each in reversed(self.edits) if not each.is_overtaken(node)]
        _write(node, [(each, each.before) for each in ours])


class Write(_Step, frozen=True):
    pass


class Start(_Step, frozen=True, kw_only=True):
    """Start one of corelet's services, or restart it."""

    unit: str
    was_active: bool

    def do(self, node: Node) -> None:
        super().do(node)
        _restart(node, self.unit)

    def undo(self, node: Node) -> None:
        if not self.was_active:
            node.system.stop(self.unit)
        super().undo(node)
        # It may have been uninstalled since a run that could not be undone.
        if self.was_active and node.read(f"{UNITS}/{self.unit}") is not None:
            _restart(node, self.unit)


class Stop(_Step, frozen=True, kw_only=True):
    unit: str
    was_active: bool

    def do(self, node: Node) -> None:
        node.system.stop(self.unit)
        super().do(node)

    def undo(self, node: Node) -> None:
        super().undo(node)
        if self.was_active:
            _restart(node, self.unit)


class RestartRuntime(_Step, frozen=True, kw_only=True):
    """Turn NRI on. Only a runtime that has not come back is restarted a second time."""

    unit: str
    socket: str
    nri_socket: str

    def do(self, node: Node) -> None:
        super().do(node)
        if not node.system.listens(self.nri_socket):
            _restart(node, self.unit)
        self._await_answer(node)
        node.wait(lambda: node.system.listens(self.nri_socket), f"NRI at {self.nri_socket}")

    def undo(self, node: Node) -> None:
        super().undo(node)
        if node.system.runtime(self.socket) is None:
            _restart(node, self.unit)
            self._await_answer(node)

    def _await_answer(self, node: Node) -> None:
        node.wait(lambda: node.system.runtime(self.socket), f"the runtime at {self.socket}")


class RestartKubelet(_Step, frozen=True, kw_only=True):
    unit: str
    old_policy: str
    new_policy: str

    def do(self, node: Node) -> None:
        super().do(node)
        self._restart(node, self.new_policy)

    def undo(self, node: Node) -> None:
        super().undo(node)
        self._restart(node, self.old_policy)

    def _restart(self, node: Node, policy: str) -> None:
        def serves() -> bool:
            _check_active(node, self.unit)
            return node.system.listens(_DEVICE_PLUGINS) and find_kubelet(node.root).running

        _restart(node, self.unit)
        node.wait(serves, "the kubelet to serve")
        if (found := config_beside(find_kubelet(node.root)).kubelet.policy) != policy:
            raise StepError(f"the kubelet came back on policy {found}, not {policy}")


class ImportState(_Step, frozen=True):
    """The daemon imports a kubelet's file that it finds in its own folder."""

    def do(self, node: Node) -> None:
        if (text := node.read(IN_TRANSIT)) is None:
            return
        with node.without_daemon():
            node.write(IMPORTED, text)
            node.write(f"{STATE_DIR}/{PREVIOUS}", None)
            node.write(_STATE, text)
            node.write(IN_TRANSIT, None)

    def undo(self, node: Node) -> None:
        if (text := node.read(IMPORTED)) is None:
            return
        if node.read(_STATE) != text and node.read(IN_TRANSIT) is None:
            with suppress(StepError):  # What the kubelet left is then the best that there is.
                text = exported_state(node)
        try:
            node.write(IN_TRANSIT, text)
        except OSError:  # On a full disk, a file can still be renamed.
            node.locate(IMPORTED).replace(node.locate(IN_TRANSIT))
        node.write(IMPORTED, None)


class ExportState(_Step, frozen=True, kw_only=True):
    to: str

    def do(self, node: Node) -> None:
        with node.without_daemon():
            node.write(self.to, exported_state(node))

    def undo(self, node: Node) -> None:
        node.write(self.to, None)


class AwaitShim(_Step, frozen=True, kw_only=True):
    after: int
    """The time of the last listing before the switch, or 0."""

    def do(self, node: Node) -> None:
        def has_listed() -> bool:
            status = node.system.daemon()
            return status is not None and status.shim_contact.last_listing_unix_seconds > self.after

        node.wait(has_listed, "the shim to report the runtime's pods")


class AwaitNoDaemon(_Step, frozen=True):
    def do(self, node: Node) -> None:
        node.wait(lambda: not node.daemon_runs(), f"the daemon to let go of {STATE_DIR}")


class Reset(_Step, frozen=True, kw_only=True):
    """Put back what the daemon set. That needs no undoing: a daemon sets it again as it starts."""

    runtime: str
    flags: Sequence[str] = ()
    when_undone: bool = False
    """It then stands before the step that starts the daemon, and does nothing on the way there."""

    def do(self, node: Node) -> None:
        if not self.when_undone:
            self._reset(node)

    def undo(self, node: Node) -> None:
        if self.when_undone:
            self._reset(node)

    def _reset(self, node: Node) -> None:
        kubelet = find_kubelet(node.root)
        if kubelet.running and config_beside(kubelet).kubelet.policy == "static":
            # Until then, only the cpusets that are about to go keep them off the exclusive CPUs.
            what = "the kubelet to give each container its cpuset"
            node.wait(lambda: self._kubelet_has_placed_all(node, kubelet.state_file), what)
        node.system.reset([f"--state-dir={node.locate(STATE_DIR)}", *self.flags])

    def _kubelet_has_placed_all(self, node: Node, state: Path) -> bool:
        if (runtime := node.system.runtime(self.runtime)) is None:
            return False
        entries = read_checkpoint(state.read_bytes()).entries
        pinned = [cpus for containers in entries.values() for cpus in containers.values()]
        exclusive = CpuSet.union(pinned)
        return not exclusive or all(
            cpus in pinned or (cpus and not cpus & exclusive)
            for cpus in _own_cpusets(node, runtime.containers)
        )


Step = (
    Write
    | Start
    | Stop
    | RestartRuntime
    | RestartKubelet
    | ImportState
    | ExportState
    | AwaitShim
    | AwaitNoDaemon
    | Reset
)


def exported_state(node: Node) -> str:
    if (text := node.read(_STATE)) is None:
        raise StepError(f"{_STATE} is missing, and only a running daemon can make it again")
    try:
        return export(text.encode(), kubelets_file=find_kubelet(node.root).state_file).decode()
    except (DamagedState, NewerState, ExportError) as error:
        raise StepError(str(error)) from None


def _write(node: Node, writes: Sequence[tuple[Edit, str | None]]) -> None:
    """systemd learns of a unit's new files before any later file can count on them."""
    for of_units, group in groupby(writes, lambda each: each[0].path.startswith(UNITS)):
        for edit, text in group:
            node.write(edit.path, text, link=edit.link)
        if of_units:
            node.system.reload()


def _restart(node: Node, unit: str) -> None:
    node.system.restart(unit)
    _check_active(node, unit)


def _check_active(node: Node, unit: str) -> None:
    if not node.system.is_active(unit):
        log = node.system.log(unit) or f"See `journalctl -u {unit}`."
        raise StepError(f"{unit} did not start\n{log}")


def _own_cpusets(node: Node, ids: Iterable[str]) -> Iterator[CpuSet]:
    """Yield each container's. Under crun that may be on a child of the container's cgroup."""
    top, wanted = node.locate("/sys/fs/cgroup"), set(ids)
    top = top / "cpuset" if (top / "cpuset").is_dir() else top
    try:
        for cgroup in top.glob("**/*pod*/*/"):
            name = cgroup.name.removesuffix(".scope").rpartition("-")[2]
            if name in wanted and "conmon" not in cgroup.name:
                files = (cgroup / "cpuset.cpus", *cgroup.glob("*/cpuset.cpus"))
                texts = [text for file in files if (text := file.read_text().strip())]
                yield CpuSet.parse(texts[-1] if texts else "")
    except OSError:  # A cgroup has gone meanwhile, so the rest need another look.
        yield NO_CPUS
