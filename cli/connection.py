"""Reaching the daemon."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc

from ..proto.client import Client, CoreletError
from .output import BAD_INPUT, DAEMON_FAILED, REFUSED, Failure

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: BAD_INPUT,
    grpc.StatusCode.FAILED_PRECONDITION: REFUSED,
}


@contextmanager
def connect(socket: Path) -> Iterator[Client]:
    with Client(socket) as client:
        try:
            yield client
        except CoreletError as error:
            raise Failure(str(error), _STATUSES.get(error.code, DAEMON_FAILED)) from None
