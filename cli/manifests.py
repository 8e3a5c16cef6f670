"""Reading the files of `plan` and `apply`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ..kube.documents import read_file
from ..kube.limits import MAX_FILE_BYTES
from ..kube.manifest import Object, read_manifest
from .output import warn


def read_objects(files: Sequence[Path]) -> list[Object]:
    """Read every file before anything is done, so that a slip in the last one changes nothing."""
    objects = []
    for file in files:
        if str(file) == "-":
            manifest = read_manifest(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "standard input")
        else:
            manifest = read_manifest(read_file(file), str(file))
        for warning in manifest.warnings:
            warn(warning)
        objects.extend(manifest.objects)
    return objects
