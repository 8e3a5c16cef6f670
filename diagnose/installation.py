"""What corelet itself has on a node, as parts of a report: its settings, state and recent log."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from ..config.files import read_layers
from ..config.layers import merge_layers
from ..host.archive import Part
from ..kube.errors import InputError
from ..kube.parse.documents import read_file
from ..state.codec import decode
from ..state.errors import DamagedState, NewerState
from ..state.store import FILE
from .evidence import Evidence
from .report import settings_part, state_part

LOG_LINES: Final = 2_000
_LOG_BYTES: Final = 2 << 20
_JOURNAL_SECONDS: Final = 20
_UNITS: Final = {"daemon": "corelet", "nri": "corelet-nri", "cri-proxy": "corelet-cri-proxy"}
_LOG_KEYS: Final = frozenset(
    """timestamp level event pod uid qos cpus pool reason message operation subject cgroup setting
    found wanted version mode driver policy reserved pods online lost gained runtime
    """.split()  # noqa: SIM905
)
_DAEMON_LOG_KEYS: Final = _LOG_KEYS | {"cause", "warning"}
"""A shim's may quote its kubeconfig. The daemon has no credentials."""


def gather(root: Path, state_dir: Path, evidence: Evidence) -> dict[Part, bytes]:
    """Add the cause to `evidence` for each part that cannot be read."""
    parts = {}
    with evidence.trying(Part.CORELET_CONFIG):
        parts[Part.CORELET_CONFIG] = _settings(root / "etc/corelet/config.yaml", evidence)
    with evidence.trying(Part.CORELET_STATE):
        parts[Part.CORELET_STATE] = _state(state_dir / FILE)
    with evidence.trying(Part.LOG):
        parts[Part.LOG] = _log(root)
    return parts


def _settings(file: Path, evidence: Evidence) -> bytes:
    layers = read_layers([file], [])
    beside = merge_layers(layers, [], {})["corelet"]["mode"].text() == "kubelet"
    kubelets = [evidence.settings] if beside and evidence.settings else []
    return settings_part(merge_layers([*kubelets, *layers], [], {}))


def _state(file: Path) -> bytes:
    data = read_file(file)
    try:
        decode(data)
    except (DamagedState, NewerState) as error:
        raise InputError(f"{file}: {error}") from None
    return state_part(data)


def _log(root: Path) -> bytes:
    records = [
        {"source": source, **record}
        for source, unit in _UNITS.items()
        for line in (*_journal(root, unit), *_container_log(root, source))
        if (record := _record(line, _DAEMON_LOG_KEYS if source == "daemon" else _LOG_KEYS))
    ]
    if not records:
        raise InputError("neither the journal nor /var/log/pods has lines of corelet's")
    records.sort(key=lambda record: str(record["timestamp"]))
    return "".join(f"{json.dumps(record)}\n" for record in records[-LOG_LINES:]).encode()


def _record(line: bytes, keys: frozenset[str]) -> dict[str, object] | None:
    """Anything but corelet's own JSON, such as a library's output or a traceback, is left out."""
    with suppress(ValueError, RecursionError):
        record = json.loads(line)
        if isinstance(record, dict) and record.keys() >= {"timestamp", "event"}:
            return {key: value for key, value in record.items() if key in keys}
    return None


def _journal(root: Path, unit: str) -> list[bytes]:
    command = ["journalctl", f"--root={root}", f"--unit={unit}.service", f"--lines={LOG_LINES}"]
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(
            [*command, "--output=cat"], capture_output=True, timeout=_JOURNAL_SECONDS, check=False
        )
        return done.stdout.splitlines()
    return []


def _container_log(root: Path, container: str) -> Iterator[bytes]:
    """A runtime puts the time, the stream and a tag before each line of the DaemonSet's."""
    for path in root.glob(f"var/log/pods/*_corelet-*/{container}/*.log"):
        with suppress(OSError), path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_BYTES))
            yield from (line.split(b" ", 3)[-1] for line in file.read(_LOG_BYTES).splitlines())
