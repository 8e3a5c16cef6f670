"""The masks that say where interrupts and unbound kernel work may run."""

import os
from pathlib import Path
from typing import Final

from ..cpumanager.cpuset import CpuSet
from .kernel_files import numbered, read_mask, read_number

DEFAULT: Final = "default"
"""The mask that a new IRQ starts with."""
WORKQUEUES: Final = "workqueues"


class Masks:
    """Each is known by an IRQ's number, DEFAULT or WORKQUEUES."""

    def __init__(self, root: Path) -> None:
        self._irqs = root / "proc/irq"
        self._workqueues = root / "sys/devices/virtual/workqueue/cpumask"

    def irqs(self) -> list[str]:
        return list(map(str, numbered(self._irqs, "")))

    def handlers(self, irq: str) -> list[str]:
        return sorted(path.name for path in (self._irqs / irq).glob("*/"))

    def node(self, irq: str) -> int:
        """Return the NUMA node of an IRQ's device, or -1."""
        node = read_number(self._irqs / irq / "node")
        return -1 if node is None else node

    def read(self, name: str) -> CpuSet | None:
        # Since Linux 6.8, `cpumask` reads back less the CPUs of isolated partitions.
        if name == WORKQUEUES and (asked := read_mask(Path(f"{self._workqueues}_requested"))):
            return asked
        return read_mask(self.path(name))

    def write(self, name: str, cpus: CpuSet) -> None:
        descriptor = os.open(self.path(name), os.O_WRONLY | os.O_TRUNC)
        with os.fdopen(descriptor, "wb", buffering=0) as file:
            file.write(format_mask(cpus).encode())

    def path(self, name: str) -> Path:
        if name == WORKQUEUES:
            return self._workqueues
        return self._irqs / ("default_smp_affinity" if name == DEFAULT else f"{name}/smp_affinity")


def format_mask(cpus: CpuSet) -> str:
    """The kernel takes at most 32 bits between commas."""
    shifts = range(0, max(1, cpus.mask.bit_length()), 32)
    return ",".join(f"{cpus.mask >> shift & 0xFFFFFFFF:08x}" for shift in reversed(shifts))
