"""The order of calls: one at a time for each pod, and a listing all alone.

Calls for different pods overlap, so that one save serves them all.
"""

import asyncio
from typing import Final

NODE: Final = ""
"""In place of a pod's UID, for a call that is about every pod."""


class Turn:
    """A place in the queue, from the moment that it is made. Entering waits for those ahead."""

    def __init__(self, uid: str, queue: "list[Turn]") -> None:
        self._uid: str = uid
        self._queue = queue
        self._ahead = [each for each in queue if each._uid == uid or NODE in (each._uid, uid)]
        self._over: asyncio.Event = asyncio.Event()
        queue.append(self)

    async def __aenter__(self) -> None:
        try:
            while self._ahead:
                await self._ahead.pop()._over.wait()
        except asyncio.CancelledError:
            self.end()
            raise

    async def __aexit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        if not self._over.is_set():
            self._over.set()
            self._ahead.clear()
            self._queue.remove(self)
