"""What runs on a made-up node: a `corelet.install.system.System`. tests/node has the real thing.

A unit's hooks really run, below the root. The kubelet refuses to start where a real one does.
"""

import json
import os
import shlex
import subprocess
import tomllib

from corelet.config.files import read_layers
from corelet.config.kubelet import find_kubelet
from corelet.config.layers import merge_layers
from corelet.install.node import Node
from corelet.install.system import RuntimeStatus, StepError
from corelet.proto.v1 import resource_manager_pb2 as api
from corelet.state.kubelet import kubelet_keys
from corelet.systemd.unit_files import read_service

KUBELET_STATE = "/var/lib/kubelet/cpu_manager_state"
OWN_STATE = "/var/lib/corelet/cpu_manager_state"
UNITS = "/etc/systemd/system"
PINNED = {"6f1a2b3c-0000-4000-8000-000000000001": {"main": "1,5"}}


class CutOff(BaseException):
    """The process that switches the node is killed."""


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class Services:
    def __init__(self, root, distribution):
        self.distribution, self.tree = distribution, distribution.write(root, running=False)
        self.said = []
        self.node = Node(root, self, self.said.append, 1, Clock())
        self.status = RuntimeStatus("containerd", "v2.1.4", {"c1": "default/a/main"}, {})
        self.active, self.restarts, self.resets, self.listings = set(), [], 0, 0
        self.broken = lambda unit: False
        self.settings = None
        """The running kubelet's."""
        self.kubelet_version = "v1.34.3"
        self.nri = True
        self.tree.write("/run/systemd/system/.keep", "")
        self.tree.write("/usr/lib/systemd/system/containerd.service", "ExecStart=/bin/containerd")

    def boot(self, policy="none"):
        if policy == "static":
            self.tree.write(KUBELET_STATE, kubelet_keys("static", "0,2-4,6-7", PINNED))
        self.reload()
        self.restart(self.distribution.unit)
        assert self.policy == policy
        self.restarts.clear()
        return self

    @property
    def policy(self):
        """None while the kubelet is stopped."""
        return self.settings and (self.settings["cpuManagerPolicy"].text() or "none")

    def state(self, path):
        return json.loads(self.node.read(path) or "{}")

    def files(self):
        """Return all but corelet's configuration and state, which outlive it."""
        tops = [self.node.root / top for top in ("etc", "run", "var/lib")]
        found = {
            f"/{path.relative_to(self.node.root)}": path.is_file() and path.read_text()
            for top in tops
            for path in top.rglob("*")
            if not path.is_dir() or "corelet" in path.name
        }
        kept = ("/etc/corelet", "/etc/corelet/config.yaml", "/var/lib/corelet", OWN_STATE)
        return {path: text for path, text in found.items() if path not in kept}

    def is_active(self, unit):
        return unit in self.active

    def restart(self, unit):
        self.restarts.append(unit)
        self.stop(unit)
        if unit == self.distribution.unit:
            self._start_kubelet()
            return
        if self.broken(unit) or not read_service(self.node.locate, unit):
            return
        self.active.add(unit)
        if unit == "containerd.service":
            files = sorted(self.node.locate("/etc/containerd").rglob("*.toml"))
            tables = [tomllib.loads(each.read_text()).get("plugins", {}) for each in files]
            self.nri = any(
                not t["disable"] for each in tables for n, t in each.items() if "nri" in n
            )
        if unit == "corelet.service" and not self.node.read(OWN_STATE):
            self.tree.write(OWN_STATE, kubelet_keys("static", "0-7", {}))

    def stop(self, unit):
        self.active.discard(unit)
        if unit == self.distribution.unit:
            self.distribution.stop(self.tree)
            self.settings = None

    def reload(self):
        """systemd goes by the files as they were now."""
        unit = self.distribution.unit
        self._service = read_service(self.node.locate, unit)
        drop_ins = sorted(self.node.locate(f"{UNITS}/{unit}.d").glob("*.conf"))
        lines = [line for each in drop_ins for line in each.read_text().splitlines()]
        self._hooks = [each.partition("=-")[2] for each in lines if each.startswith("ExecStartPre")]

    def log(self, unit):
        return f"the log of {unit}"

    def version(self, program):
        return f"Kubernetes {self.kubelet_version}\n"

    def listens(self, path):
        return self.nri if path.endswith("nri.sock") else self.settings is not None

    def runtime(self, path):
        return self.status if path == self.distribution.runtime else None

    def daemon(self):
        if "corelet.service" not in self.active:
            return None
        heard = "corelet-cri-proxy.service" in self.active
        self.listings += heard or (self.nri and "corelet-nri.service" in self.active)
        return api.GetStatusResponse(shim_contact={"last_listing_unix_seconds": self.listings})

    def reset(self, flags):
        if "corelet.service" in self.active:
            raise StepError("a daemon is using its folder")
        self.resets += 1

    def _start_kubelet(self):
        for hook in self._hooks:
            program, *words = shlex.split(hook.replace("$$", "$"))
            below = [self.node.locate(word) if word.startswith("/") else word for word in words]
            subprocess.run([program, *below], check=False)
        command = self._service.command if self._service else self.distribution.command.split()
        if command[0].endswith("rke2"):
            flags = find_kubelet(self.node.root).flags
            command = ["kubelet", *(f"--{name}={value}" for name, value in flags.items())]
        self.distribution.start(self.tree, command)
        kubelet = find_kubelet(self.node.root)
        if all(map(os.path.exists, kubelet.config_files)):
            layers = read_layers(kubelet.config_files, [])
            self.settings = merge_layers(layers, [], kubelet.overrides)
        if self.settings is None or self._kubelet_refuses():
            self.stop(self.distribution.unit)
            return
        self.active.add(self.distribution.unit)
        if not self.state(KUBELET_STATE):
            self.tree.write(KUBELET_STATE, {"policyName": self.policy})

    def _kubelet_refuses(self):
        settings = self.settings
        cgroups = settings["kubeReservedCgroup"].given or settings["systemReservedCgroup"].given
        return (
            self.broken(self.distribution.unit)
            or self.state(KUBELET_STATE).get("policyName", self.policy) != self.policy
            or (self.policy == "none" and settings["cpuManagerPolicyOptions"].mapping())
            or (cgroups and settings["reservedSystemCPUs"].given)
        )
