"""A progress bar, for long inputs on a terminal."""

import sys
from collections.abc import Iterable, Sequence
from typing import Final, TypeVar

LONG_INPUT: Final = 500

_T = TypeVar("_T")


def with_progress(items: Sequence[_T], doing: str) -> Iterable[_T]:
    """It is drawn on standard error, and leaves no trace."""
    if len(items) < LONG_INPUT or not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, doing, console=Console(stderr=True), transient=True)
