"""The error that every operation on a cgroup raises."""


class CgroupError(Exception):
    """A cgroup could not be read or changed. The message names the path, value and cause."""

    def __init__(self, message: str, *, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno
