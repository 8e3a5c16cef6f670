"""The last refusal of each pod that was refused lately. They are kept in memory only."""

import threading
import time
from dataclasses import dataclass
from typing import Final

from ..admission.refusal import Refusal
from ..kube.pod import Pod

MAX_PODS: Final = 256
_MAX_MESSAGE: Final = 4000


@dataclass(frozen=True, slots=True)
class Refused:
    namespace: str
    name: str
    uid: str
    reason: str
    message: str
    time: float
    count: int


class RecentRefusals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_uid: dict[str, Refused] = {}

    def record(self, pod: Pod, refusal: Refusal | None) -> None:
        """A request that is granted ends the pod's run of refusals."""
        with self._lock:
            last = self._by_uid.pop(pod.uid, None)
            if refusal is None:
                return
            self._by_uid[pod.uid] = Refused(
                pod.namespace,
                pod.name,
                pod.uid,
                refusal.reason,
                refusal.message[:_MAX_MESSAGE],
                time.time(),
                last.count + 1 if last else 1,
            )
            if len(self._by_uid) > MAX_PODS:
                del self._by_uid[next(iter(self._by_uid))]

    def newest_first(self) -> list[Refused]:
        with self._lock:
            return list(reversed(self._by_uid.values()))
