"""Things that are slow to make, kept outside the checkout under a digest of their recipe."""

import fcntl
import hashlib
import os
import shutil
import sys
from pathlib import Path

VERSIONS_KEPT = 3


def cache_folder():
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "corelet"


def entry(name, recipe):
    """Return where `cached` keeps the result of this recipe, whether or not it is there."""
    return cache_folder() / name / hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]


def is_complete(folder):
    return folder.with_suffix(".complete").exists()


def cached(name, recipe, build):
    """Return the folder that `build(folder)` filled for this recipe, calling it only if need be."""
    folder = entry(name, recipe)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_complete(folder):
            print(f"Building {name} in {folder}", file=sys.stderr, flush=True)
            # Built in place and marked afterwards: installed programs may not survive a rename.
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
        folder.with_suffix(".complete").touch()
        _drop_least_recently_used(folder.parent)
    return folder


def _drop_least_recently_used(versions):
    marks = sorted(versions.glob("*.complete"), key=lambda mark: mark.stat().st_mtime)
    for mark in marks[:-VERSIONS_KEPT]:
        mark.unlink()
        shutil.rmtree(mark.with_suffix(""))
