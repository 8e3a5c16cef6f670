"""The one way in which a host setting is changed, and put back.

1. A dial's original value is on disk before the first write, and so is each value before it is
   written. So after a crash at any point, the dial has a value that its record knows.
2. A value that the record does not know is someone else's. It becomes the original.
3. A new dial that has the value which corelet gave its parent has inherited it, as a forked
   process or a new IRQ does. Its original is the parent's.
"""

import errno
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from msgspec.structs import replace

from ...cgroups.errors import CgroupError
from ...cpumanager.cpuset import CpuSet
from ...kube.errors import InputError
from ...state.errors import SaveError
from ...state.originals import Originals, Record, Records
from .dials import Dial, Need, Panel, Unavailable

_ROUNDS: Final = 4
"""A process may fork between being listed and being moved, so a panel is looked at again."""

_FAILURES: Final = (OSError, InputError, CgroupError, SaveError, Unavailable)
_VANISHED: Final = (errno.ENOENT, errno.ENODEV, errno.ESRCH)

Turn = tuple[Dial, CpuSet]


@dataclass(frozen=True)
class Failure:
    message: str
    pod: str = ""


@dataclass
class Outcome:
    turned: list[Turn] = field(default_factory=list)
    kept: list[Dial] = field(default_factory=list)
    """Those that someone else has changed since corelet did."""
    excused: list[Dial] = field(default_factory=list)
    """Those that are left on quiet CPUs."""
    failures: list[Failure] = field(default_factory=list)


class Tuner:
    def __init__(self, originals: Originals, records: Records) -> None:
        self._originals = originals
        self._records = {kind: dict(each) for kind, each in records.items()}
        # The kernel refuses the same write to the same IRQ each time, and a try costs a save.
        self._refused: dict[str, set[tuple[str, CpuSet]]] = {}

    @property
    def idle(self) -> bool:
        return not self._records

    def tune(self, panel: Panel, need: Need) -> Outcome:
        outcome = Outcome()
        if not need.pods and panel.kind not in self._records:
            return outcome
        try:
            dials = self._converge(panel, need, outcome)
        except _FAILURES as error:
            outcome.failures.append(Failure(_cause(error)))
            return outcome
        quiet = need.cpus
        outcome.excused = [dial for dial in dials if dial.excuse and dial.value & quiet]
        if not need.pods:
            self._forget(panel.kind, dials)
        return outcome

    def mend_records(self) -> list[Failure]:
        """Without the file, the next start would take corelet's values for the originals."""
        try:
            self._originals.mend()
        except SaveError as error:
            return [Failure(str(error))]
        return []

    def _converge(self, panel: Panel, need: Need, outcome: Outcome) -> list[Dial]:
        tried: set[str] = set()
        for rounds_left in reversed(range(_ROUNDS)):
            dials = list(panel.survey(need, self._records.get(panel.kind, {})))
            self._recognise(panel.kind, dials, outcome)
            turns = [turn for turn in self._due(panel.kind, dials) if turn[0].name not in tried]
            if not turns or not rounds_left:
                break
            tried.update(dial.name for dial, _ in turns)
            self._turn(panel, turns, outcome)
        return dials

    def _recognise(self, kind: str, dials: list[Dial], outcome: Outcome) -> None:
        """Bring the records up to date with what has been found."""
        before, now = self._records.get(kind, {}), dict[str, Record]()
        for dial in dials:
            record = before.get(dial.name)
            if record is None:
                record = next((each for each in _legacies(dial, now) if _knows(each, dial)), None)
            elif record.original != record.written and not _knows(record, dial):
                outcome.kept.append(dial)
            if record is None or not record.former or not _knows(record, dial):
                record = Record(dial.value, dial.value)
            elif _same(dial.value, record.written, dial.blind):
                record = replace(record, former=record.former[-1:])  # For a late child's sake.
            now[dial.name] = record
        self._records[kind] = now

    def _due(self, kind: str, dials: list[Dial]) -> Iterator[Turn]:
        for dial in dials:
            record = self._records[kind][dial.name]
            aim = dial.aim(record.original)
            # What was written last may yet take effect: irqbalance is seconds behind.
            there = _same(aim, dial.value, dial.blind) and _same(aim, record.written, dial.blind)
            if not there and (dial.name, aim) not in self._refused.get(kind, ()):
                yield dial, aim

    def _turn(self, panel: Panel, turns: list[Turn], outcome: Outcome) -> None:
        records = self._records[panel.kind]
        before = dict(records)
        for dial, aim in turns:
            record = records[dial.name]
            passing = [dial.value | aim] if panel.nested else []
            former = dict.fromkeys([*record.former, *passing, record.written])
            records[dial.name] = Record(record.original, aim, tuple(former), dial.blind)
        try:
            self._save()
        except SaveError:
            # Putting back is safe without a record, and must work on a full disk.
            if any(aim != before[dial.name].original for dial, aim in turns):
                self._records[panel.kind] = before
                raise

        failed: set[str] = set()
        for dial, value in _steps(turns, nested=panel.nested):
            if dial.name not in failed and not self._write(panel, dial, value, outcome):
                failed.add(dial.name)
                if dial.excuse and not before[dial.name].former:
                    records[dial.name] = before[dial.name]
        outcome.turned += [turn for turn in turns if turn[0].name not in failed]

    def _write(self, panel: Panel, dial: Dial, value: CpuSet, outcome: Outcome) -> bool:
        try:
            panel.write(dial.name, value)
        except _FAILURES as error:
            # After a crash, a record may tell of a write that the kernel refused.
            if getattr(error, "errno", None) in _VANISHED or value == dial.value:
                return False
            if dial.excuse and value != self._records[panel.kind][dial.name].original:
                self._refused.setdefault(panel.kind, set()).add((dial.name, value))
            else:
                message = f"cannot set {panel.kind} of {dial} to {value or 'none'}: {_cause(error)}"
                outcome.failures.append(Failure(message, dial.pod))
            return False
        return True

    def _forget(self, kind: str, dials: list[Dial]) -> None:
        """Drop the records of the dials that are as they were."""
        records = self._records.pop(kind)
        self._refused.pop(kind, None)
        for dial in dials:
            record = records[dial.name]
            if not _same(dial.value, record.original, dial.blind):
                self._records.setdefault(kind, {})[dial.name] = record
        if self._records.get(kind) != records or not records:
            with suppress(SaveError):  # A record of what is back already does no harm.
                self._save()

    def _save(self) -> None:
        self._originals.save({kind: each for kind, each in self._records.items() if each})


def _steps(turns: list[Turn], *, nested: bool) -> list[Turn]:
    """Nested dials are widened from the top down, and then narrowed from the bottom up."""
    if not nested:
        return turns
    wider = [(dial, dial.value | aim) for dial, aim in turns if not aim <= dial.value]
    narrower = [(d, aim) for d, aim in turns if aim <= d.value or not d.value <= aim]
    return wider + narrower[::-1]


def _legacies(dial: Dial, records: Mapping[str, Record]) -> Iterator[Record]:
    """Yield the records that a new dial could have inherited."""
    for record in (records[name] for name in dial.parents if name in records):
        yield record
        if part := dial.share:
            former = tuple(value & part for value in record.former)
            yield Record(record.original & part, record.written & part, former)


def _knows(record: Record, dial: Dial) -> bool:
    blind = dial.blind | record.blind
    return any(_same(dial.value, value, blind) for value in (record.written, *record.former))


def _same(one: CpuSet, other: CpuSet, blind: CpuSet) -> bool:
    return one - blind == other - blind


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
