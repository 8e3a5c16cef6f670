"""The commands that the manual prints with their output, run as printed."""

import re
import shlex

import pytest

from support.cli import invoke
from support.paths import REPOSITORY

SESSIONS = [
    pytest.param(arguments, shown, id=f"{page.name}-{arguments.split()[0]}")
    for page in (REPOSITORY / "README.md", REPOSITORY / "docs/audit.md")
    for arguments, shown in re.findall(
        r"^\$ \S*corelet ((?:plan|audit) [^\n]*examples/[^\n]*)\n(.*?)^```",
        page.read_text(),
        re.MULTILINE | re.DOTALL,
    )
]


@pytest.mark.parametrize(("arguments", "shown"), SESSIONS)
def test_the_output_begins_as_shown(monkeypatch, arguments, shown):
    monkeypatch.chdir(REPOSITORY)
    assert invoke(*shlex.split(arguments), env={"COLUMNS": "80"}).stdout.startswith(shown)
