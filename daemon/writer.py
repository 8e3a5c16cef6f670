"""The one thread that changes anything. Requests that arrive together are saved together."""

import itertools
import queue
import sched
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar

import structlog

from ..admission.ledger import Ledger
from .engine import Engine, Request

MAX_BATCH: Final = 64

_T = TypeVar("_T")
_log = structlog.get_logger()


@dataclass(frozen=True)
class _Job:
    work: Request | Callable[[], Any]
    future: Future[Any] = field(default_factory=Future)


class Writer:
    """A future that is cancelled while it waits in the queue is never run."""

    def __init__(self, engine: Engine) -> None:
        self.before_requests: list[Callable[[], None]] = []
        """Each is called before a batch of requests is decided. An error fails the batch."""
        self.after_work: list[Callable[[], None]] = []
        """Each is called once the replies are on their way, before the writer waits for more."""
        self._engine = engine
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        # Its clock stands still while timers run, so that slow ones cannot shut requests out.
        self._timers_now = time.monotonic()
        self._timers = sched.scheduler(lambda: self._timers_now)
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._stopping = False
        self._busy_since: float | None = None

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout: float) -> None:
        """Finish what is queued. A writer that hangs is left behind: as safe as a crash."""
        self.call(lambda: setattr(self, "_stopping", True))
        self._thread.join(timeout)

    def submit(self, request: Request) -> Future[Ledger]:
        return self._enqueue(_Job(request))

    def call(self, work: Callable[[], _T]) -> Future[_T]:
        """Run something on the writer's thread, between two changes."""
        return self._enqueue(_Job(work))

    def after(self, seconds: float, work: Callable[[], object]) -> None:
        self._timers.enterabs(time.monotonic() + seconds, 0, self._run_unasked, (work,))
        self.call(lambda: None)  # The writer may be asleep until a later timer.

    def every(self, seconds: Callable[[], float], work: Callable[[], object]) -> None:
        def repeat() -> None:
            try:
                work()
            finally:
                self.after(seconds(), repeat)

        self.after(seconds(), repeat)

    def busy_for(self) -> float:
        """Return how many seconds the present piece of work has taken."""
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

    def _enqueue(self, job: _Job) -> Future[Any]:
        self._jobs.put(job)
        return job.future

    def _run(self) -> None:
        while not self._stopping:
            timeout = self._run_due_timers()
            for tidy in self.after_work:
                self._run_unasked(tidy)
            jobs = self._take(timeout)
            for are_requests, run in itertools.groupby(jobs, lambda j: isinstance(j.work, Request)):
                live = [job for job in run if job.future.set_running_or_notify_cancel()]
                for batch in [live] if are_requests and live else [[job] for job in live]:
                    with self._busy():
                        self._perform(batch)
                    self._run_due_timers()  # One of them feeds the watchdog.

    def _run_due_timers(self) -> float | None:
        """Return the seconds until the next."""
        self._timers_now = time.monotonic()
        delay = self._timers.run(blocking=False)
        return None if delay is None else max(0, self._timers_now + delay - time.monotonic())

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._busy_since = time.monotonic()
        yield
        self._busy_since = None

    def _take(self, timeout: float | None) -> list[_Job]:
        try:
            jobs = [self._jobs.get(timeout=timeout)]
        except queue.Empty:
            return []
        while len(jobs) < MAX_BATCH and not self._jobs.empty():
            jobs.append(self._jobs.get())
        return jobs

    def _perform(self, jobs: list[_Job]) -> None:
        """Run one call, or any number of requests."""
        outcomes: list[Any]
        try:
            if callable(work := jobs[0].work):
                outcomes = [work()]
            else:
                for prepare in self.before_requests:
                    prepare()
                outcomes = self._engine.commit([j.work for j in jobs if not callable(j.work)])
        except Exception as error:
            outcomes = [error] * len(jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)

    def _run_unasked(self, work: Callable[[], object]) -> None:
        with self._busy():
            try:
                work()
            except Exception:
                _log.exception("background work failed")
