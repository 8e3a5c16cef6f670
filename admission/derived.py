"""A value for each entry, worked out once and kept in step with a series of ledgers."""

from collections.abc import Callable, Mapping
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

    def of(self, ledger: Ledger) -> Mapping[str, _T]:
        """Return the values by UID, in no set order. An unchanged entry keeps its very value."""
        values = self._values.copy()
        for old, new in ledger.changes_since(self._ledger or Ledger(ledger.settings)):
            if new is not None and (value := self._derive(new)) is not None:
                values[new.pod.uid] = value
            elif old is not None:
                values.pop(old.pod.uid, None)
        self._ledger, self._values = ledger, values
        return values

    def in_order(self, ledger: Ledger) -> list[_T]:
        """Return the values in order of admission. No entry may have been left out."""
        return list(map(self.of(ledger).__getitem__, ledger.entries))
