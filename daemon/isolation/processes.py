"""The measure `processes`: systemd's own units where they have cpusets, and affinity for the rest.

A new process inherits either. One that is put in some other cpuset waits for the periodic pass.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Final

import structlog

from ...admission.wishes import Measure
from ...cgroups.cpusets import CPUS, Cpusets
from ...cpumanager.cpuset import CpuSet
from ...host.cpu_lists import CpuLists
from ...host.processes import pid_namespace
from ...host.threads import Thread, affinity, list_threads, set_affinity
from ...state.originals import Record
from .dials import Dial, Need, Unavailable, unchanged

HOST_UNITS: Final = ("/init.scope", "/system.slice", "/user.slice")

_FIRST_PID_NAMESPACE: Final = 0xEFFFFFFC  # PROC_PID_INIT_INO
_log = structlog.get_logger()


class UnitPanel:
    kind = "AllowedCPUs"
    measure = Measure.PROCESSES
    nested = False

    def __init__(self, cpusets: Cpusets, cpus: CpuLists, units: Collection[str]) -> None:
        self._cpusets = cpusets
        self._cpus = cpus
        self._units = units

    def survey(self, need: Need, records: Mapping[str, Record]) -> Iterator[Dial]:
        quiet, online = need.cpus, self._cpus.online()
        # A cpuset becomes its processes' affinity, which would spread them to isolcpus.
        unset = self._cpus.possible() - self._cpus.isolated()

        def aim(original: CpuSet) -> CpuSet:
            rest = (original or unset) - quiet
            if rest == (original or unset):
                return original
            return rest if rest & online else need.pool

        for unit in self._units:
            yield Dial(unit, self._cpusets.allowed_cpus(unit), aim, unit.removeprefix("/"))

    def write(self, name: str, value: CpuSet) -> None:
        before = self._effective(name)
        threads = list_threads(self._cpusets.processes(name, ()) - {0})
        if value:
            self._cpusets.confine(name, CPUS, value)
        else:
            self._cpusets.release(name, CPUS, self._cpus.possible())
        _keep_choices([each for each in threads if each.cpus != before], self._effective(name))

    def _effective(self, unit: str) -> CpuSet:
        return self._cpusets.effective(unit, CPUS) or self._cpusets.effective("", CPUS)


class ThreadPanel:
    kind = "affinity"
    measure = Measure.PROCESSES
    nested = False

    def __init__(self, cpusets: Cpusets, cpus: CpuLists, pids: Callable[[], set[int]]) -> None:
        """`pids` lists the processes that are neither a pod's nor in a unit that is confined."""
        self._cpusets = cpusets
        self._cpus = cpus
        self._pids = pids

    def survey(self, need: Need, records: Mapping[str, Record]) -> Iterator[Dial]:
        if pid_namespace() != _FIRST_PID_NAMESPACE:
            raise Unavailable("corelet cannot see the host's processes from its pid namespace")
        quiet, reach = need.cpus, self._cpusets.effective("", CPUS)
        blind = self._cpus.possible() - reach  # Offline, or in a partition.
        ordinary = reach - self._cpus.isolated()
        threads = list_threads(self._pids() - {0, os.getpid()})
        leaders = {thread.pid: _name(thread) for thread in threads if thread.id == thread.pid}
        # What the first process has, as from systemd's CPUAffinity, nobody chose for themselves.
        default = next((thread.cpus for thread in threads if thread.id == 1), None)
        if record := records.get(leaders.get(1, "")):
            default = record.original

        def aim(original: CpuSet) -> CpuSet:
            chosen = not ordinary <= original and original != default
            return original if chosen or not (original - quiet) & reach else original - quiet

        for thread in threads:
            starter = thread.parent_pid if thread.id == thread.pid else thread.pid
            starters = () if thread.fixed else (starter, 1)  # An orphan's is long gone.
            yield Dial(
                _name(thread),
                thread.cpus | blind if ordinary <= thread.cpus else thread.cpus,
                unchanged if thread.fixed else aim,
                _label(thread),
                parents=tuple(leaders[pid] for pid in starters if pid in leaders),
                blind=blind,
                excuse="kernel threads that are bound to CPUs"
                if thread.of_kernel
                else "processes that pinned themselves",
            )

    def write(self, name: str, value: CpuSet) -> None:
        set_affinity(int(name.partition("@")[0]), value)


def _keep_choices(pinned: list[Thread], allowed: CpuSet) -> None:
    """Before Linux 6.2, a new cpuset replaces the affinity that each thread chose."""
    for thread in pinned:
        with suppress(OSError):
            if not thread.cpus & allowed:
                _log.warning("moved, though it had pinned itself", thread=_label(thread))
            elif not allowed <= thread.cpus and affinity(thread.id) == allowed:
                set_affinity(thread.id, thread.cpus & allowed)


def _label(thread: Thread) -> str:
    return f"{thread.command} ({thread.id})"


def _name(thread: Thread) -> str:
    return f"{thread.id}@{thread.started}"
