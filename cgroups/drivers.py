"""Choosing and opening a cgroup driver."""

import time
from collections.abc import Callable
from pathlib import Path

from ..kube.errors import InputError
from ..systemd.bus import Bus
from ..systemd.clock import Clock
from .cgroupfs import Cgroupfs
from .enforcer import Enforcer, NoEnforcer, Observer
from .files import Files
from .kernel import KernelEnforcer
from .names import Names
from .slices import Slices
from .suspects import Suspects
from .watch import Watch


def default_driver() -> str:
    return "systemd" if Path("/run/systemd/system").is_dir() else "cgroupfs"


def open_enforcer(
    driver: str,
    root: str,
    *,
    standalone: bool,
    observe: Observer,
    warn: Callable[[str], None] = lambda text: None,
    files: Files | None = None,
    bus: Bus | None = None,
    clock: Clock = time,
) -> Enforcer:
    """Open `cgroupfs`, `systemd` or `none` on a `cgroupRoot`. Nothing is written yet.

    Raises InputError for a bad driver or root, and CgroupError if this machine cannot be managed.
    """
    names = Names(root, systemd=driver == "systemd")
    if driver == "none":
        return NoEnforcer(names)
    files = files or Files()
    if driver == "cgroupfs":
        backend = Cgroupfs(files, clock)
    elif driver == "systemd":
        backend = Slices(files, clock, bus or Bus())
    else:
        raise InputError(f"unknown cgroup driver {driver!r}: expected cgroupfs, systemd or none")
    suspects = Suspects(Watch(files, backend, names.kubepods, warn), backend, names)
    return KernelEnforcer(backend, names, suspects, clock, observe, standalone=standalone)
