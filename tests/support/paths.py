"""Where the tests' inputs are, and what happens when one is missing."""

import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
DATA = REPOSITORY / "tests" / "data"
KUBELET = DATA / "kubelet"
EXAMPLES = REPOSITORY / "examples"


def unavailable(why):
    """Skip a test that this machine cannot run. CI can run them all, so there it is a failure."""
    if os.environ.get("CI"):
        pytest.fail(f"CI may not skip this test: {why}")
    pytest.skip(why)


def public_data(name):
    """Return a path in ../shared/data, whose files have other licences and are read in place."""
    path = REPOSITORY.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"../shared/data/{name} is absent: it is not distributed with corelet")
    return path
