"""Changing a kubelet's settings with files of corelet's own, so that removing them undoes it.

- A drop-in has the settings. `kubeadm upgrade` rewrites the main file, and leaves that alone.
- Flags beat it, so a second file adds a later flag for each setting that has one.
- A kubelet will not start on the other policy's state, and a running one keeps rewriting its own.
  So a hook in its unit swaps the state between the stop and the start of one restart.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Final

import yaml

from ..cgroups.drivers.names import Names
from ..cgroups.drivers.values import most_millicores
from ..config.config import Config, Mode, config_of
from ..config.files import read_layers
from ..config.kubelet import Kubelet
from ..config.layers import merge_layers
from ..config.rancher import command_line_options
from ..kube.parse.fields import Field, Place
from ..systemd.unit_files import quote, read_service
from .node import DROP_IN, UNITS, Node
from .services import PROXY_SOCKET
from .steps import IN_TRANSIT, Edit, edits

Changes = Mapping[str, object]
"""By the names of KubeletConfiguration's fields."""

_OWN_FOLDER: Final = "/etc/kubernetes/corelet.conf.d"
_DROP_INS_SINCE: Final = 30
"""Before that they are alpha, and in 1.28 one resets every setting that it does not name."""
_NOTICE: Final = "# Written by `corelet node enable`. Remove it with `corelet node disable`.\n"
_FLAGS: Final = {
    "containerRuntimeEndpoint": "container-runtime-endpoint",
    "cpuManagerPolicy": "cpu-manager-policy",
    "kubeReserved": "kube-reserved",
    "reservedSystemCPUs": "reserved-cpus",
    "systemReserved": "system-reserved",
}
_SWAP_STATE: Final = (
    'if [ -e "$$1" ]; then ! grep -qs static "$$2" || mv "$$2" "$$3"; '
    'elif [ -e "$$3" ]; then mv "$$3" "$$2"; '
    'else grep -qs static "$$2" || rm -f "$$2"; fi'
)
"""With corelet's settings, a static state goes. Without them it returns, or any other goes."""


