"""The one door to systemd: a blocking D-Bus call with a deadline."""

import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Final

from jeepney import (
    DBusAddress,
    HeaderFields,
    Message,
    MessageFlag,
    MessageType,
    Parser,
    new_method_call,
)
from jeepney.bus_messages import message_bus

SYSTEM_BUS: Final = "/run/dbus/system_bus_socket"
PRIVATE_SOCKET: Final = "/run/systemd/private"

TIMEOUT: Final = "org.freedesktop.DBus.Error.Timeout"
DISCONNECTED: Final = "org.freedesktop.DBus.Error.Disconnected"
NO_SERVER: Final = "org.freedesktop.DBus.Error.NoServer"


class BusError(Exception):
    """A call failed. `name` is the D-Bus error name, whether the peer or this side raised it."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True, slots=True)
class Call:
    path: str
    interface: str
    member: str
    signature: str = ""
    body: tuple[object, ...] = ()


class Bus:
    """Connects when first used, and again after a connection is lost.

    The system bus is preferred. systemd's own socket serves root while there is no bus.
    """

    def __init__(self, system_bus: str = SYSTEM_BUS, private_socket: str = PRIVATE_SOCKET) -> None:
        self._system_bus = system_bus
        self._private_socket = private_socket
        self._link: _Link | None = None

    def call(self, call: Call, timeout: float) -> Sequence[Any]:
        """Return the body of systemd's reply, or raise BusError."""
        deadline = time.monotonic() + timeout
        address = DBusAddress(call.path, "org.freedesktop.systemd1", call.interface)
        message = new_method_call(address, call.member, call.signature or None, call.body)
        # While systemd re-executes, a refusal can be retried; an attempt to activate it only hangs.
        message.header.flags |= MessageFlag.no_auto_start
        try:
            link = self._link = self._link or self._connect(deadline)
            reply = link.exchange(message, deadline)
        except TimeoutError:
            # The connection stays, so that later calls cannot overtake this one.
            raise BusError(TIMEOUT, f"no answer to {call.member} in {timeout:.3g} s") from None
        except OSError as error:
            self.close()
            raise BusError(DISCONNECTED, f"the D-Bus connection was lost: {error}") from error
        if link.path == self._private_socket:
            self.close()  # systemd queues every signal for each direct client, wanted or not.
        if reply.header.message_type is MessageType.error:
            name = reply.header.fields[HeaderFields.error_name]
            raise BusError(name, str(reply.body[0]) if reply.body else name)
        body: Sequence[Any] = reply.body
        return body

    def close(self) -> None:
        if self._link:
            self._link.close()
            self._link = None

    def _connect(self, deadline: float) -> "_Link":
        causes = []
        for path in (self._system_bus, self._private_socket):
            link = _Link(path)
            try:
                link.open(deadline)
                if path == self._system_bus:
                    link.exchange(message_bus.Hello(), deadline)
            except OSError as error:
                link.close()
                if isinstance(error, TimeoutError):
                    raise
                causes.append(f"{path}: {error.strerror or error}")
            else:
                return link
        raise BusError(NO_SERVER, f"systemd cannot be reached ({'; '.join(causes)})")


class _Link:
    """One connection. jeepney's own has no deadline on sending or on Hello, and needs a bus."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._socket = socket.socket(socket.AF_UNIX)
        self._parser = Parser()
        self._serials = count(1)

    def open(self, deadline: float) -> None:
        self._until(deadline).connect(self.path)
        # BEGIN goes ahead of the answer, as sd-bus sends it. A direct connection can stall if
        # BEGIN and the first message reach systemd in one read.
        user = str(os.geteuid()).encode().hex()
        self._send(f"\0AUTH EXTERNAL {user}\r\nBEGIN\r\n".encode(), deadline)
        received = b""
        while b"\r\n" not in received:
            received += self._receive(deadline)
        answer, _, rest = received.partition(b"\r\n")
        if not answer.startswith(b"OK "):
            raise ConnectionRefusedError("authentication was refused")
        self._parser.add_data(rest)

    def exchange(self, message: Message, deadline: float) -> Message:
        """Send a call and return its reply, skipping signals and replies that came too late."""
        serial = next(self._serials)
        self._send(message.serialise(serial=serial), deadline)
        while True:
            received = self._parser.get_next_message()
            if received is None:
                self._parser.add_data(self._receive(deadline))
            elif received.header.fields.get(HeaderFields.reply_serial) == serial:
                return received

    def close(self) -> None:
        self._socket.close()

    def _send(self, data: bytes, deadline: float) -> None:
        connection = self._until(deadline)
        try:
            connection.sendall(data)
        except TimeoutError:
            raise ConnectionAbortedError("the peer has stopped reading") from None

    def _receive(self, deadline: float) -> bytes:
        if data := self._until(deadline).recv(65536):
            return data
        raise ConnectionResetError("the peer closed it")

    def _until(self, deadline: float) -> socket.socket:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(left)
        return self._socket
