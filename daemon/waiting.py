"""The calls that wait for a pod's admission, and trying those pods again on the writer."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ..admission.decide import Change
from ..admission.ledger import Ledger
from ..admission.refusal import Refusal
from ..admission.waiting import HOPELESS, MAX_WAITING, Queue
from ..kube.pod import Pod

Attempt = Callable[[Change], Ledger | Exception]


@dataclass(eq=False)
class Call:
    pod: Pod
    change: Change
    is_wanted: Callable[[], bool]
    """False once the caller has gone, or its time is up."""
    over: threading.Event = field(default_factory=threading.Event)
    """Any thread may set it. No attempt begins after that."""
    outcome: Ledger | Exception | None = None
    """Of the last attempt."""


class WaitingRoom:
    """Only the writer's thread changes it. `queue` and the calls are replaced, never changed."""

    def __init__(self, ledger: Callable[[], Ledger], attempt: Attempt) -> None:
        self.queue = Queue()
        self.closed = False
        self._ledger = ledger
        self._attempt = attempt
        self._calls: dict[int, Call] = {}
        self._tickets = itertools.count()

    def enter(self, call: Call) -> None:
        """Try the pod, and park it if it is refused. No change can come between the two."""
        ticket = next(self._tickets)
        self._calls = {**self._calls, ticket: call}
        self._try(ticket)
        if self.closed:
            call.over.set()
        self.serve()

    def leave(self, call: Call) -> None:
        for ticket in [ticket for ticket, each in self._calls.items() if each is call]:
            self._dismiss(ticket)

    def notice(self, before: Ledger, after: Ledger) -> bool:
        """Tell whether a change gives any pod a reason to be tried again."""
        if not self._calls:
            return False
        queue, self.queue = self.queue, self.queue.noticing(before, after)
        return self.queue is not queue

    def serve(self) -> None:
        """Try each pod that is due. One that gets in may make others due."""
        while self._calls and (ticket := self.queue.next_due(self._ledger())) is not None:
            self._try(ticket)

    def supersede(self, uid: str, successor: Pod | None = None) -> None:
        """End the waits of a pod that has been removed or changed since. For any thread."""
        for call in self._calls.values():
            if call.pod.uid == uid and call.pod != successor:
                call.over.set()

    def close(self) -> None:
        """End every wait, now and to come. For any thread."""
        self.closed = True
        for call in self._calls.values():
            call.over.set()

    def _try(self, ticket: int) -> None:
        call = self._calls[ticket]
        if call.outcome is not None and (call.over.is_set() or not call.is_wanted()):
            self._dismiss(ticket)
            return
        outcome = call.outcome = self._attempt(call.change)
        if not isinstance(outcome, Refusal) or outcome.reason in HOPELESS:
            self._dismiss(ticket)
        elif self.queue.has_room_for(ticket):
            self.queue = self.queue.parked(ticket, call.pod, outcome)
        else:
            full = f"It cannot wait, since {MAX_WAITING} pods already do."
            call.outcome = Refusal(outcome.reason, f"{outcome.message.removesuffix('.')}. {full}")
            self._dismiss(ticket)

    def _dismiss(self, ticket: int) -> None:
        self._calls[ticket].over.set()
        self._calls = {other: call for other, call in self._calls.items() if other != ticket}
        self.queue = self.queue.without(ticket)
