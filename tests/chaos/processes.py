"""The supervisors and producers of a run, each kept going in a session of its own."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil

from ..support.harness import alive, until
from .faults import send


class Program:
    """`command` gives the arguments for each start. `surprises` collects the exits that no fault asked for."""

    def __init__(self, name, command, folder, environment, surprises):
        self.name, self._command, self._surprises = name, command, surprises
        self._folder, self._environment = folder, environment
        self.start()

    def __str__(self):
        return f"{self.name} (pid {self.process.pid})"

    def start(self):
        with open(self._folder / f"{self.name}.log", "ab") as log:
            self.process = psutil.Popen(
                self._command(),
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def finish(self, *expected):
        # A supervisor that starts while the database is out of action refuses to go on, with EX_CONFIG.
        # One whose worker is killed while it boots does so with EX_TEMPFAIL.
        if (status := self.process.wait(60)) not in (*expected, os.EX_CONFIG, os.EX_TEMPFAIL):
            self._surprises.append(f"{self} exited with status {status}")

    def restart(self, *expected):
        self.finish(*expected)
        self.start()

    def revive(self):
        if not alive(self.process.pid):
            self.restart()

    def children(self, title):
        found = []
        with suppress(psutil.NoSuchProcess):
            for child in self.process.children():
                with suppress(psutil.NoSuchProcess):
                    if " ".join(child.cmdline()).startswith(f"walq: {title}"):
                        found.append(child)
        return found

    def one(self, title, chance):
        found = self.children(title)
        return [chance.choice(found)] if found else []

    def _session(self):
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.NoSuchProcess):
                if os.getsid(pid) == self.process.pid and alive(pid):
                    found.append(psutil.Process(pid))
        return found

    def kill(self):
        """As a power cut would: nobody gets to clear up after anybody."""
        send(self._session(), signal.SIGSTOP)
        until(lambda: send(self._session(), signal.SIGKILL) or not self._session(), what=f"{self} to die")

    def close(self):
        if self.process.poll() is None:
            self.kill()
            self.process.wait()
