"""NRI's bytes: ttrpc messages inside the frames of a multiplexer. No I/O.

One socket carries two byte streams. Each frame names its stream and holds any part of it, so a
message may span frames and a frame may hold several messages.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Final, NamedTuple

_FRAME = struct.Struct(">II")  # Connection, length.
_HEADER = struct.Struct(">IIBB")  # Length, stream, kind, flags.

MAX_BODY: Final = 4 << 20
_MAX_FRAME: Final = _HEADER.size + MAX_BODY
_RUNTIME_BUFFER: Final = 4096


class Connection(IntEnum):
    PLUGIN = 1
    """The runtime calls the plugin."""
    RUNTIME = 2
    """The plugin calls the runtime."""


class Kind(IntEnum):
    REQUEST = 1
    RESPONSE = 2


class Message(NamedTuple):
    connection: Connection
    stream: int
    kind: Kind
    body: bytes


class ProtocolError(Exception):
    """The peer's bytes make no sense, so nothing after them can be trusted."""


def encode(message: Message) -> bytes:
    data = _HEADER.pack(len(message.body), message.stream, message.kind, 0) + message.body
    # The runtime fails on a message's first frame if that overflows its buffer, and hangs up when
    # many frames are waiting. So the rest goes in one more.
    parts = data[:_RUNTIME_BUFFER], data[_RUNTIME_BUFFER:]
    return b"".join(_FRAME.pack(message.connection, len(part)) + part for part in parts if part)


class Parser:
    """Turns a socket's bytes into messages. A length is checked before anything is kept for it."""

    def __init__(self) -> None:
        self._unframed = bytearray()
        self._streams = {connection: bytearray() for connection in Connection}

    def feed(self, data: bytes) -> Iterator[Message]:
        self._unframed += data
        for number, payload in self._frames():
            if number in self._streams:
                connection = Connection(number)
                self._streams[connection] += payload
                yield from self._messages(connection)

    def _frames(self) -> Iterator[tuple[int, bytes]]:
        while len(self._unframed) >= _FRAME.size:
            number, length = _FRAME.unpack_from(self._unframed)
            if length > _MAX_FRAME:
                raise ProtocolError(f"a frame of {length} bytes is over the limit of {_MAX_FRAME}")
            if len(self._unframed) < _FRAME.size + length:
                return
            yield number, _take(self._unframed, _FRAME.size, length)

    def _messages(self, connection: Connection) -> Iterator[Message]:
        buffer = self._streams[connection]
        while len(buffer) >= _HEADER.size:
            length, stream, kind, _ = _HEADER.unpack_from(buffer)
            if length > MAX_BODY:
                raise ProtocolError(f"a message of {length} bytes is over the limit of {MAX_BODY}")
            if kind not in (Kind.REQUEST, Kind.RESPONSE):
                raise ProtocolError(f"message type {kind} is neither a request nor a response")
            if len(buffer) < _HEADER.size + length:
                return
            yield Message(connection, stream, Kind(kind), _take(buffer, _HEADER.size, length))


def _take(buffer: bytearray, header: int, length: int) -> bytes:
    body = bytes(buffer[header : header + length])
    del buffer[: header + length]
    return body
