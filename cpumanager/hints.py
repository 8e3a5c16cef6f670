"""Topology hints: the NUMA nodes on which a resource could be had."""

import msgspec

from .cpuset import CpuSet


class Hint(msgspec.Struct, frozen=True):
    """With no nodes, the hint is for anywhere."""

    nodes: CpuSet
    preferred: bool


class ProviderHints(msgspec.Struct, frozen=True):
    """The choices for a resource other than CPU. With no hints, it cannot be aligned at all."""

    resource: str
    hints: tuple[Hint, ...]
    container: str = ""
    """Empty for every container."""
