"""The settings of one cgroup, and the kubelet's conversions into them."""

import math
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final

from ...cpumanager.cpuset import CpuSet
from ...kube.shares import MAX_SHARES, MIN_SHARES, linear_weight, most_shares, shares
from .wanted import Quota

UNLIMITED: Final = 2**63 - 1
UNSET: Final = -1
"""What a limit reads as on v2 while its controller is not enabled."""

WEIGHT: Final = "cpu.weight"
MEMORY: Final = "memory"
SWAP: Final = "memory.swap"
"""On v1 it limits memory and swap together."""
PIDS: Final = "pids"

_MAX_PIDS = 4_194_304  # PID_MAX_LIMIT: pids.max takes nothing higher.


@dataclass(frozen=True, slots=True)
class Values:
    """Some of a cgroup's settings. Whatever is None or absent is left alone."""

    cpus: CpuSet | None = None
    quota: Quota | None = None
    limits: Mapping[str, int] = field(default_factory=dict)
    """By WEIGHT (shares on v1), MEMORY, SWAP, PIDS or a `hugetlb` key."""
    record: bytes | None = None
    any_wider: bool = False
    """The cpuset only has to cover `cpus`, as an empty one on v2 does by inheriting."""
    container: str = ""
    """Whose cgroup this is, for reports."""

    def __bool__(self) -> bool:
        return bool(self.limits) or (self.cpus, self.quota, self.record) != (None, None, None)

    def differing_from(self, found: "Values") -> "Values":
        """Keep the settings that `found` has too, but with another value."""
        return Values(
            None if found.cpus in (None, self.cpus) else self.cpus,
            None if found.quota in (None, self.quota) else self.quota,
            {
                key: limit
                for key, limit in self.limits.items()
                if found.limits.get(key, limit) != limit
            },
            None if found.record in (None, self.record) else self.record,
        )

    def described(self) -> Iterator[tuple[str, str]]:
        """Yield each setting's name and value, for people."""
        if self.cpus is not None:
            yield "cpuset", str(self.cpus)
        if self.quota is not None:
            yield "cpu.quota", str(self.quota)
        for key, limit in self.limits.items():
            yield key, {UNLIMITED: "max", UNSET: "unset"}.get(limit, str(limit))
        if self.record is not None:
            yield "record", f"{len(self.record)} bytes"


Tree = dict[str, Values]
"""Values by cgroup path."""


def pod_weight(milli: int, version: int) -> int:
    """Convert a request as the kubelet does, for a pod and the levels above it."""
    return shares(milli) if version == 1 else linear_weight(shares(milli))


def most_millicores(weight: int, version: int) -> int:
    """Return the largest request that `pod_weight` turns into this weight."""
    most = weight if version == 1 else most_shares(weight)
    return ((most + 1) * 1000 - 1) // 1024


def container_weight(milli: int, version: int) -> int:
    """Convert a request as runc and crun do, on a curve that takes one CPU to the default, 100."""
    return shares(milli) if version == 1 else _curved_weight(shares(milli))


def weights_for(cpu_shares: int, version: int) -> set[int]:
    """Return what a runtime may make of CPU shares. Before runc 1.3.2 and crun 1.23, a line."""
    within = min(max(cpu_shares, MIN_SHARES), MAX_SHARES)
    return {within} if version == 1 else {linear_weight(within), _curved_weight(within)}


def _curved_weight(cpu_shares: int) -> int:
    if cpu_shares in (MIN_SHARES, MAX_SHARES):
        return linear_weight(cpu_shares)
    log = math.log2(cpu_shares)
    return math.ceil(math.pow(10, (log * log + 125 * log) / 612 - 7 / 34))


def memory_limit(size: int | None, page: int = mmap.PAGESIZE) -> int:
    """Return the limit as it reads back: rounded down to pages, and near 2**63 for none."""
    return UNLIMITED if size is None or size > 2**62 else size - size % page


def pids_limit(count: int | None) -> int:
    return count if count is not None and 0 < count <= _MAX_PIDS else UNLIMITED


def hugetlb(page: int) -> str:
    """Return the key for a page size in bytes, such as `hugetlb.2MB`."""
    unit, shift = next(each for each in (("GB", 30), ("MB", 20), ("KB", 10)) if page >> each[1])
    return f"hugetlb.{page >> shift}{unit}"


def controller_of(key: str) -> str:
    return key.partition(".")[0]
