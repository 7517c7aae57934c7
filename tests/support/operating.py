"""What the tests of running in production share: launchers, a notify socket, and needs of the machine."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import threading

import psutil
import pytest

import walq

from .harness import BIN, until

SUPERVISE = shlex.quote(str(BIN / "walq-supervise"))


def need_program(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def need_permission(*command, **options):
    """Run a command that not every user or container may, and skip the test if it is refused."""
    need_program(command[0])
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        pytest.skip(f"{command[0]} is not permitted here: {done.stderr.strip()}")


def launcher(project, script):
    """An `executable=` for `project.start`: a shell script that gets the supervisor's arguments."""
    path = project.folder / "launch"
    path.write_text(f"#!/bin/sh\nset -e\n{script}\n")
    path.chmod(0o755)
    return path


def reload(supervisor, outcome="reloaded"):
    """Send SIGHUP, and return the line that says how it ended."""
    before = len(supervisor.events(outcome))
    os.kill(supervisor.pid, signal.SIGHUP)
    return until(lambda: supervisor.events(outcome)[before:], what=outcome)[0]


def freeze_keeper(supervisor, client):
    """Stop the keeper at a moment when it does not hold the write lock."""
    keeper = psutil.Process(supervisor.keeper())

    def frozen():
        keeper.suspend()
        until(lambda: keeper.status() == psutil.STATUS_STOPPED)
        try:
            client.pause(queue="unused")
        except walq.DatabaseBusy:
            keeper.resume()
            return False
        return True

    until(frozen)
    return keeper


def charges(job):
    """What a job has cost so far: its attempts, its crashes and the kinds of its errors."""
    job = job.refresh()
    return job.attempts, job.crashes, [error.kind for error in job.errors]


FREE = (1, 0, [])
"""The charges of a job that completed and was never blamed."""


class NotifySocket:
    """The listening end of sd_notify(3). `messages` holds each datagram as a dict."""

    def __init__(self, address):
        self.address, self.messages = address, []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind("\0" + address[1:] if address.startswith("@") else address)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        while data := self._socket.recv(65536):
            self.messages.append(dict(line.split("=", 1) for line in data.decode().splitlines()))

    def environment(self, **more):
        return {**os.environ, "NOTIFY_SOCKET": self.address, **more}

    def values(self, key):
        return [message[key] for message in list(self.messages) if key in message]

    def status(self):
        return "".join(self.values("STATUS")[-1:])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.shutdown(socket.SHUT_RD)
        self._reader.join()
        self._socket.close()
