"""A real daemon and a real shim, between mocks of the kubelet, the runtime and the API server."""

import json
import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from corelet.kube.encode import pod_to_object
from corelet.proto.nri import nri_pb2 as nri
from corelet.shim.main import ShimOptions, run_plugin, run_proxy
from support.daemon import daemon_in_folder
from support.fakes.apiserver import mock_api_server
from support.fakes.kubelet import Kubelet
from support.fakes.runtime import Runtime
from support.loops import in_background
from support.waiting import wait_until

NODE = "node-1"


def clean_environment(**variables):
    """For a shim in a process of its own, which must find no cluster that this machine is in."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("KUBE", "NODE_NAME"))}
    return inherited | variables


def kubelet_mode(daemon, **settings):
    folder = daemon.socket.parent
    own = {"mode": "kubelet", "kubeletPodResourcesSocket": f"{folder}/kubelet.sock", **settings}
    return {"reservedSystemCPUs": "0", "staticPodPath": f"{folder}/static", "corelet": own}


@contextmanager
def kubelet_mode_daemon():
    with daemon_in_folder() as daemon:
        daemon.configure(kubelet_mode(daemon))
        yield daemon.start()


class Node:
    def __init__(self, shim, daemon, folder, stack, **nri_options):
        self.shim, self.daemon, self.folder = shim, daemon, folder
        self.static_pods = daemon.socket.parent / "static"
        self.kubelet_socket = daemon.socket.parent / "kubelet.sock"
        self.static_pods.mkdir()
        stack.callback(shutil.rmtree, self.static_pods)
        self.runtime = Runtime(folder, **nri_options)
        stack.callback(self.runtime.stop)
        self.api = stack.enter_context(mock_api_server(folder / "kubeconfig"))
        self.direct = Kubelet(self.runtime.socket, self.runtime)
        """A kubelet whose calls pass no proxy."""
        self.kubelet = Kubelet(folder / "proxy.sock", self.runtime) if self.proxied else self.direct
        self._shim = stack.enter_context(ExitStack())

    @property
    def proxied(self):
        return self.shim == "cri-proxy"

    def start_shim(self, *, api_server=False, **options):
        options = ShimOptions(
            socket=self.daemon.socket,
            runtime=self.runtime.socket if self.proxied else self.runtime.nri_socket,
            node_name=NODE,
            kubeconfig=self.folder / "kubeconfig" if api_server else None,
            **options,
        )
        main = partial(run_plugin, options)
        if self.proxied:
            main = partial(run_proxy, options, self.folder / "proxy.sock")
        self._shim.enter_context(in_background(main))
        if not self.proxied:
            wait_until(lambda: self.runtime.nri.connected, "the plugin to register")
        if api_server and self.api.answering.is_set():
            wait_until(lambda: self.api.watches, "the watch of pods")
        return self

    def stop_shim(self):
        self._shim.close()
        self.api.watches.clear()
        wait_until(lambda: not self.runtime.nri.connected, "the plugin to go")

    def run(self, pod):
        """Start a pod that the API server knows, and return its containers by name."""
        self.api.put(pod_to_object(pod))
        return self.kubelet.run(pod)

    def corrected(self, *containers):
        """Return each one's cpuset and quota, after an event whose answer can carry updates."""
        if not self.proxied:
            reply = self.runtime.nri.event("StopContainer")
            self.runtime.nri_update(nri.ContainerUpdates.FromString(reply or b"").update)
        return [(each.cpus, each.quota) for each in containers]

    def restart_runtime(self):
        self.runtime.stop()
        self.runtime.start()
        wait_until(lambda: self.proxied or self.runtime.nri.connected, "the plugin to return")

    def add_static_pod(self, file, manifest):
        (self.static_pods / file).write_text(json.dumps(manifest))

    def cpus(self):
        return self.daemon.cpus()

    def pool(self):
        return self.daemon.client.status().default_cpu_set

    def last_call_number(self):
        return self.daemon.client.status().shim_contact.last_call_number

    def conflicts(self):
        return sorted({conflict.name for conflict in self.daemon.client.status().conflicts})

    def inferred(self):
        return sorted(pod.name for pod in self.daemon.client.list_pods() if pod.inferred)


@contextmanager
def mock_node(shim, daemon, **nri_options):
    """Yield a node whose shim has not been started. The daemon is left running, and empty."""
    try:
        with tempfile.TemporaryDirectory(prefix="corelet-") as folder, ExitStack() as stack:
            yield Node(shim, daemon, Path(folder), stack, **nri_options)
    finally:
        if daemon.process.poll() is not None:
            daemon.start()
        for _ in ("dormant", "forgotten"):
            daemon.client.synchronize([], [])
