"""A value for each entry, worked out once and kept in step with a series of ledgers."""

from collections.abc import Callable
from typing import Generic, TypeVar

from .entry import Entry
from .ledger import Ledger

_T = TypeVar("_T")


class Derived(Generic[_T]):
    """`derive` returns None for an entry that is to be left out."""

    def __init__(self, derive: Callable[[Entry], _T | None]) -> None:
        self._derive = derive
        self._ledger: Ledger | None = None
        self._values: dict[str, _T] = {}

    def of(self, ledger: Ledger) -> dict[str, _T]:
        """Return the values by UID, in no set order. The next call changes them in place.

        An unchanged entry keeps its very value.
        """
        before, values = self._ledger or Ledger(ledger.settings), self._values
        changes = [
            (old, new, self._derive(new) if new else None)
            for old, new in ledger.changes_since(before)
        ]
        for old, new, value in changes:  # Only now, so that an error in `derive` changes nothing.
            if new is not None and value is not None:
                values[new.pod.uid] = value
            elif old is not None:
                values.pop(old.pod.uid, None)
        self._ledger = ledger
        return values
