"""Every import and dotted name that a released manual shows is still there."""

import re
import subprocess
import sys

import pytest

from .support import released

NOT_PYTHON = {"walq.service", "walq.attempt", "walq.snoozed", "walq.interrupted"}
"""A systemd unit, and the attributes of spans."""
IN_PROSE = {
    "walq.storage.protocol.DataRefused",
    *(f"walq.errors.{name}" for name in ("DatabaseBusy", "DiskFull", "CommitUnknown", "StorageError")),
}
"""Shown apart from their modules."""

RESOLVE = """
import pkgutil, sys
from django.conf import settings

settings.configure()
for name in sys.argv[1:]:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        print(name)
"""


def shown(text):
    names = set(re.findall(r"(?<![\w./-])walq(?:\.[A-Za-z_]\w*)+", text))
    for module, imported in re.findall(r"from (walq(?:\.\w+)*) import ([\w, ]+)", text):
        names |= {f"{module}.{name.split()[0]}" for name in imported.split(",")}
    return names


def missing(names):
    """In a process of its own, since Django's settings are global."""
    done = subprocess.run([sys.executable, "-c", RESOLVE, *sorted(names)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("version", released.COMMITS)
def test_the_names_of_a_released_manual_resolve(version, tmp_path):
    released.unpack(version, tmp_path, "README.md", "docs")
    names = set().union(*(shown(page.read_text()) for page in tmp_path.rglob("*.md")))
    assert {"walq.explain.why_waiting", "walq.storage.sql.store.SqlStorage", "walq.Client.from_config"} <= names
    assert missing((names - NOT_PYTHON) | IN_PROSE) == []


def test_a_name_that_is_gone_is_noticed():
    text = "from walq.maildir import FileQueue, Gone\nCall `walq.lost.thing()` or `walq.Client.absent`."
    assert missing(shown(text)) == ["walq.Client.absent", "walq.lost.thing", "walq.maildir.Gone"]
