"""Putting a shim together."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from .core import Core
from .link import Link
from .nri import Plugin
from .proxy import Proxy
from .specs import Specs


def host_name() -> str:
    """Return the name that a kubelet gives its node unless told another."""
    return socket.gethostname().strip().lower()


@dataclass(frozen=True, kw_only=True)
class Options:
    socket: Path
    runtime: Path
    node_name: str = field(default_factory=host_name)
    kubeconfig: Path | None = None
    service_account: bool = False
    """Without a kubeconfig, reach the API server as the pod that this runs in."""
    on_daemon_down: str | None = None
    """None follows the daemon's configuration."""
    on_daemon_down_at_first: str = "closed"
    """What that is taken to say until the daemon has been seen."""
    period: float = 30.0
    """Seconds between the synchronisations that nothing has asked for."""


async def run_plugin(options: Options, on_ready: Callable[[], None]) -> NoReturn:
    plugin = Plugin(_core(options), options.runtime)
    on_ready()
    await plugin.run()


async def run_proxy(options: Options, listen: Path, on_ready: Callable[[], None]) -> NoReturn:
    _keep_freed_memory()
    await Proxy(_core(options), options.runtime).run(listen, on_ready)


def _keep_freed_memory() -> None:
    """Stop glibc from giving each large message's pages back, only to fault them in for the next.

    Once it has freed a block of some size, it keeps up to twice as much: see mallopt(3).
    """
    bytes(8 << 20)


def _core(options: Options) -> Core:
    link = Link(options.socket, options.period)
    api_server = backstop = None
    if options.kubeconfig or options.service_account:
        from .apiserver import ApiServer  # lightkube takes longer to import than all the rest.
        from .backstop import Backstop

        api_server = ApiServer(options.kubeconfig, options.node_name)
        backstop = Backstop(options.kubeconfig, link)
    link.settings.on_daemon_down = options.on_daemon_down_at_first
    return Core(link, Specs(link, options.node_name, api_server, backstop), options.on_daemon_down)
