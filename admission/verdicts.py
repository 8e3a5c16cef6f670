"""Refusals that are remembered, so that a hundred replicas that do not fit cost one search."""

from typing import TYPE_CHECKING, Final, NamedTuple

import msgspec
from msgspec.structs import replace

from .entry import Entry
from .refusal import Refusal

if TYPE_CHECKING:
    from .ledger import Ledger

MAX_VERDICTS: Final = 128

_encode = msgspec.msgpack.Encoder(enc_hook=str).encode


class _Verdict(NamedTuple):
    reason: str
    message: str
    basis: object


class Verdicts:
    """A memo that a ledger hands on to its successors. It never changes an answer."""

    def __init__(self) -> None:
        self._by_signature: dict[bytes, _Verdict] = {}

    def recall(self, ledger: "Ledger", entry: Entry) -> None:
        """Refuse a new pod if one like it was refused, and nothing that mattered has changed."""
        if not self._by_signature or not _is_plain(ledger, entry):
            return
        signature = _signature(entry)
        if (verdict := self._by_signature.get(signature)) is not None:
            if verdict.basis == _basis(ledger, entry, verdict.reason):
                raise Refusal(verdict.reason, verdict.message)
            del self._by_signature[signature]

    def remember(self, ledger: "Ledger", entry: Entry, refusal: Refusal) -> None:
        if not _is_plain(ledger, entry):
            return
        if len(self._by_signature) >= MAX_VERDICTS:
            del self._by_signature[next(iter(self._by_signature))]
        basis = _basis(ledger, entry, refusal.reason)
        self._by_signature[_signature(entry)] = _Verdict(refusal.reason, refusal.message, basis)


def _is_plain(ledger: "Ledger", entry: Entry) -> bool:
    """The CPUs that dormant pods remember play no part in the verdict."""
    return entry.pod.uid not in ledger.entries and not ledger.awaited_uids


def _signature(entry: Entry) -> bytes:
    """All but the pod's identity, so that a field which is added one day is covered too."""
    pod = replace(entry.pod, name="", uid="")
    return _encode(replace(entry, pod=pod, owner=None, sandbox_id=""))


def _basis(ledger: "Ledger", entry: Entry, reason: str) -> object:
    """Return what affinity, placement and fit read of the ledger. Fit is checked last."""
    return (
        ledger.settings,
        ledger.cluster.namespaces,
        ledger.neighbours_for(entry.pod),
        ledger.held,
        ledger.usage if reason.startswith("OutOf") else None,
    )
