"""The ledger as bytes: the kubelet's four keys, derived, and the key `corelet`, authoritative."""

from typing import Any, Final, cast

import msgspec
from fnv_hash_fast import fnv1a_32

from ..admission.cluster import Cluster
from ..admission.entry import Entry
from ..admission.ledger import Ledger
from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..kube.errors import InputError
from ..kube.names import check_label
from ..kube.objects import ClusterObject
from ..kube.pod import Container, Pod, check_uid
from ..kube.quantity import ZERO, Quantity
from ..kube.resources import hugepage_size
from .checkpoint import decode_json, kubelet_keys, read_checkpoint
from .errors import DamagedState, NewerState
from .importing import imported_entries

VERSION: Final = 1
"""Raise it when an older release could not read, or would drop, something that is now written."""

_JSON = msgspec.json.Encoder(enc_hook=str)


class Site(msgspec.Struct, frozen=True):
    """Where a standalone daemon keeps its pods' cgroups."""

    driver: str
    root: str

    def __str__(self) -> str:
        return f"cgroup driver {self.driver} at {self.root}"


class Saved(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a state file says, before it meets today's settings."""

    boot_id: str = ""
    policy: str = "none"
    reserved: CpuSet = NO_CPUS
    requirements: tuple[str, ...] = ()
    pool: CpuSet = NO_CPUS
    site: Site | None = None
    entries: tuple[Entry, ...] = ()
    objects: tuple[ClusterObject, ...] = ()
    partial: bool = False
    """It was salvaged and may lack the last change, so the live cgroups know better."""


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
        self._encoded: dict[str, tuple[Entry, msgspec.Raw, dict[str, str]]] = {}
        self._cluster = Cluster()
        self._objects: tuple[msgspec.Raw, ...] = ()

    def encode(self, ledger: Ledger, site: Site | None = None) -> bytes:
        self._encoded = {
            uid: known
            if (known := self._encoded.get(uid)) and known[0] is entry
            else self._one(entry)
            for uid, entry in ledger.entries.items()
        }
        if ledger.cluster is not self._cluster:
            self._cluster, objects = ledger.cluster, ledger.cluster.objects.values()
            self._objects = tuple(msgspec.Raw(_JSON.encode(each)) for each in objects)
        saved = Saved(
            boot_id=self._boot_id,
            policy=ledger.settings.policy.name,
            reserved=ledger.settings.reserved,
            requirements=ledger.settings.requirements,
            pool=ledger.kubelet_pool,
            site=site,
            entries=cast("tuple[Entry]", [raw for _, raw, _ in self._encoded.values()]),
            objects=cast("tuple[ClusterObject]", self._objects),
        )
        return _file(saved, {uid: cpus for uid, (_, _, cpus) in self._encoded.items() if cpus})

    def _one(self, entry: Entry) -> tuple[Entry, msgspec.Raw, dict[str, str]]:
        return entry, msgspec.Raw(encode_entry(entry)), _grants(entry)


def encode(saved: Saved) -> bytes:
    return _file(saved, {entry.pod.uid: _grants(entry) for entry in saved.entries if entry.held})


def encode_entry(entry: Entry) -> bytes:
    return _JSON.encode(entry)


def decode_entry(data: bytes) -> Entry:
    return _checked(decode_json(data, Entry, _from_text))


def decode(data: bytes) -> Saved:
    """Read a file of corelet's or of a kubelet's, checking every checksum in it."""
    if format_version(data) is None:
        kubelets = read_checkpoint(data)
        return Saved(policy=kubelets.policy, pool=kubelets.pool, entries=imported_entries(kubelets))
    saved = decode_own_key(data)
    read_checkpoint(data)
    return saved


def decode_own_key(data: bytes) -> Saved:
    """Read the key `corelet` alone."""
    section = decode_json(data, _SectionOnly).corelet
    if section.checksum != (actual := fnv1a_32(section.data.encode())):
        raise DamagedState(f"corelet.checksum is {section.checksum}, but the data gives {actual}")
    saved = decode_json(section.data, Saved, _from_text)
    if len({_checked(entry).pod.uid for entry in saved.entries}) < len(saved.entries):
        raise DamagedState("two pods have one UID")
    return saved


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


def _file(saved: Saved, grants: dict[str, dict[str, str]]) -> bytes:
    if saved.policy == "static":
        keys = kubelet_keys("static", str(saved.pool), grants)
    else:
        keys = kubelet_keys("none", "", {})
    data = _JSON.encode(saved)
    return _JSON.encode({**keys, "corelet": _Section(VERSION, data.decode(), fnv1a_32(data))})


def _grants(entry: Entry) -> dict[str, str]:
    return {name: str(cpus) for name, cpus in entry.granted.items()}


def _checked(entry: Entry) -> Entry:
    """A checksum does not show who wrote a file, and all else takes these values on trust."""
    pod = entry.pod
    try:
        check_uid(pod.uid)
        parts: tuple[Pod | Container, ...] = (pod, *pod.containers)
        for amounts in (pod.overhead, *(each for p in parts for each in (p.requests, p.limits))):
            for resource, amount in amounts.items():
                if amount < ZERO or hugepage_size(resource) == 0:
                    raise InputError(f"invalid amount {amount} of {resource[:140]!r}")
        for container in pod.containers:
            check_label(container.name)
    except InputError as error:
        raise DamagedState(f"pod {pod.uid[:140]!r}: {error}") from None
    return entry


def _from_text(kind: type[CpuSet] | type[Quantity], value: Any) -> CpuSet | Quantity:
    if not isinstance(value, str):
        raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
    return kind.parse(value)
