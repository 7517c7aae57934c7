"""A start that may work later exits with another status than one that never will, so that systemd tries again."""

import os
import socket

import pytest

CONNECT = """
import socket

def connect():
    try:
        socket.socket(socket.AF_UNIX).connect(HERE + "/cache")
    except OSError:
        raise RuntimeError("the cache is down")
"""


@pytest.mark.parametrize("when", ["walq.on_worker_start(connect)", "connect()"], ids=["hook", "import"])
def test_a_start_before_its_server_is_up_is_worth_repeating(sqlite_project, when):
    project = sqlite_project.write(CONNECT + when)
    supervisor = project.start()
    assert (supervisor.wait(), "the cache is down" in supervisor.log.read_text()) == (os.EX_TEMPFAIL, True)
    with socket.create_server(str(project.folder / "cache"), family=socket.AF_UNIX):
        project.drain()


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("import psycopg; psycopg.connect(host=HERE)", os.EX_TEMPFAIL),
        ("@walq.on_worker_start\ndef ping(): raise RuntimeError('not ready')", os.EX_TEMPFAIL),
        ("os.kill(os.getpid(), signal.SIGKILL)", os.EX_TEMPFAIL),
        ("os.environ['NO_SUCH_SETTING']", os.EX_CONFIG),
        ("def broken(:", os.EX_CONFIG),
    ],
)
def test_only_broken_code_is_final(sqlite_project, code, status):
    assert sqlite_project.write(code).start().wait() == status
