"""Telling irqbalance which CPUs to avoid, through the socket that irqbalance-ui uses.

That needs no restart and edits no file. It takes effect at irqbalance's next scan, before it moves
any IRQ, and only then reads back.
"""

import os
import socket
from pathlib import Path
from typing import Final

from ..cpumanager.cpuset import CpuSet
from .kernel_files import numbered, parse_mask

_TIMEOUT_SECONDS: Final = 1


class Irqbalance:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._proc = root / "proc"

    @property
    def _sockets(self) -> Path:
        # From a pod, by way of the first process: a mount would go stale when irqbalance restarts.
        own, hosts = (top / "run/irqbalance" for top in (self._root, self._proc / "1/root"))
        return hosts if not own.is_dir() and os.access(hosts, os.R_OK) else own

    def listening(self) -> list[int]:
        """Return the pids that have a socket. One that was killed has left its own behind."""
        return list(numbered(self._sockets, "irqbalance", r"\.sock"))

    def running(self) -> list[int]:
        processes = numbered(self._proc, "")
        return [pid for pid, folder in processes.items() if _is_irqbalance(folder)]

    def banned(self, pid: int) -> CpuSet | None:
        """Return None if it has gone."""
        try:
            reply = self._ask(pid, "setup")
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        return parse_mask(reply.rpartition("BANNED")[2].strip(" \n\0"), "irqbalance's reply")

    def ban(self, pid: int, cpus: CpuSet) -> None:
        self._ask(pid, f"settings cpus {cpus or 'NULL'}")

    def _ask(self, pid: int, request: str) -> str:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_SECONDS)
            connection.connect(str(self._sockets / f"irqbalance{pid}.sock"))
            connection.sendall(request.encode())
            return b"".join(iter(lambda: connection.recv(65536), b"")).decode(errors="replace")


def _is_irqbalance(process: Path) -> bool:
    try:
        return (process / "comm").read_bytes() == b"irqbalance\n"
    except OSError:
        return False
