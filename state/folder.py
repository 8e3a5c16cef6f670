"""The one door to the state folder. Each method is one step that can fail, or be cut short."""

import os
from contextlib import suppress
from pathlib import Path


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def create(self, name: str) -> int:
        """Return a descriptor of a new or emptied file."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        return os.open(self.path / name, flags, 0o600)

    def write(self, descriptor: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]

    def sync(self, descriptor: int) -> None:
        os.fsync(descriptor)

    def close(self, descriptor: int) -> None:
        os.close(descriptor)

    def rename(self, old: str, new: str) -> None:
        (self.path / old).replace(self.path / new)

    def link(self, old: str, new: str) -> None:
        os.link(self.path / old, self.path / new)

    def unlink(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def sync_names(self) -> None:
        """Make renames, links and unlinks durable."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_durably(folder: Folder, name: str, data: bytes, *, keep_as: str | None = None) -> None:
    """After a crash at any point, `name` holds all of the old bytes or all of the new."""
    draft = f"{name}.new"
    descriptor = folder.create(draft)
    try:
        folder.write(descriptor, data)
        folder.sync(descriptor)
    finally:
        folder.close(descriptor)
    if keep_as is not None:
        folder.unlink(keep_as)
        # There may be no old file, and some file systems have no hard links.
        with suppress(FileNotFoundError, PermissionError):
            folder.link(name, keep_as)
    folder.rename(draft, name)
    folder.sync_names()
