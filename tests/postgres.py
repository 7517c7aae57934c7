"""A throwaway PostgreSQL cluster, on a socket in a temporary folder, run by an unprivileged user."""

import itertools
import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path


def find_programs():
    """The folder that holds initdb and pg_ctl, or None."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = debian[-1] if debian else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


class Cluster:
    """`settings` are server settings. Tests that do not cut the power have no use for fsync."""

    def __init__(self, programs, **settings):
        self._programs = programs
        self._settings = {"fsync": "off", "max_connections": 300, "listen_addresses": "", **settings}
        self._names = (f"queue_{n}" for n in itertools.count())
        nobody = pwd.getpwnam("nobody")
        self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []} if os.getuid() == 0 else {}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="walq-pg-"))
        self.data = self.folder / "data"
        if self._user:
            os.chown(self.folder, self._user["user"], self._user["group"])
        self._run("initdb", "--username=walq", "--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C")
        with (self.data / "postgresql.conf").open("a") as file:
            for name, value in {**self._settings, "unix_socket_directories": self.folder}.items():
                print(f"{name} = '{value}'", file=file)
        self.start()
        return self

    def __exit__(self, *_):
        if (self.data / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self.data, *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **self._user)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log", self.folder / "server.log")

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def url(self, name="postgres"):
        return f"postgresql://walq@/{name}?host={self.folder}"

    def execute(self, sql):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(sql)

    @contextmanager
    def database(self):
        self.execute(f"CREATE DATABASE {(name := next(self._names))}")
        yield self.url(name)
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")
