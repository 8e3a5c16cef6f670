"""From the ledger to what the cgroups should hold."""

from dataclasses import replace

from ..admission.derived import Derived
from ..admission.entry import Entry
from ..admission.isolation import measures_due
from ..admission.ledger import Ledger
from ..admission.settings import Settings
from ..cgroups.wanted import NodeLimits, PodGrant, Wanted
from ..state.codec import encode_entry


class Projection:
    """Gives an unchanged pod the same PodGrant each time, so that the enforcer can pass it over."""

    def __init__(self) -> None:
        self.lifted: frozenset[str] = frozenset()
        """The pods whose quota is lifted for the moment."""
        self._grants = Derived(_recorded)

    def wanted(self, ledger: Ledger) -> Wanted:
        pods = self._grants.of(ledger).copy()
        for uid in filter(pods.__contains__, self.lifted):
            pods[uid] = replace(pods[uid], quota_lifted=True)
        isolation = measures_due(ledger.settings, ledger.entries.values())
        return Wanted(node_limits(ledger.settings), ledger.shared_cpus, pods, isolation)


def grant(entry: Entry, record: bytes = b"") -> PodGrant:
    ids = {name: id_ for name, id_ in entry.container_ids.items() if id_}
    return PodGrant(entry.pod, entry.granted, ids, record=record)


def _recorded(entry: Entry) -> PodGrant | None:
    return grant(entry, encode_entry(entry)) if entry.live else None


def node_limits(settings: Settings) -> NodeLimits:
    return NodeLimits(online=settings.topology.online, **vars(settings.enforcement))
