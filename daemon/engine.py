"""The one path that every change takes: decide, save, enforce, publish.

Only the writer's thread calls an Engine, which has no threads or clocks of its own. Other threads
may read `ledger` and `problems`: both are replaced, never changed in place.

The file is written before the kernel, and start-up enforces whatever the file says. So a crash
leaves a change either whole or absent. The exception is ending processes, which cannot be undone:
such a pod is first saved as releasing, and start-up finishes the job.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ..admission.decide import Change, decide
from ..admission.entry import Phase
from ..admission.ledger import Ledger
from ..cgroups.enforcer import Enforcer
from ..cgroups.errors import CgroupError
from ..state.errors import SaveError
from ..state.store import Store
from .journal import Journal
from .wanted import Projection, grant

Outcome = Ledger | Exception
"""The ledger just after a request, or why it changed nothing."""


@dataclass(frozen=True)
class Request:
    change: Change
    is_fact: bool = False
    """It reports what has happened already, so it stands even if the kernel cannot follow yet."""


class Engine:
    def __init__(self, ledger: Ledger, store: Store, enforcer: Enforcer, journal: Journal) -> None:
        self.ledger = ledger
        self.problems: Mapping[str, str] = {}
        """The failures that have not cleared yet, by subject."""
        self.listeners: list[Callable[[Ledger, Ledger], None]] = [journal.changed]
        """Each is called with the old ledger and the new, once that is saved and enforced."""
        self._store = store
        self._enforcer = enforcer
        self._journal = journal
        self._projection = Projection()
        self._wanted = self._projection.wanted

    def commit(self, requests: Sequence[Request]) -> list[Outcome]:
        """Make the changes in order, with one save for all of them."""
        ledger = self.ledger
        outcomes: list[Outcome] = []
        leaving: set[str] = set()
        for request in requests:
            try:
                before, ledger = ledger, decide(ledger, request.change)
            except Exception as error:
                outcomes.append(error)
            else:
                outcomes.append(ledger)
                leaving.update(ledger.departed_since(before))
        try:
            self._end_processes(leaving)
            self._move_to(ledger, undoable=not all(request.is_fact for request in requests))
        except (SaveError, CgroupError) as error:
            if len(requests) > 1:  # Only the request that is at fault may fail.
                return [outcome for request in requests for outcome in self.commit([request])]
            return [outcomes[0] if isinstance(outcomes[0], Exception) else error]
        return outcomes

    def reconcile(self) -> None:
        """Make the file and the kernel agree with the ledger, trusting neither."""
        if not self._store.intact():
            with suppress(SaveError):
                self._save(self.ledger)
        for uid, entry in self.ledger.entries.items():
            if entry.phase is Phase.RELEASING:
                [outcome] = self.commit([Request(partial(Ledger.without, uid=uid), is_fact=True)])
                if isinstance(outcome, Exception):
                    self._journal.failed("release", outcome)
        self.repair()

    def repair(self, uids: Collection[str] | None = None) -> None:
        """Put back cgroup values that something else has changed: all, or those of some pods."""
        repairs = self._enforcer.repair(self._wanted(self.ledger), uids)
        self._journal.repaired(repairs)
        if repairs.errors or uids is None:
            self._set_problem("cgroups", repairs.errors[0] if repairs.errors else None)

    def lift_quotas(self, uids: frozenset[str]) -> None:
        """Leave these pods, and no others, without a quota. See `PodGrant.quota_lifted`."""
        changed, self._projection.lifted = uids ^ self._projection.lifted, uids
        self.repair(changed & self.ledger.entries.keys())

    def attach(self, uid: str, container: str, pid: int) -> str:
        """Move a process into a container's cgroup, and return its path, if there is one."""
        self.repair([uid])
        path = self._enforcer.attach(self._wanted(self.ledger), uid, container, pid)
        return "" if self._enforcer.version is None else path

    def _end_processes(self, uids: Collection[str]) -> None:
        if not self.ledger.settings.standalone:
            return
        entries = [entry for uid in sorted(uids) if (entry := self.ledger.entries.get(uid))]
        occupied = [entry for entry in entries if self._enforcer.occupied(grant(entry))]
        if occupied:
            releasing = self.ledger.put_all(e.with_(phase=Phase.RELEASING) for e in occupied)
            self._move_to(releasing, undoable=False)
            for entry in occupied:
                self._enforcer.empty(grant(entry))

    def _move_to(self, after: Ledger, *, undoable: bool) -> None:
        before = self.ledger
        if after is before:
            # After a failed save the file may hold a change that was undone.
            if "state" in self.problems:
                self._save(before)
            return
        try:
            self._save(after)
            self._enforcer.enforce(self._wanted(after))
        except SaveError:
            self._restore_file()
            raise
        except CgroupError:
            if undoable:
                self._restore_cgroups()
                self._restore_file()
                raise
            self._publish(after)
            self.repair()
        else:
            self._publish(after)

    def _publish(self, after: Ledger) -> None:
        before, self.ledger = self.ledger, after
        for listener in self.listeners:
            listener(before, after)

    def _restore_cgroups(self) -> None:
        try:
            self._enforcer.enforce(self._wanted(self.ledger))
        except CgroupError:
            self.repair()

    def _restore_file(self) -> None:
        with suppress(SaveError):  # It is a problem until a later save succeeds.
            self._save(self.ledger)

    def _save(self, ledger: Ledger) -> None:
        try:
            with self._journal.saving():
                self._store.save(ledger)
        except SaveError as error:
            self._set_problem("state", error)
            raise
        self._set_problem("state", None)

    def _set_problem(self, subject: str, error: Exception | None) -> None:
        others = {name: text for name, text in self.problems.items() if name != subject}
        problems = others if error is None else {**others, subject: str(error)}
        if problems != self.problems:
            self.problems = problems
            self._journal.problem(subject, error)
