"""Inside the test node: timing how long the runtime waits for each answer of the NRI plugin."""

import select
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from corelet.proto.nri import nri_pb2 as nri
from corelet.proto.nri import ttrpc_pb2
from corelet.shim.ttrpc import Kind, Parser
from guest.node_services import NRI_SOCKET
from guest.units import systemctl

TAP = Path("/run/nri-tap.sock")
SHIM_SETTINGS = Path("/etc/corelet/shim.env")
_STATE_CHANGES = {
    nri.EVENT_RUN_POD_SANDBOX: "RunPodSandbox",
    nri.EVENT_POST_START_CONTAINER: "PostStartContainer",
}
"""An older runtime sends these through one method."""


class Wait(NamedTuple):
    request: bytes
    """It is decoded later, since that would add to the time."""
    seconds: float


def seconds_by_method(waits: Iterable[Wait]) -> dict[str, float]:
    sums = defaultdict[str, float](float)
    for wait in waits:
        [body] = (each.body for each in Parser().feed(wait.request) if each.kind is Kind.REQUEST)
        request = ttrpc_pb2.Request.FromString(body)
        method = request.method
        if method == "StateChange":
            event = nri.StateChangeEvent.FromString(request.payload).event
            method = _STATE_CHANGES.get(event, method)
        sums[method] += wait.seconds
    return dict(sums)


@contextmanager
def tapped_plugin() -> Iterator[list[Wait]]:
    """Restart the plugin behind a relay, and yield a list that gains each wait."""
    waits: list[Wait] = []
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(TAP))
        try:
            listener.listen()
            threading.Thread(target=_accept, args=(listener, waits), daemon=True).start()
            SHIM_SETTINGS.write_text(f"FLAGS=--runtime {TAP}\n")
            systemctl("restart", "corelet-nri")
            yield waits
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            TAP.unlink()
            SHIM_SETTINGS.unlink(missing_ok=True)


def _accept(listener: socket.socket, waits: list[Wait]) -> None:
    """The plugin connects again whenever it wants a new listing."""
    with suppress(OSError):  # The listener has been shut down.
        while True:
            with listener.accept()[0] as plugin, socket.socket(socket.AF_UNIX) as runtime:
                runtime.connect(str(NRI_SOCKET))
                with suppress(ConnectionError):
                    _relay(runtime, plugin, waits)


def _relay(runtime: socket.socket, plugin: socket.socket, waits: list[Wait]) -> None:
    """The runtime makes one call at a time."""
    request, asked = b"", 0.0
    while True:
        source = select.select([runtime, plugin], [], [])[0][0]
        if not (data := source.recv(1 << 16)):
            return
        if source is runtime:
            asked = asked if request else time.monotonic()
            request += data
        elif request:
            waits.append(Wait(request, time.monotonic() - asked))
            request = b""
        (plugin if source is runtime else runtime).sendall(data)
