"""sd_notify(3): telling the service manager how this process is doing."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress


class Notifier:
    """Does nothing unless systemd started this process with `Type=notify`."""

    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        address = environment.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        microseconds = environment.get("WATCHDOG_USEC", "")
        self.watchdog_timeout = int(microseconds) / 1e6 if microseconds.isdecimal() else None

    def send(self, message: str) -> None:
        if self._address:
            # A manager that is busy or restarting must not hold up the sender.
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, suppress(OSError):
                manager.settimeout(1)
                manager.sendto(message.encode(), self._address)
