"""Where the daemon listens, and how to tell gRPC."""

import os
import re
from typing import Final
from urllib.parse import quote

DEFAULT_SOCKET: Final = "/run/corelet/corelet.sock"


def unix_target(path: str | os.PathLike[str]) -> str:
    """gRPC reads a target as a URI, where `%`, `?`, `#` and a leading `//` have meanings."""
    return "unix:" + re.sub("^/+", "/", quote(os.fsencode(path)))
