"""How the daemon is told what to do: its command line, and signals."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Final

SIGNALS: Final = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP})


@dataclass(frozen=True, kw_only=True)
class Options:
    config: tuple[Path, ...]
    topology: Path | None
    state_dir: Path
    socket: Path
    metrics_address: str
    """Empty for no HTTP server."""
    cgroup_driver: str | None
    cgroup_root: str | None
    import_state: Path | None
    pod_resources_socket: Path | None = None
