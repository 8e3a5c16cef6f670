"""Waiting with a deadline, on a clock that a simulation can replace."""

from collections.abc import Iterator
from typing import Protocol


class Clock(Protocol):
    """The `time` module is one."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


def rounds(clock: Clock, patience: float) -> Iterator[float]:
    """Yield the seconds left: at once, then at growing intervals, and last of all 0."""
    deadline, pause = clock.monotonic() + patience, 0.0005
    while (left := deadline - clock.monotonic()) > 0:
        yield left
        clock.sleep(pause)
        pause = min(pause * 2, 0.05)
    yield 0
