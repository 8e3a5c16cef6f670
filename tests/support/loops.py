"""Running a coroutine that never returns, on a thread of its own, for the length of a test."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress


@contextmanager
def in_background(main):
    """Run `main(ready)` and yield once it has called `ready()`. Its failure fails the test."""
    started, cancel = threading.Event(), Future()

    async def run():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        cancel.set_result(lambda: loop.call_soon_threadsafe(task.cancel))
        try:
            with suppress(asyncio.CancelledError):
                await main(started.set)
        finally:
            started.set()

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(asyncio.run, run())
        try:
            started.wait()
            yield
        finally:
            if not done.done():
                cancel.result()()
            done.result()
