"""A throwaway PostgreSQL cluster, on a socket in a temporary folder, run by an unprivileged user.

The benchmarks use it too.
"""

import itertools
import os
import pwd
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self


def find_programs() -> Path | None:
    """The folder that holds initdb and pg_ctl."""
    if chosen := os.environ.get("WALQ_TEST_POSTGRES"):
        return Path(chosen)
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = debian[-1] if debian else shutil.which("initdb")
    return Path(initdb).resolve().parent if initdb else None


class Cluster:
    """`settings` are server settings. Tests that do not cut the power have no use for fsync."""

    def __init__(self, programs: Path, parent: str | None = None, **settings: object) -> None:
        self._programs, self._parent = programs, parent
        self._settings = {"fsync": "off", "max_connections": 300, "listen_addresses": "", **settings}
        self._names = (f"queue_{n}" for n in itertools.count())
        nobody = pwd.getpwnam("nobody")
        self._user: dict[str, Any] = {}
        if os.getuid() == 0:
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self) -> Self:
        # The socket's folder is apart from the data, because the path of a socket must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="walq-pg-"))
        self.data = Path(tempfile.mkdtemp(prefix="data-", dir=self._parent or self.folder))
        self.socket, self.log = self.folder / ".s.PGSQL.5432", self.folder / "server.log"
        try:
            for folder in (self.folder, self.data) if self._user else ():
                os.chown(folder, self._user["user"], self._user["group"])
            self._run("initdb", "--username=walq", "--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C")
            (self.data / "pg_hba.conf").write_text("local all walq trust\nlocal all all scram-sha-256\n")
            with (self.data / "postgresql.conf").open("a") as file:
                for name, value in {**self._settings, "port": 5432, "unix_socket_directories": self.folder}.items():
                    print(f"{name} = '{value}'", file=file)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if (self.data / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.data)
        shutil.rmtree(self.folder)

    def _run(self, program: str, *arguments: str | Path) -> None:
        command = [self._programs / program, "-D", self.data, *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **self._user)
        if done.returncode:
            raise OSError(f"{program} failed: {done.stdout}{done.stderr}")

    def start(self) -> None:
        self._run("pg_ctl", "start", "--wait", "--log", self.log)

    def stop(self, mode: str = "fast") -> None:
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def url(self, name: str = "postgres") -> str:
        """For the superuser, who alone needs no password."""
        return f"postgresql://walq@/{name}?host={self.folder}"

    def execute(self, sql: str) -> None:
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(sql)

    @contextmanager
    def database(self) -> Iterator[str]:
        self.execute(f"CREATE DATABASE {(name := next(self._names))}")
        yield self.url(name)
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")
