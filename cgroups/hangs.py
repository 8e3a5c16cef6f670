"""Giving up on a cgroup operation that hangs in the kernel.

A system call cannot be interrupted, so the enforcer runs on a thread of its own, and its caller
stops waiting. The operation may still take effect. That is safe because nothing overtakes it: until
it returns, every call fails at once, and then its pass ends, leaving the cgroups to be read again.
"""

import errno
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, Final, cast

from .enforcer import Enforcer
from .errors import CgroupError
from .files import Files

PATIENCE_S: Final = 10.0

_ANY_THREAD = ("version", "pod_path")


def guarded(
    open_enforcer: Callable[[Files], Enforcer],
    files: Files | None = None,
    patience: float = PATIENCE_S,
) -> Enforcer:
    """Return an enforcer whose methods raise CgroupError when one operation takes too long."""
    door = _WatchedDoor(files or Files())
    return cast("Enforcer", _Guard(open_enforcer(cast("Files", door)), door, patience))


class _WatchedDoor:
    def __init__(self, files: Files) -> None:
        self._files = files
        self.under_way: tuple[float, str, object] | None = None
        self.abandoned = False

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operation = getattr(self._files, name)

        def watched(path: str, *arguments: object) -> Any:
            if self.abandoned:
                raise OSError(errno.ETIMEDOUT, "an earlier operation took too long")
            self.under_way = time.monotonic(), name, path
            try:
                return operation(path, *arguments)
            finally:
                self.under_way = None

        setattr(self, name, watched)
        return watched


class _Guard:
    def __init__(self, enforcer: Enforcer, door: _WatchedDoor, patience: float) -> None:
        self._enforcer = enforcer
        self._door = door
        self._patience = patience
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        self._last: Future[Any] | None = None
        self._cause = ""
        # An executor's thread would be joined at exit, and this one may never return.
        threading.Thread(target=self._serve, name="cgroups", daemon=True).start()

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._enforcer, name)
        return member if name in _ANY_THREAD else partial(self._call, member)

    def close(self) -> None:
        self._calls.put(None)
        if self._last is None or self._last.done():
            self._enforcer.close()

    def _call(self, method: Callable[..., Any], *arguments: object, **options: object) -> Any:
        if self._last is not None and not self._last.done():
            raise CgroupError(self._cause, errno=errno.ETIMEDOUT)
        self._door.abandoned = False
        self._last = future = Future[Any]()
        self._calls.put((partial(method, *arguments, **options), future))
        while not wait([future], self._patience / 10).done:
            operation = self._door.under_way
            if operation and time.monotonic() - operation[0] > self._patience:
                self._door.abandoned = True
                self._cause = "the kernel has not finished a {} of {}".format(*operation[1:])
                self._cause += f" in {self._patience:g} s"
                raise CgroupError(self._cause, errno=errno.ETIMEDOUT)
        return future.result()

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
