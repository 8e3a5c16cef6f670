"""Choosing and opening a cgroup driver."""

import time
from pathlib import Path

from ..kube.errors import InputError
from .cgroupfs import Cgroupfs
from .enforcer import Enforcer, NoEnforcer, Observer
from .files import Clock, Files
from .kernel import KernelEnforcer
from .names import Names


def default_driver() -> str:
    return "systemd" if Path("/run/systemd/system").is_dir() else "cgroupfs"


def open_enforcer(
    driver: str,
    root: str,
    *,
    standalone: bool,
    observe: Observer,
    files: Files | None = None,
    clock: Clock = time,
) -> Enforcer:
    """Open `cgroupfs`, `systemd` or `none` on a `cgroupRoot`. Nothing is written yet.

    Raises InputError for a bad driver or root, and CgroupError if this machine cannot be managed.
    """
    names = Names(root, systemd=driver == "systemd")
    if driver == "none":
        return NoEnforcer(names)
    if driver != "cgroupfs":
        raise InputError(f"unknown cgroup driver {driver!r}: expected cgroupfs, systemd or none")
    backend = Cgroupfs(files or Files(), clock)
    return KernelEnforcer(backend, names, clock, observe, standalone=standalone)
