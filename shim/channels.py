"""gRPC channels to the other programs on this node."""

from pathlib import Path
from typing import Final

import grpc

from ..proto.address import unix_target

# The kubelet and the runtime enforce their own limits. An error's text counts as metadata.
NO_LIMITS: Final = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_metadata_size", 16 << 20),
    ("grpc.absolute_max_metadata_size", 16 << 20),
)

_OPTIONS: Final = (
    *NO_LIMITS,
    ("grpc.default_authority", "localhost"),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # Dialling a Unix socket costs nothing, and by default the pauses would grow to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
)


def open_channel(socket: Path) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(unix_target(socket), _OPTIONS)


def unary(
    channel: grpc.aio.Channel, method: str
) -> "grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]":
    """Return a method that takes and gives bytes."""
    return channel.unary_unary(method)
