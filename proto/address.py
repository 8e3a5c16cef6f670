"""Where the daemon listens, and how to tell gRPC."""

import os
from typing import Final
from urllib.parse import quote

DEFAULT_SOCKET: Final = "/run/corelet/corelet.sock"


def unix_target(path: str | os.PathLike[str]) -> str:
    """gRPC reads a target as a URI, so `%`, `?` and `#` in a path must be escaped."""
    return f"unix:{quote(os.fsencode(path))}"
