"""The one door to what runs on a node: systemd, the runtime and the daemon."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Protocol

import grpc

from ..kube.host_root import below
from ..proto.address import DEFAULT_SOCKET, unix_target
from ..proto.client import Client, CoreletError
from ..proto.cri import cri_pb2 as cri
from ..proto.v1 import resource_manager_pb2 as api
from ..systemd.bus import PRIVATE_SOCKET, SYSTEM_BUS, Bus, BusError
from ..systemd.manager import Manager

_CALL_SECONDS: Final = 20
_LOG_LINES: Final = 8


class StepError(Exception):
    """Something on the node did not do as it was asked."""


@dataclass(frozen=True)
class RuntimeStatus:
    name: str
    version: str
    containers: Mapping[str, str]
    """The running ones by id, each as NAMESPACE/POD/CONTAINER."""
    sandboxes: Mapping[str, str]
    """The ready ones by id, each as NAMESPACE/POD."""


class System(Protocol):
    """Paths are as the node spells them. What acts raises StepError."""

    def is_active(self, unit: str) -> bool: ...

    def restart(self, unit: str) -> None: ...

    def stop(self, unit: str) -> None: ...

    def reload(self) -> None: ...

    def log(self, unit: str) -> str: ...

    def version(self, program: str) -> str: ...

    def listens(self, path: str) -> bool: ...

    def runtime(self, path: str) -> RuntimeStatus | None: ...

    def daemon(self) -> api.GetStatusResponse | None: ...

    def reset(self, flags: Sequence[str]) -> None:
        """Run `corelet reset`."""


def bus_of(root: Path) -> Bus:
    return Bus(str(below(root, SYSTEM_BUS)), str(below(root, PRIVATE_SOCKET)))


class LiveSystem:
    def __init__(self, root: Path, patience: float = _CALL_SECONDS) -> None:
        self._root = root
        self._patience = patience

    def is_active(self, unit: str) -> bool:
        with self._systemd() as manager:
            return manager.unit_property(unit, "ActiveState") in ("active", "reloading")

    def restart(self, unit: str) -> None:
        with self._systemd() as manager:
            manager.restart(unit, self._patience)

    def stop(self, unit: str) -> None:
        with self._systemd() as manager:
            manager.stop(unit, self._patience)
            manager.forget_failure(unit)

    def reload(self) -> None:
        with self._systemd() as manager:
            manager.reload(self._patience)

    def log(self, unit: str) -> str:
        """Return its last lines, or nothing where there is no journalctl, as in a pod."""
        flags = (f"--root={self._root}", f"--unit={unit}", f"--lines={_LOG_LINES}", "--output=cat")
        with suppress(OSError, subprocess.TimeoutExpired):
            return _run(["journalctl", "--quiet", *flags], _CALL_SECONDS).stdout.strip()
        return ""

    def version(self, program: str) -> str:
        """Return what it says of itself, or nothing if it cannot be run from here."""
        with suppress(OSError, subprocess.TimeoutExpired):
            return _run([str(below(self._root, program)), "--version"], _CALL_SECONDS).stdout
        return ""

    def listens(self, path: str) -> bool:
        with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
            probe.settimeout(_CALL_SECONDS)
            probe.connect(str(below(self._root, path)))
            return True
        return False

    def runtime(self, path: str) -> RuntimeStatus | None:
        options = [("grpc.default_authority", "localhost"), ("grpc.max_receive_message_length", -1)]
        with grpc.insecure_channel(unix_target(below(self._root, path)), options) as channel:

            def ask(method: str) -> bytes:
                call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
                call = channel.unary_unary(f"/runtime.v1.RuntimeService/{method}")
                return call(b"", timeout=_CALL_SECONDS)

            try:
                version = cri.VersionResponse.FromString(ask("Version"))
                sandboxes = cri.ListPodSandboxResponse.FromString(ask("ListPodSandbox")).items
                containers = cri.ListContainersResponse.FromString(ask("ListContainers")).containers
            except grpc.RpcError:
                return None
        pods = {each.id: f"{each.metadata.namespace}/{each.metadata.name}" for each in sandboxes}
        return RuntimeStatus(
            version.runtime_name,
            version.runtime_version,
            {
                each.id: f"{pods.get(each.pod_sandbox_id, '')}/{each.metadata.name}"
                for each in containers
                if each.state == cri.CONTAINER_RUNNING
            },
            {each.id: pods[each.id] for each in sandboxes if each.state == cri.SANDBOX_READY},
        )

    def daemon(self) -> api.GetStatusResponse | None:
        with Client(below(self._root, DEFAULT_SOCKET), timeout=_CALL_SECONDS) as client:
            try:
                return client.status()
            except CoreletError:
                return None

    def reset(self, flags: Sequence[str]) -> None:
        command = [sys.executable, "-P", "-m", "corelet.cli", "reset", *flags]
        try:
            done = _run(command, self._patience)
        except subprocess.TimeoutExpired as error:
            raise StepError(str(error)) from None
        if done.returncode:
            raise StepError(done.stderr.strip())

    @contextmanager
    def _systemd(self) -> Iterator[Manager]:
        try:
            with closing(bus_of(self._root)) as bus:
                yield Manager(bus, time)
        except BusError as error:
            raise StepError(str(error)) from None


def _run(command: Sequence[str], seconds: float) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, capture_output=True, errors="replace", timeout=seconds, check=False
    )
