"""Gathering what `doctor` judges. A failure to find something out is itself a fact."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

from ...cgroups.errors import CgroupError
from ...cgroups.files import Files
from ...cgroups.gauges import Gauges
from ...cgroups.mounts import Mounts
from ...cgroups.names import PodCgroup, parse_pod_cgroup
from ...cpumanager.cpuset import NO_CPUS, CpuSet
from ...daemon.config import Config, Mode, load_config
from ...daemon.settings import derive_settings
from ...host.irqbalance import Irqbalance
from ...host.kubelet import Kubelet, find_kubelet
from ...host.machine import read_machine
from ...kube.errors import InputError
from ...proto.client import Client, CoreletError
from ...proto.v1 import resource_manager_pb2 as api
from ...systemd.bus import Bus, BusError, Call

_SECONDS: Final = 10
_INSTALLED_CONFIG: Final = "etc/corelet/config.yaml"
_NRI_SOCKET: Final = "run/nri/nri.sock"
_PROXY_SOCKET: Final = "run/corelet-cri/cri.sock"
_VERSION: Final = Call(
    "/org/freedesktop/systemd1",
    "org.freedesktop.DBus.Properties",
    "Get",
    "ss",
    ("org.freedesktop.systemd1.Manager", "Version"),
)


@dataclass(frozen=True)
class Access:
    path: Path
    mode: int
    folder_mode: int


@dataclass(frozen=True, kw_only=True)
class Facts:
    cgroups: Mounts | CgroupError
    systemd: int | BusError | None
    """Its version, or None if it does not run."""
    config: Config | InputError
    """`config.kubelet` is the real kubelet's, if one runs."""
    reserved: CpuSet
    kubelet_runs: bool
    kubelet_root: str
    pod_cgroup: PodCgroup | None
    """One that the kubelet has made."""
    daemon: api.GetStatusResponse | CoreletError | None
    """None if it has no socket."""
    nri: bool | None
    """Whether the runtime has an NRI socket; None if only root can tell."""
    proxy: bool
    irqbalance_runs: bool
    irqbalance_listens: bool
    sockets: tuple[Access, ...]


def gather(root: Path, files: Files, bus: Bus, socket: Path, given: Sequence[Path]) -> Facts:
    """`root` is where the node's /proc, /sys, /run and /etc are."""
    kubelet, daemon = find_kubelet(root), _daemon(socket)
    config: Config | InputError
    reserved, kubelet_root = NO_CPUS, "/"
    try:
        config = _config(root, kubelet, given)
        if kubelet.running:
            theirs = load_config(kubelet.config_files, kubelet.overrides)
            config, kubelet_root = (
                replace(config, kubelet=theirs.kubelet),
                theirs.cgroup_root or "/",
            )
        settings = derive_settings(config, read_machine(root))
        config = replace(config, warnings=config.warnings + settings.warnings)
        reserved = settings.reserved
    except InputError as error:
        config = error

    cgroups: Mounts | CgroupError
    try:
        cgroups = Mounts(files)
        pods = Gauges(files).pods(kubelet_root) if kubelet.running else {}
    except CgroupError as error:
        cgroups, pods = error, {}

    irqbalance = Irqbalance(root)
    balancers, listening = set(irqbalance.running()), set[int]()
    with suppress(InputError):
        listening = set(irqbalance.listening())
    sockets = (socket, socket.parent / "pod-resources/kubelet.sock", root / _PROXY_SOCKET)
    return Facts(
        cgroups=cgroups,
        systemd=_systemd_version(bus) if (root / "run/systemd/system").is_dir() else None,
        config=config,
        reserved=reserved,
        kubelet_runs=kubelet.running,
        kubelet_root=kubelet_root,
        pod_cgroup=next(map(parse_pod_cgroup, pods.values()), None),
        daemon=daemon,
        nri=_exists(root / _NRI_SOCKET),
        proxy=bool(_exists(root / _PROXY_SOCKET)),
        irqbalance_runs=bool(balancers),
        irqbalance_listens=balancers <= listening,
        sockets=tuple(filter(None, map(_access, (*sockets, root / _NRI_SOCKET)))),
    )


def _config(root: Path, kubelet: Kubelet, given: Sequence[Path]) -> Config:
    """Return what corelet runs with here, or would once it is installed."""
    if given:
        return load_config(given)
    if not (installed := root / _INSTALLED_CONFIG).exists():
        if not kubelet.running:
            return Config()
        return load_config(kubelet.config_files, {"corelet": {"mode": Mode.KUBELET.value}})
    alone = load_config([installed])
    beside = alone.mode is Mode.KUBELET
    return load_config([*kubelet.config_files, installed]) if beside else alone


def _daemon(socket: Path) -> api.GetStatusResponse | CoreletError | None:
    if _exists(socket) is False:
        return None
    with Client(socket, timeout=_SECONDS) as client:
        try:
            return client.status()
        except CoreletError as error:
            return error


def _systemd_version(bus: Bus) -> int | BusError:
    try:
        with closing(bus):
            ((_, text),) = bus.call(_VERSION, _SECONDS)
    except BusError as error:
        return error
    match = re.search("[0-9]+", text)
    return int(match[0]) if match else BusError("", f"its version is {text!r}")


def _exists(path: Path) -> bool | None:
    try:
        path.stat()
    except PermissionError:
        return None
    except OSError:
        return False
    return True


def _access(path: Path) -> Access | None:
    try:
        return Access(path, path.stat().st_mode & 0o7777, path.parent.stat().st_mode & 0o7777)
    except OSError:
        return None
