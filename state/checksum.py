"""Carrying a 32-bit FNV-1a checksum on over more data, with a library that can only begin one.

A step is (checksum ^ byte) * PRIME. The byte touches only the lowest eight bits, so two checksums
that agree in those go on agreeing, while their difference is multiplied by PRIME at each step.
"""

from fnv_hash_fast import fnv1a_32

_PRIME = 0x01000193
_MODULUS = 1 << 32
_LEADS = {fnv1a_32(lead) & 0xFF: lead for lead in (bytes([byte]) for byte in range(256))}
"""For any lowest eight bits, the one byte whose checksum has them."""


def continued(checksum: int, data: bytes) -> int:
    """Return the checksum of what gave `checksum`, followed by `data`."""
    lead = _LEADS[checksum & 0xFF]
    difference = (checksum - fnv1a_32(lead)) * pow(_PRIME, len(data), _MODULUS)
    return (fnv1a_32(lead + data) + difference) % _MODULUS
