"""Making sure that one daemon alone has a state folder or a socket."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc

from ..kube.errors import InputError
from ..proto.address import unix_target
from ..state.folder import Folder

_MAX_SOCKET_PATH = 107  # sockaddr_un holds 108 bytes.


class StartupError(Exception):
    """The daemon cannot start, though its input is sound."""


@contextmanager
def sole_folder(path: Path) -> Iterator[Folder]:
    folder, what = Folder(path), f"the state folder {path}"
    with ExitStack() as stack:
        with _failing_as(f"cannot use {what}"), _unless_taken(what):
            stack.enter_context(folder.held())
        yield folder


@contextmanager
def sole_socket(path: Path) -> Iterator[None]:
    """gRPC binds over a live socket without a word, so the path is claimed first."""
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise InputError(f"{path}: a socket's path can have at most {_MAX_SOCKET_PATH} bytes")
    with _failing_as(f"cannot use the socket {path}"):
        if path.exists() and not path.is_socket():
            raise InputError(f"{path}: it exists, and is not a socket")
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(f"{path}.lock", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with _locked(descriptor, f"the socket {path}"):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            if probe.connect_ex(os.fspath(path)) == 0:
                raise StartupError(f"another program is listening on {path}")
        yield


def listen(server: grpc.Server, path: Path) -> None:
    """Bind a socket that only this user can use: its mode is the whole of access control."""
    umask = os.umask(0o177)
    try:
        server.add_insecure_port(unix_target(path))
    except RuntimeError:
        raise StartupError(f"cannot listen on {path}") from None
    finally:
        os.umask(umask)


@contextmanager
def _locked(descriptor: int, what: str) -> Iterator[None]:
    try:
        with _unless_taken(what):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _unless_taken(what: str) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise StartupError(f"{what} is in use. Is corelet already running?") from None


@contextmanager
def _failing_as(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"{failure}: {error.strerror}") from None
