"""Released versions of walq, taken from the repository's history and run as they were."""

import io
import os
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMITS = {1: "7eeadf5"}
"""The last release of each earlier schema version."""


def unpack(version, folder, *paths):
    command = ["git", "-C", ROOT, "archive", COMMITS[version], *paths]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        reason = f"the released code is commit {COMMITS[version]}, which takes git and a clone with its history"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)


class Release:
    def __init__(self, version, folder):
        unpack(version, folder, "walq", "supervisor")
        (folder / "supervisor").rename(folder / "walq_supervisor")
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        self.folder = folder

    @property
    def environment(self):
        """Under it, this checkout's own commands and Python run the release."""
        return {**os.environ, "PYTHONPATH": str(self.folder)}

    def start(self, project, *arguments):
        return project.start(*arguments, env=self.environment)

    def popen(self, project, code, **popen):
        """A producer that has imported `jobs` and `walq`."""
        prelude = f"import jobs, walq\nassert walq.__file__.startswith({str(self.folder)!r})\n"
        program = [sys.executable, "-c", prelude + textwrap.dedent(code)]
        return subprocess.Popen(program, cwd=project.folder, env=self.environment, text=True, **popen)

    def python(self, project, code):
        """Run a producer to its end, and return what it prints."""
        with self.popen(project, code, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as producer:
            printed, errors = producer.communicate(timeout=100)
        assert producer.returncode == 0, errors
        return printed
