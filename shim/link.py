"""The connection to the daemon, and whether the daemon is in step with the runtime.

A daemon that has missed something could grant CPUs that are in use, so after each connection
and each failed call it gets no other call until it has been synchronised. Calls take turns, so that
a pod's reach it in the order of the runtime's events and none slips between a snapshot and its
delivery. Once a call has waited for it in vain, no other does until it has answered.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Final, NoReturn, Protocol, TypeVar

import grpc

from ..proto.outage import Outage, cause_of
from ..proto.v1 import resource_manager_pb2 as api
from .errors import DaemonAwayError, RuntimeAwayError
from .turns import NODE, Turn

if TYPE_CHECKING:
    from ..proto.v1.resource_manager_pb2_grpc import ResourceManagerAsyncStub as Daemon

Connect = Callable[[], contextlib.AbstractAsyncContextManager["Daemon"]]
News = Callable[["Daemon"], Awaitable[object]]
"""Makes a call whose answer no container needs."""

_RETRY_SECONDS: Final = 0.5
_PATIENCE_SECONDS: Final = 20.0
"""A daemon that takes longer than this over one call is hung, and is connected to afresh."""
_FIRST_RELIST_SECONDS: Final = 1.0
_LONGEST_RELIST_SECONDS: Final = 300.0


class _Numbered(Protocol):
    call_number: int


_Request = TypeVar("_Request", bound=_Numbered)


class Relisting:
    """Says when to ask the runtime for a new listing: soon, and then ever less often."""

    def __init__(self) -> None:
        self._unaccounted: frozenset[str] = frozenset()
        self._pause = _FIRST_RELIST_SECONDS
        self._due = math.inf
        self._changed = asyncio.Event()

    def soon(self) -> None:
        self._pause = _FIRST_RELIST_SECONDS
        self._schedule(min(self._due, _now() + self._pause))

    def follow(self, unaccounted: Iterable[str]) -> None:
        before, self._unaccounted = self._unaccounted, frozenset(unaccounted)
        if self._unaccounted - before:
            self.soon()
        elif before and not self._unaccounted:
            self._schedule(math.inf)

    async def wait(self) -> None:
        self._due = max(self._due, _now() + _FIRST_RELIST_SECONDS)  # The last may yet do the job.
        with contextlib.suppress(TimeoutError):
            while True:
                self._changed.clear()
                async with asyncio.timeout_at(None if self._due == math.inf else self._due):
                    await self._changed.wait()
        self._pause = min(self._pause * 2, _LONGEST_RELIST_SECONDS)
        self._schedule(_now() + self._pause if self._unaccounted else math.inf)

    def _schedule(self, due: float) -> None:
        self._due = due
        self._changed.set()


class Link:
    def __init__(
        self,
        connect: Connect,
        address: str,
        period: float,
        on_status: Callable[[api.GetStatusResponse], None] = lambda _: None,
    ) -> None:
        self.pods: dict[str, api.Pod] = {}
        """The ledger, by UID. Like `pool` and `settings`, it is the last that the daemon told."""
        self.pool = ""
        self.settings = api.ShimSettings()
        self.settings_told = asyncio.Event()
        """Set with each status, for one reader to clear."""
        self.relisting = Relisting()
        self.warning = ""
        """For `status` to show. It goes with each listing."""
        self._connect = connect
        self._on_status = on_status
        self._period = period
        self._daemon: Daemon | None = None
        self._in_step = False
        self._number = 0
        self._hung = False
        self._absence = self._not_ready = f"it is not ready at {address}"
        self._conflicts: set[tuple[str, str]] = set()
        self._turns: list[Turn] = []
        self._snapshots = 0
        self._telling: set[asyncio.Task[None]] = set()
        self._wanted = asyncio.Event()
        self._next_attempt = asyncio.Event()
        self._outage = Outage("the daemon", address)

    def resynchronize(self) -> None:
        """Have everything sent again soon, because the daemon may have missed something."""
        self._wanted.set()

    @property
    def will_resynchronize(self) -> bool:
        return self._wanted.is_set()

    def warn(self, warning: str) -> None:
        if warning != self.warning:
            self.warning = warning
            self.resynchronize()

    async def catch_up(self, deadline: float) -> None:
        """Resynchronise, and wait until that has succeeded or failed, or until the deadline."""
        self.resynchronize()
        if self._hung:
            return
        try:
            async with asyncio.timeout_at(deadline):
                await self._next_attempt.wait()
        except TimeoutError:
            self._give_up_waiting()

    async def prepare(self, deadline: float) -> bool:
        """Tell whether the daemon is in step, after one try if not: it may have just come back."""
        if not self._in_step:
            await self.catch_up(deadline)
        return self._in_step

    def turn(self, uid: str, deadline: float) -> contextlib.AbstractAsyncContextManager["Daemon"]:
        """Lend the daemon for a call, or raise DaemonAwayError and make up for the call later."""
        return self._lend(Turn(uid, self._turns), deadline)

    async def tell(self, uid: str, news: News, deadline: float, *, is_listed: bool = True) -> None:
        """Deliver news, and wait for that only if the daemon's settings ask it.

        Unless `is_listed` is false, the news is in the inventory once this returns.
        """
        turn, snapshots = Turn(uid, self._turns), self._snapshots
        waits = not (self.settings.need_not_wait and self._in_step)

        async def deliver() -> None:
            with contextlib.suppress(DaemonAwayError):
                async with self._lend(turn, deadline) as daemon:
                    # A listing that went ahead of it has told this, and perhaps what came next.
                    if waits or not is_listed or snapshots == self._snapshots:
                        await news(daemon)

        if waits:
            return await deliver()
        self._telling.add(task := asyncio.create_task(deliver()))
        task.add_done_callback(self._telling.remove)
        return None

    @contextlib.asynccontextmanager
    async def _lend(self, turn: Turn, deadline: float) -> AsyncIterator["Daemon"]:
        try:
            self._ready_daemon()  # Do not queue behind a first synchronisation that may hang.
            async with asyncio.timeout_at(deadline), turn:
                yield self._ready_daemon()
        except (ConnectionError, TimeoutError, grpc.aio.AioRpcError) as error:
            self._in_step = False
            self.resynchronize()
            if isinstance(error, TimeoutError):
                self._give_up_waiting()
                raise DaemonAwayError(self._absence) from None
            raise DaemonAwayError(cause_of(error)) from None
        finally:
            turn.end()

    def numbered(self, request: _Request) -> _Request:
        """Within a turn: let the daemon tell, should this call arrive after a later one."""
        request.call_number = self._number = self._number + 1
        return request

    async def synchronize(
        self, snapshot: Callable[[], api.SynchronizeRequest]
    ) -> api.SynchronizeResponse:
        assert self._daemon is not None, "only what `run` calls may synchronise"
        async with Turn(NODE, self._turns):
            self._snapshots += 1
            reply = await self._daemon.Synchronize(
                self.numbered(snapshot()), timeout=_PATIENCE_SECONDS
            )
        self._in_step, self._hung = True, False
        self._outage.over()
        return reply

    async def run(
        self,
        synchronize: Callable[[], Awaitable[None]],
        on_conflict: Callable[[api.Conflict], None],
    ) -> NoReturn:
        """Stay connected. Call `synchronize` on connecting, when asked to, and now and then."""
        while True:
            try:
                async with self._connect() as self._daemon:
                    try:
                        await self._stay_in_step(self._daemon, synchronize, on_conflict)
                    finally:
                        self._daemon, self._in_step = None, False
                        # Closing the channel would cancel the task of a call that is under way.
                        async with Turn(NODE, self._turns):
                            pass
            except* (grpc.aio.AioRpcError, ConnectionError, TimeoutError) as errors:
                self._outage.failed(errors)
                # Trying a socket that refuses costs nothing, so calls may wait for that again.
                self._hung, self._absence = False, self._not_ready
                if errors.subgroup(_is_timeout):
                    self._give_up_waiting()
            await self._rest(_RETRY_SECONDS)

    def _give_up_waiting(self) -> None:
        self._in_step, self._hung, self._absence = False, True, "it did not answer in time"

    def _ready_daemon(self) -> "Daemon":
        if self._daemon is None or not self._in_step:
            raise ConnectionError(self._absence)
        return self._daemon

    async def _stay_in_step(
        self,
        daemon: "Daemon",
        synchronize: Callable[[], Awaitable[None]],
        on_conflict: Callable[[api.Conflict], None],
    ) -> None:
        async with asyncio.TaskGroup() as tasks:
            changes = None
            while True:
                with self._attempt():
                    status = await daemon.GetStatus(
                        api.GetStatusRequest(), timeout=_PATIENCE_SECONDS
                    )
                    self.settings = status.shim
                    self.settings_told.set()
                    # The node's clock is ahead of any call of an earlier shim's that is on its way.
                    last = status.shim_contact.last_call_number
                    self._number = max(self._number, last, int(_now() * 1e6))
                    self._on_status(status)
                    if changes is None:
                        self.pods = {pod.uid: pod for pod in status.pods}
                        self.pool = status.default_cpu_set or status.reserved
                        changes = daemon.WatchPods(api.WatchPodsRequest())
                        tasks.create_task(self._follow(changes, on_conflict))
                    try:
                        await synchronize()
                        pause = self._period
                    except RuntimeAwayError as error:
                        self._absence = f"the runtime has not listed what runs: {error}"
                        pause = _RETRY_SECONDS
                await self._rest(pause)

    async def _follow(
        self,
        changes: AsyncIterable[api.WatchPodsResponse],
        on_conflict: Callable[[api.Conflict], None],
    ) -> NoReturn:
        """Mirror the ledger. The end of this stream is also how a restart is noticed at once."""
        pods: dict[str, api.Pod] = {}
        async for change in changes:
            pods.update((pod.uid, pod) for pod in change.pods)
            for uid in change.removed_pod_uids:
                pods.pop(uid, None)
            self.pods, self.pool = pods, change.shared_cpus or change.default_cpu_set
            self.relisting.follow(change.unaccounted_pod_uids)
            for conflict in change.conflicts:
                if (conflict.pod_uid, conflict.kind) not in self._conflicts:
                    on_conflict(conflict)
            self._conflicts = {(each.pod_uid, each.kind) for each in change.conflicts}
        raise ConnectionError("it is shutting down")

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """Whoever asks from now on waits for the next attempt, since this one may be too old."""
        self._wanted.clear()
        attempt, self._next_attempt = self._next_attempt, asyncio.Event()
        try:
            yield
        finally:
            attempt.set()

    async def _rest(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wanted.wait()


def _now() -> float:
    return asyncio.get_running_loop().time()


def _is_timeout(error: BaseException) -> bool:
    if isinstance(error, grpc.aio.AioRpcError):
        return error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    return isinstance(error, TimeoutError)
