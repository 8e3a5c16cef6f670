"""The one door to the state folder. Each method is one step that can fail, or be cut short."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Final

# Paths stay strings in a save, where making Path objects would cost as much as encoding does.
# ruff: noqa: PTH105, PTH108

MAX_STATE_BYTES: Final = 64 << 20
TOO_LARGE: Final = f"it is larger than the limit of {MAX_STATE_BYTES >> 20} MiB"

# A folder cannot be linked, and some file systems link nothing.
_UNLINKABLE = (errno.EPERM, errno.EOPNOTSUPP)
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_HANDLE_ONLY = os.O_PATH | os.O_NOFOLLOW


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None
        self._unlinked = ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make the folder if it is missing, and lock it, or raise BlockingIOError."""
        self._lock = self._make_and_lock()
        try:
            yield
        finally:
            lock, self._lock = self._lock, None
            os.close(lock)
            self.reclaim()

    def read(self, name: str) -> bytes:
        # Without O_NONBLOCK, opening a pipe would wait for a writer.
        descriptor = os.open(self._at(name), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            if status.st_size > MAX_STATE_BYTES:
                raise OSError(errno.EFBIG, TOO_LARGE)
            with open(descriptor, "rb", buffering=0, closefd=False) as file:
                return file.read()
        finally:
            os.close(descriptor)

    def create(self, name: str) -> int:
        """Return a descriptor of a new file, in place of any that had the name."""
        if self._lock is not None and not self._is_at_path(self._lock):
            # The folder was deleted or moved while it was held.
            old, self._lock = self._lock, self._make_and_lock()
            os.close(old)
        self.reclaim()
        try:
            return os.open(self._at(name), _NEW_FILE, 0o600)
        except FileExistsError:
            os.unlink(self._at(name))
            return os.open(self._at(name), _NEW_FILE, 0o600)

    def write(self, descriptor: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]

    def sync(self, descriptor: int) -> None:
        os.fsync(descriptor)

    def close(self, descriptor: int) -> None:
        os.close(descriptor)

    def rename(self, old: str, new: str) -> None:
        os.replace(self._at(old), self._at(new))

    def link(self, old: str, new: str) -> None:
        os.link(self._at(old), self._at(new), follow_symlinks=False)

    def unlink(self, name: str) -> None:
        """In a held folder, the file's blocks are freed only by `reclaim`, or the next save."""
        with suppress(FileNotFoundError):
            if self._lock is not None:
                self._unlinked.callback(os.close, os.open(self._at(name), _HANDLE_ONLY))
            os.unlink(self._at(name))

    def reclaim(self) -> None:
        """Free what has been unlinked. It takes time, and no reply need wait for it."""
        self._unlinked.close()

    def sync_names(self) -> None:
        """Make renames, links and unlinks durable."""
        _sync_folder(self.path)

    def _at(self, name: str) -> str:
        return f"{self.path}/{name}"

    def _make_and_lock(self) -> int:
        missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in missing:  # Or a power cut could take the folder, and every save with it.
            _sync_folder(path.parent)
        with ExitStack() as on_failure:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            on_failure.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            on_failure.pop_all()
        return descriptor

    def _is_at_path(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), self.path.stat())
        except FileNotFoundError:
            return False


def replace_durably(folder: Folder, name: str, data: bytes, *, keep_as: str | None = None) -> None:
    """After a crash at any point, `name` holds all of the old bytes or all of the new."""
    draft = f"{name}.new"
    descriptor = folder.create(draft)
    try:
        try:
            folder.write(descriptor, data)
            folder.sync(descriptor)
        finally:
            folder.close(descriptor)
        if keep_as is not None:
            _keep(folder, name, keep_as)
        folder.rename(draft, name)
    except OSError:
        with suppress(OSError):
            folder.unlink(draft)
        raise
    folder.sync_names()


def _keep(folder: Folder, name: str, keep_as: str) -> None:
    with suppress(FileNotFoundError, IsADirectoryError):  # Nothing to keep, or nowhere to keep it.
        folder.unlink(keep_as)
        try:
            folder.link(name, keep_as)
        except OSError as error:
            if error.errno not in _UNLINKABLE:
                raise
            folder.rename(name, keep_as)


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
