"""Lifting a pod's CPU quota while a runtime writes one of its containers'.

runc rounds a quota up for systemd, and cgroup v1 refuses a container whose quota is above its
pod's: https://github.com/opencontainers/runc/issues/4982
"""

from functools import partial
from typing import Final

from .engine import Engine
from .writer import Writer

LONGEST_SECONDS: Final = 30
"""The runtime may fail, or the shim die, and then nobody says that the write is over."""


class QuotaLifts:
    """Every method runs on the writer's thread."""

    def __init__(self, engine: Engine, writer: Writer) -> None:
        self._engine = engine
        self._writer = writer
        self._lifts: dict[tuple[str, str], object] = {}

    def begin(self, uid: str, container: str) -> None:
        self._lifts[uid, container] = lift = object()
        self._writer.after(LONGEST_SECONDS, partial(self._expire, uid, container, lift))
        self._apply()

    def end(self, uid: str, container: str) -> None:
        if self._lifts.pop((uid, container), None):
            self._apply()

    def _expire(self, uid: str, container: str, lift: object) -> None:
        if self._lifts.get((uid, container)) is lift:
            self.end(uid, container)

    def _apply(self) -> None:
        self._engine.lift_quotas(frozenset(uid for uid, _ in self._lifts))
