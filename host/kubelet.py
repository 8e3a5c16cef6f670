"""Finding this machine's kubelet: its files, and the settings that its flags override."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from .kernel_files import numbered

_TEXTS: Final = {
    "cpu-manager-policy": "cpuManagerPolicy",
    "reserved-cpus": "reservedSystemCPUs",
    "topology-manager-policy": "topologyManagerPolicy",
    "cgroup-driver": "cgroupDriver",
    "cgroup-root": "cgroupRoot",
}
_MAPPINGS: Final = {
    "cpu-manager-policy-options": "cpuManagerPolicyOptions",
    "kube-reserved": "kubeReserved",
    "system-reserved": "systemReserved",
}
_KUBEADM: Final = {
    "config": "/var/lib/kubelet/config.yaml",
    "kubeconfig": "/etc/kubernetes/kubelet.conf",
}


@dataclass(frozen=True)
class Kubelet:
    running: bool
    state_file: Path
    config_files: tuple[Path, ...]
    overrides: Mapping[str, object]
    """KubeletConfiguration fields."""
    kubeconfig: Path | None
    node_name: str


def find_kubelet(root: Path) -> Kubelet:
    """Go by its command line. One that does not run is taken to be where kubeadm puts it."""

    def below_root(path: str) -> Path:
        return root / path.lstrip("/")

    command = _command_line(root / "proc")
    if command is None:
        flags = {name: path for name, path in _KUBEADM.items() if below_root(path).exists()}
    else:
        flags = _flags(command)
    overrides: dict[str, object] = {_TEXTS[name]: flags[name] for name in _TEXTS if name in flags}
    for name in _MAPPINGS.keys() & flags.keys():
        pairs = (pair.partition("=") for pair in flags[name].split(",") if pair)
        overrides[_MAPPINGS[name]] = {key.strip(): value.strip() for key, _, value in pairs}
    return Kubelet(
        running=command is not None,
        state_file=below_root(flags.get("root-dir", "/var/lib/kubelet")) / "cpu_manager_state",
        config_files=tuple(
            below_root(flags[name]) for name in ("config", "config-dir") if flags.get(name)
        ),
        overrides=overrides,
        kubeconfig=below_root(flags["kubeconfig"]) if flags.get("kubeconfig") else None,
        node_name=(flags.get("hostname-override") or socket.gethostname()).strip().lower(),
    )


def _command_line(proc: Path) -> list[str] | None:
    for process in numbered(proc, "").values():
        try:
            # Anyone can name a process so, and must not choose the files that root then reads.
            if (process / "comm").read_bytes() == b"kubelet\n" and _is_trusted(process):
                return (process / "cmdline").read_text(errors="surrogateescape").split("\0")[1:]
        except OSError:
            continue
    return None


def _is_trusted(process: Path) -> bool:
    """Tell whether it is outside the pods, and root's, as /proc itself is."""
    in_pod = b"kubepods" in (process / "cgroup").read_bytes()
    return not in_pod and process.stat().st_uid == process.parent.stat().st_uid


def _flags(words: Sequence[str]) -> dict[str, str]:
    flags: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name, value = name.replace("_", "-"), value if equals else following
            # As in the kubelet, a mapping that is given twice adds up.
            flags[name] = f"{flags.get(name, '')},{value}" if name in _MAPPINGS else value
    return flags