class OwnSettings:
    """A kubelet's settings as they would be without corelet's files."""

    def __init__(self, node: Node, kubelet: Kubelet) -> None:
        self._node = node
        self._layout = kubelet.layout
        self._unit = kubelet.unit
        self._folder = kubelet.flags.get("config-dir") or _OWN_FOLDER
        self._drop_in = f"{self._folder}/{DROP_IN}.conf"
        self._hook = f"{UNITS}/{kubelet.unit}.d/{DROP_IN}-state.conf"
        self._flags_file = f"{UNITS}/{kubelet.unit}.d/{DROP_IN}.conf"
        if program := self._layout.rancher:
            self._flags_file = f"/etc/rancher/{program}/config.yaml.d/{DROP_IN}.yaml"
        if node.read(self._flags_file) is not None:
            own = kubelet.configured_flags(without=DROP_IN)
            added = {name: own[name] for name in _FLAGS.values() if name in own}
            flags = {**kubelet.flags, **added}
            if self._folder == _OWN_FOLDER:
                flags.pop("config-dir", None)
            kubelet = replace(kubelet, flags=flags)
        self.kubelet = kubelet
        self._main = self._layers("config")
        ours = node.locate(self._folder).name, f"{DROP_IN}.conf"
        self._drop_ins = [
            layer
            for layer in self._layers("config-dir")
            if PurePosixPath(layer.place.source).parts[-2:] != ours
        ]
        self.fields = merge_layers([*self._main, *self._drop_ins], [], kubelet.overrides)

    @property
    def policy(self) -> str:
        return self.fields["cpuManagerPolicy"].text() or "none"

    @property
    def endpoint(self) -> str:
        """The path of the socket that it talks to."""
        named = self.kubelet.flags.get("container-runtime-endpoint")
        named = named or self.fields["containerRuntimeEndpoint"].text()
        return named.removeprefix("unix://") or self._layout.runtime

    @property
    def runtime(self) -> str:
        """The path of the runtime's own socket."""
        return self._layout.runtime if self.endpoint == PROXY_SOCKET else self.endpoint

    @property
    def is_changed(self) -> bool:
        return bool(self.removals())

    def config(self, own: Sequence[Field] = ()) -> Config:
        """Return what a daemon with these layers of its own would make of it."""
        mode = Field({"corelet": {"mode": Mode.KUBELET.value}}, Place("corelet node"), [])
        return config_of([*self._main, *own, *self._drop_ins, mode], [], self.kubelet.overrides)

    def obstacle(self, changes: Changes) -> str:
        """Return why corelet cannot make these changes last, if it cannot."""
        layout, flags = self._layout, self.kubelet.flags
        service = read_service(self._node.locate, self._unit, without=f"{DROP_IN}.conf")
        if not layout.takes_drop_ins:
            return f"a change by corelet would not last on {layout.name}"
        if flags.get("cpu-manager-policy-options"):
            return "no later file or flag can clear its flag --cpu-manager-policy-options"
        if service is None:
            return "no systemd service of the kubelet's was found"
        if not layout.rancher:
            return self._obstacle_in(service.command[0])
        if "config-dir" not in flags:
            return f"{layout.name} has a drop-in folder only from 1.32 on"
        if "containerRuntimeEndpoint" in changes:
            return f"{layout.name} chooses the runtime's socket itself"
        given = command_line_options(service.command)
        if self._flags(changes) and ("kubelet-arg" in given or "config" in given):
            return f"the flags in {self._unit} beat every file that corelet could add"
        return ""

    def _obstacle_in(self, program: str) -> str:
        if PurePosixPath(program).name != "kubelet":
            return f"{self._unit} does not run the kubelet directly"
        version = re.search(r"v1\.([0-9]{1,4})", self._node.system.version(program))
        if version and int(version[1]) < _DROP_INS_SINCE:
            return f"it is {version[0]}, and drop-ins are safe only from v1.{_DROP_INS_SINCE} on"
        return ""

    def advice(self, changes: Changes) -> str:
        if self._layout.rancher:
            lines = [f"{_FLAGS[name]}={self._flag_value(name, v)}" for name, v in changes.items()]
        else:
            lines = yaml.safe_dump(dict(changes)).splitlines()
        text = "\n".join([f"Set this {self._layout.settings_go}:", *(f"  {e}" for e in lines)])
        if flags := [f"--{_FLAGS[n]}" for n in changes if _FLAGS[n] in self.kubelet.flags]:
            text += f"\nThat has no effect while the kubelet has another {' or '.join(flags)}."
        if self.policy == "static":
            text += (
                "\nRemove its cpuManagerPolicyOptions too, and give them to corelet. Use a new "
                f"node for this, or remove {self.kubelet.state_path} while the kubelet is "
                "stopped: it will not start on policy none with either."
            )
        return text

    def preparations(self, changes: Changes) -> list[Edit]:
        """Return the files that change nothing by themselves, and that the others count on."""
        decisive = self._files(changes)[-1][0]
        words = map(quote, (decisive, self.kubelet.state_path, IN_TRANSIT))
        hook = f"ExecStartPre=-/bin/sh -c '{_SWAP_STATE}' sh {' '.join(words)}"
        files: list[tuple[str, str | None]] = [(self._hook, f"{_NOTICE}[Service]\n{hook}\n")]
        if self._folder == _OWN_FOLDER:  # The kubelet will not start without its folder.
            files.append((f"{_OWN_FOLDER}/README", _NOTICE))
        return edits(self._node, files)

    def additions(self, changes: Changes) -> list[Edit]:
        return edits(self._node, self._files(changes))

    def removals(self) -> list[Edit]:
        paths = [path for path, _ in reversed(self._files({"cpuManagerPolicy": "none"}))]
        return edits(self._node, [(path, None) for path in paths])

    def leftovers(self) -> list[Edit]:
        return edits(self._node, [(f"{_OWN_FOLDER}/README", None), (self._hook, None)])

    def _files(self, changes: Changes) -> list[tuple[str, str | None]]:
        """The file that decides the policy comes last."""
        document = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            **changes,
            "cpuManagerPolicyOptions": None,
        }
        files = [
            (self._flags_file, self._flags_text(self._flags(changes))),
            (self._drop_in, _NOTICE + yaml.safe_dump(document, sort_keys=False)),
        ]
        return files[::-1] if "cpu-manager-policy" in self.kubelet.flags else files

    def _flags(self, changes: Changes) -> list[str]:
        return [
            f"{_FLAGS[name]}={self._flag_value(name, value)}"
            for name, value in changes.items()
            if _FLAGS[name] in self.kubelet.flags
        ]

    def _flag_value(self, name: str, value: object) -> str:
        """A flag replaces the whole of a mapping, where a drop-in adds to it."""
        if not isinstance(value, dict):
            return str(value)
        return ",".join(f"{k}={v}" for k, v in {**self.fields[name].texts(), **value}.items())

    def _flags_text(self, flags: list[str]) -> str | None:
        if self._layout.rancher:
            return f"{_NOTICE}kubelet-arg+: {json.dumps(flags)}\n" if flags else None
        if self._folder == _OWN_FOLDER:
            flags = [f"config-dir={_OWN_FOLDER}", *flags]
        service = read_service(self._node.locate, self._unit, without=f"{DROP_IN}.conf")
        if not flags or service is None:
            return None
        command = " ".join([service.exec_start, *(quote(f"--{flag}") for flag in flags)])
        return (
            f"{_NOTICE}[Service]\n"
            "# --config-dir needs its folder.\n"
            f"ExecStartPre=-/bin/mkdir -p {quote(self._folder)}\n"
            f"ExecStart=\nExecStart={command}\n"
        )

    def _layers(self, flag: str) -> list[Field]:
        """The files of a kubelet that does not run may be gone, as after `kubeadm reset`."""
        path = self.kubelet.file(flag)
        gone = path is None or not (self.kubelet.running or os.path.lexists(path))
        return [] if path is None or gone else read_layers([path], [])


def requested_millicores(node: Node, cgroup_root: str) -> int:
    """Return no less than the pods request, going by the weights that the kubelet gave them."""
    return sum(_requests(node, cgroup_root))


def _requests(node: Node, cgroup_root: str) -> Iterator[int]:
    mount = node.locate("/sys/fs/cgroup")
    version_1 = (mount / "cpu").is_dir()
    for systemd in (True, False):
        names = Names(cgroup_root, systemd=systemd)
        kubepods = (mount / "cpu" if version_1 else mount) / names.kubepods.lstrip("/")
        # The Burstable tier's weight stands for all of its pods.
        for file in kubepods.glob("*/cpu.shares" if version_1 else "*/cpu.weight"):
            with suppress(OSError):  # The pod has gone.
                yield most_millicores(int(file.read_text()), 1 if version_1 else 2)
