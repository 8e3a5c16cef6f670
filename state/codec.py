"""The ledger as bytes: the kubelet's four keys, derived, and the key `corelet`, authoritative."""

from typing import Any, Final

import msgspec
from fnv_hash_fast import fnv1a_32

from ..admission.entry import Entry
from ..admission.ledger import Ledger
from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..kube.quantity import Quantity
from .checkpoint import decode_json, kubelet_keys, read_checkpoint
from .errors import DamagedState, NewerState
from .importing import imported_entries

VERSION: Final = 1
"""Raise it when an older release could not read, or would drop, something that is now written."""


class Saved(msgspec.Struct, frozen=True, kw_only=True):
    """What a state file says, before it meets today's settings."""

    boot_id: str = ""
    reserved: CpuSet = NO_CPUS
    requirements: tuple[str, ...] = ()
    entries: tuple[Entry, ...] = ()


class _Version(msgspec.Struct):
    version: int


class _Section(_Version):
    data: str
    checksum: int


class _VersionOnly(msgspec.Struct):
    corelet: _Version | None = None


class _SectionOnly(msgspec.Struct):
    corelet: _Section


class Encoder:
    """Encodes a series of ledgers, each entry only once."""

    def __init__(self, boot_id: str) -> None:
        self._boot_id = boot_id
        self._json = msgspec.json.Encoder(enc_hook=str)
        self._encoded: dict[str, tuple[Entry, msgspec.Raw, dict[str, str]]] = {}

    def encode(self, ledger: Ledger) -> bytes:
        self._encoded = {
            uid: known
            if (known := self._encoded.get(uid)) and known[0] is entry
            else self._one(entry)
            for uid, entry in ledger.entries.items()
        }
        data = self._json.encode(
            {
                "boot_id": self._boot_id,
                "reserved": ledger.settings.reserved,
                "requirements": ledger.settings.requirements,
                "entries": [raw for _, raw, _ in self._encoded.values()],
            }
        )
        if ledger.settings.pins:
            grants = {uid: cpus for uid, (_, _, cpus) in self._encoded.items() if cpus}
            keys = kubelet_keys("static", str(ledger.pool), grants)
        else:
            keys = kubelet_keys("none", "", {})
        return self._json.encode(
            {**keys, "corelet": _Section(VERSION, data.decode(), fnv1a_32(data))}
        )

    def _one(self, entry: Entry) -> tuple[Entry, msgspec.Raw, dict[str, str]]:
        cpus = {name: str(cpus) for name, cpus in entry.granted.items()}
        return entry, msgspec.Raw(self._json.encode(entry)), cpus


def decode(data: bytes) -> Saved:
    """Read a file of corelet's or of a kubelet's, checking every checksum in it."""
    if format_version(data) is None:
        return Saved(entries=imported_entries(read_checkpoint(data)))
    saved = decode_own_key(data)
    read_checkpoint(data)
    return saved


def decode_own_key(data: bytes) -> Saved:
    """Read the key `corelet` alone."""
    section = decode_json(data, _SectionOnly).corelet
    if section.checksum != (actual := fnv1a_32(section.data.encode())):
        raise DamagedState(f"corelet.checksum is {section.checksum}, but the data gives {actual}")
    return decode_json(section.data, Saved, _from_text)


def format_version(data: bytes) -> int | None:
    """Return the version of corelet's format, or None for a kubelet's file."""
    section = decode_json(data, _VersionOnly).corelet
    if section is None:
        return None
    if section.version > VERSION:
        raise NewerState(
            f"format version {section.version} is from a newer corelet; this one reads up to "
            f"version {VERSION}. Upgrade corelet"
        )
    if section.version < 1:
        raise DamagedState(f"corelet.version is {section.version}, which never existed")
    return section.version


def _from_text(kind: type[CpuSet] | type[Quantity], value: Any) -> CpuSet | Quantity:
    if not isinstance(value, str):
        raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
    return kind.parse(value)
