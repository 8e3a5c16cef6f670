"""Staying connected to the Kubernetes API server, for work that lists and then watches."""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from http import HTTPStatus
from pathlib import Path
from typing import Any, Final, NoReturn

from lightkube import ApiError, AsyncClient, KubeConfig

from ..kube.errors import InputError
from .errors import Outage

Work = Callable[[AsyncClient], Iterable[Coroutine[Any, Any, None]]]

_FIRST_PAUSE: Final = 0.5
_LONGEST_PAUSE: Final = 15.0
_RELIST_SECONDS: Final = 1800.0
"""A watch can die in silence, and a kubelet's certificate is replaced on disk, so each one ends."""


class ApiConnection:
    def __init__(self, kubeconfig: Path | None, peer: str) -> None:
        """Without a kubeconfig, use the service account of the pod that this runs in."""
        self.outage = Outage(peer, kubeconfig or "service account")
        self.doubted = asyncio.Event()
        """Set it to have the work begun afresh soon."""
        self._kubeconfig = kubeconfig

    async def run(
        self, work: Work, on_lost: Callable[[], Awaitable[None]] | None = None
    ) -> NoReturn:
        pause = 0.0
        while True:
            began = time.monotonic()
            try:
                await self._connect(work)
            # A kubeconfig may be absent or half written, and TLS and HTTP have many ways to fail.
            except* Exception as errors:
                if errors.split(_is_routine)[1] is not None:
                    self.outage.failed(errors)
                    if on_lost is not None:
                        await on_lost()
            lasted = time.monotonic() - began >= _LONGEST_PAUSE
            pause = 0.0 if lasted else min(max(pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)
            # Every node loses the API server at the same moment; they must not return together.
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _connect(self, work: Work) -> None:
        async with await asyncio.to_thread(self._client) as client, asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work(client)]
            await asyncio.sleep(_LONGEST_PAUSE)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RELIST_SECONDS * random.uniform(0.5, 1)):
                    await self.doubted.wait()
            for task in tasks:
                task.cancel()

    def _client(self) -> AsyncClient:
        if self._kubeconfig is None:
            return AsyncClient(KubeConfig.from_service_account())
        return AsyncClient(read_kubeconfig(self._kubeconfig))


def read_kubeconfig(path: Path) -> Any:
    try:
        return KubeConfig.from_file(path).get()
    except Exception as error:
        # A parser's message can quote the file, which holds credentials.
        raise InputError(f"missing, or not a kubeconfig ({type(error).__name__})") from None


def _is_routine(error: BaseException) -> bool:
    """The watch has fallen behind the server's history, and listing again is all that it needs."""
    return isinstance(error, ApiError) and error.status.code == HTTPStatus.GONE
