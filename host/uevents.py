"""The kernel's announcements that CPUs or memory have come or gone."""

import errno
import select
import time
from collections.abc import Iterator
from typing import Any, Final

QUIET_SECONDS: Final = 0.2
"""Switching SMT moves one CPU at a time. Waiting for the last spares pods a second move."""
LONGEST_BURST_SECONDS: Final = 2.0

_SUBSYSTEMS: Final = ("cpu", "memory")
_LARGEST_EVENT: Final = 16384


def open_uevents() -> Any:
    """Return a pyroute2 socket, for use by this thread only."""
    # The import takes longer than the rest of start-up's work.
    from pyroute2.netlink.uevent import MONITOR_GROUP_KERNEL, UeventSocket

    socket = UeventSocket()
    socket.bind(groups=MONITOR_GROUP_KERNEL)
    return socket


def hotplug_bursts(socket: Any) -> Iterator[None]:
    """Yield after each burst of hotplug events. They are only a cue to read sysfs."""
    while True:
        _await_hotplug(socket, None)
        limit = time.monotonic() + LONGEST_BURST_SECONDS
        while _await_hotplug(socket, min(limit, time.monotonic() + QUIET_SECONDS)):
            pass
        yield


def _await_hotplug(socket: Any, deadline: float | None) -> bool:
    poller = select.poll()
    poller.register(socket.fileno(), select.POLLIN)
    while deadline is None or time.monotonic() < deadline:
        timeout_ms = None if deadline is None else max(0, 1000 * (deadline - time.monotonic()))
        if poller.poll(timeout_ms) and _receive_hotplug(socket):
            return True
    return False


def _receive_hotplug(socket: Any) -> bool:
    try:
        events = list(socket.marshal.parse(socket.recv(_LARGEST_EVENT)))
    except (BlockingIOError, UnicodeDecodeError):  # A network device's name can be any bytes.
        return False
    except OSError as error:
        if error.errno != errno.ENOBUFS:
            raise
        return True  # Events were dropped, and may have been about anything.
    return any(event.get("SUBSYSTEM") in _SUBSYSTEMS for event in events)
