"""Running pods are never refused: they make do with what there is, and get more as it frees up."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from ..cpumanager.cpuset import NO_CPUS
from ..cpumanager.plan import Demand
from .entry import Entry, Origin, Phase
from .inferred import grant_container
from .ledger import Ledger
from .placing import place
from .refusal import Refusal
from .settings import Settings


def heal(ledger: Ledger) -> Ledger:
    """Give the pods that lack CPUs what is free, oldest pod first."""
    if ledger.unmet_uids:
        for uid in [uid for uid in ledger.entries if uid in ledger.unmet_uids]:
            ledger = ledger.put(make_do(ledger, ledger.entries[uid]))
    return ledger


def make_do(ledger: Ledger, entry: Entry) -> Entry:
    """Return the entry with the CPUs that it is due, or as near to that as can be had."""
    if entry.origin is Origin.IMPORTED:
        return entry  # Nothing says yet which of its containers run together.
    if entry.origin is Origin.INFERRED:
        return _container_by_container(ledger, entry)
    with suppress(Refusal):
        return entry.with_(cpus=place(ledger, entry))
    # A container that has been pinned is better off on any CPU of its own than short of one. A pod
    # that never was waits for a placement that the policy allows.
    if entry.cpus:
        for demands in _ever_fewer(entry):
            with suppress(Refusal):
                cpus = place(ledger, entry, demands=demands, relaxed=True)
                return entry.with_(cpus={d.name: cpus.get(d.name, NO_CPUS) for d in entry.demands})
    return entry


def reconfigure(ledger: Ledger, settings: Settings) -> Ledger:
    """Put new settings in force. Pods keep their CPUs, apart from those that are offline."""
    if settings == ledger.settings:
        return ledger
    return _online_only(replace(ledger, settings=settings))


def restore(settings: Settings, entries: Iterable[Entry], *, rebooted: bool = False) -> Ledger:
    """Return the ledger of saved entries, which other settings and hardware may have made."""
    ledger = _online_only(Ledger(settings).put_all(entries))
    return heal(_after_reboot(ledger) if rebooted else ledger)


def _online_only(ledger: Ledger) -> Ledger:
    online = ledger.settings.topology.online
    return ledger.put_all(
        entry.with_(cpus={name: cpus & online for name, cpus in entry.cpus.items()})
        for entry in ledger.live
        if not entry.held <= online
    )


def _after_reboot(ledger: Ledger) -> Ledger:
    """No process has survived: pods that a runtime or an owner started no longer hold CPUs."""
    for uid, entry in ledger.entries.items():
        if entry.owner or entry.phase is not Phase.ACTIVE:
            ledger = ledger.without(uid)
        elif entry.sandbox_id or not ledger.settings.standalone:
            ledger = ledger.put(entry.with_(phase=Phase.DORMANT, container_ids={}, awaited=True))
    return ledger


def _container_by_container(ledger: Ledger, entry: Entry) -> Entry:
    for demand in entry.unmet:
        for relaxed in (False, True) if demand.name in entry.cpus else (False,):
            with suppress(Refusal):
                entry = grant_container(ledger.put(entry), entry, demand.name, relaxed=relaxed)
                break
    return entry


def _ever_fewer(entry: Entry) -> Iterator[list[Demand]]:
    """Yield the entry's demands, then with one CPU less each time, down to what it has."""
    counts = {demand.name: demand.count for demand in entry.demands}
    while True:
        yield [Demand(d.name, counts[d.name], d.role) for d in entry.demands if counts[d.name]]
        lacking = {name: n - len(entry.cpus.get(name, NO_CPUS)) for name, n in counts.items()}
        if max(lacking.values(), default=0) <= 0:
            return
        counts[max(lacking, key=lacking.__getitem__)] -= 1
