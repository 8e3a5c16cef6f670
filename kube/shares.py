"""The kubelet's conversions between millicores, CPU shares and cgroup v2's weight."""

from typing import Final

MIN_SHARES: Final = 2
MAX_SHARES: Final = 262_144

_SPAN: Final = MAX_SHARES - MIN_SHARES
_WEIGHT_SPAN: Final = 9999


def shares(milli: int) -> int:
    return min(max(milli * 1024 // 1000, MIN_SHARES), MAX_SHARES)


def linear_weight(cpu_shares: int) -> int:
    return 1 + (cpu_shares - MIN_SHARES) * _WEIGHT_SPAN // _SPAN


def most_shares(weight: int) -> int:
    """Return the most shares that have this weight."""
    return MIN_SHARES + (weight * _SPAN - 1) // _WEIGHT_SPAN


def read_back_shares(milli: int) -> int:
    """Return the shares that the kubelet makes of the weight that it wrote for this request."""
    return MIN_SHARES + (linear_weight(shares(milli)) - 1) * _SPAN // _WEIGHT_SPAN
