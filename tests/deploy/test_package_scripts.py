"""The package's scripts on a made-up root. dpkg runs them in tests/node/kubeadm/test_package.py."""

import re
import subprocess

import pytest

from corelet.install.undo_log import UNDO_LOG
from support.paths import REPOSITORY

UNIT = "/etc/systemd/system/corelet.service"


@pytest.mark.parametrize(
    ("action", "files", "command"),
    [
        ("remove", [UNIT], "node disable"),
        ("remove", [UNDO_LOG], "node disable"),  # A removal that was cut off has taken the unit.
        ("remove", [], ""),
        ("upgrade", [UNIT], ""),
    ],
)
def test_removal_hands_back_a_node_that_corelet_has_changed(tmp_path, action, files, command):
    program = "/opt/corelet/bin/corelet"
    for name in *files, program:
        (path := tmp_path / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text('#!/bin/sh\necho "$@"\n')
        path.chmod(0o755)
    script = re.sub(r"(?<= )/", "./", (REPOSITORY / "deploy/debian/prerm").read_text())
    said = subprocess.check_output(["sh", "-c", script, "prerm", action], cwd=tmp_path, text=True)
    assert said.strip() == command
