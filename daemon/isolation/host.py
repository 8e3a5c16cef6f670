"""All the panels of one machine, in the order in which they are tuned."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...cgroups.cpusets import Cpusets
from ...cgroups.drivers import default_driver
from ...cgroups.files import Files
from ...cgroups.names import Names
from ...host.cpu_lists import CpuLists
from ...state.codec import Site
from ...systemd.bus import Bus
from .cpusets import ExclusivePanel, MemoryPanel, PartitionPanel
from .dials import Need, Panel
from .interrupts import IrqbalancePanel, MaskPanel
from .processes import HOST_UNITS, ThreadPanel, UnitPanel
from .tuner import Outcome, Tuner


class Host:
    def __init__(self, cpusets: Cpusets, root: Path, kubepods: str, top: str = "") -> None:
        """`root` holds proc/, sys/ and run/. The host's processes are those in and below `top`."""
        cpus = CpuLists(root)
        units = [
            unit
            for unit in (HOST_UNITS if cpusets.under_systemd else ())
            if not kubepods.startswith(f"{unit}/")
        ]
        self._cpusets = cpusets
        self.exclusive = ExclusivePanel(cpusets)
        self.partitions = PartitionPanel(cpusets)
        self.panels: Sequence[Panel] = (
            self.exclusive,
            self.partitions,
            MemoryPanel(cpusets, cpus),
            UnitPanel(cpusets, cpus, units),
            ThreadPanel(cpusets, cpus, lambda: cpusets.processes(top, {kubepods, *units})),
            IrqbalancePanel(root),
            MaskPanel(root),
        )

    def put_back(self, tuner: Tuner) -> Iterator[tuple[str, Outcome]]:
        """Undo everything. Partitions go first, since nothing else can have their CPUs."""
        for panel in dict.fromkeys((self.partitions, *self.panels)):
            yield panel.kind, tuner.tune(panel, Need())

    def close(self) -> None:
        self._cpusets.close()


def this_host(site: Site | None) -> Host:
    kubepods = Names(site.root, systemd=site.driver == "systemd").kubepods if site else ""
    bus = Bus() if default_driver() == "systemd" else None
    return Host(Cpusets(Files(), time, bus), Path("/"), kubepods)
