"""What the supervisor tells systemd, on a notify socket and a journal stream of the test's own."""

import json
import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest

from ..support.harness import until
from ..support.operating import SUPERVISE, NotifySocket, launcher, reload

JOBS = """
@walq.task
def environment():
    return sorted(name for name in os.environ if name.startswith(("NOTIFY_", "WATCHDOG_")))

@walq.task
def hold():
    note("held")
    gate("hold")
"""
PERIOD = 0.4
WATCHED = {"WATCHDOG_USEC": str(int(PERIOD * 1e6))}


@pytest.fixture
def systemd():
    with NotifySocket(f"@walq-test-{os.urandom(8).hex()}") as socket:
        yield socket


def pings(systemd):
    return len(systemd.values("WATCHDOG"))


def await_pings(systemd, more=2):
    wanted = pings(systemd) + more
    until(lambda: pings(systemd) >= wanted, what="the watchdog to be fed")


def await_silence(systemd):
    def silent():
        before = pings(systemd)
        time.sleep(PERIOD)
        return pings(systemd) == before

    until(silent, what="the watchdog to go unfed")


def test_ready_reloading_and_stopping_are_sent_when_they_are_true(project, systemd):
    project.write("note('importing'); gate('first')" + JOBS)
    supervisor = project.start(env=systemd.environment(**WATCHED))
    until(lambda: len(project.ledger("importing")) == 2 and systemd.status() == "starting")
    assert not systemd.values("READY")
    project.open_gate("first")
    until(lambda: systemd.status() == "2 of 2 workers ready")
    assert systemd.values("READY") == ["1"]
    assert systemd.values("STATUS") == ["starting", "2 of 2 workers ready"]
    assert project.task("environment").enqueue().wait(30) == []

    project.write("note('importing'); gate('second')" + JOBS, "processes = 3")
    before = time.monotonic()
    os.kill(supervisor.pid, signal.SIGHUP)
    until(lambda: len(project.ledger("importing")) == 5 and systemd.values("RELOADING"))
    (reloading,) = [message for message in systemd.messages if "RELOADING" in message]
    assert before <= int(reloading["MONOTONIC_USEC"]) / 1e6 <= time.monotonic()
    await_pings(systemd)
    assert systemd.values("READY") == ["1"]
    project.open_gate("second")
    until(lambda: systemd.status() == "3 of 3 workers ready")
    assert systemd.values("READY") == ["1", "1"]

    project.write("raise ValueError('first line\\nSTOPPING=1')")
    reload(supervisor, "reload failed; the old workers carry on")
    until(lambda: "the last reload failed" in systemd.status())
    assert "ValueError: first line" in systemd.status()
    assert (systemd.values("READY"), systemd.values("STOPPING")) == (["1"] * 3, [])

    project.task("hold").enqueue()
    until(lambda: project.ledger("held"))
    supervisor.process.terminate()
    until(lambda: systemd.status() == "stopping")
    assert systemd.values("STOPPING") == ["1"]
    assert int(systemd.values("EXTEND_TIMEOUT_USEC")[0]) > 25e6
    await_pings(systemd)
    project.open_gate("hold")
    assert supervisor.wait() == 0


def test_a_start_that_fails_is_never_ready(sqlite_project, tmp_path_factory):
    with NotifySocket(str(tmp_path_factory.mktemp("run") / "notify")) as systemd:
        supervisor = sqlite_project.write("import not_installed").start(env=systemd.environment(**WATCHED))
        assert supervisor.wait() == 78
        until(lambda: systemd.values("STOPPING"))
        assert systemd.values("STATUS")[0] == "starting"
        assert not systemd.values("READY")


def test_the_watchdog_is_fed_while_jobs_run_long_and_not_while_nothing_can_progress(sqlite_project, systemd):
    project = sqlite_project.write(JOBS, 'processes = 1\nlease = "600ms"')
    supervisor = project.start(env=systemd.environment(**WATCHED)).ready()
    project.task("hold").enqueue()
    until(lambda: project.ledger("held"))
    await_pings(systemd, 8)
    project.open_gate("hold")

    with closing(sqlite3.connect(project.database, timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        until(lambda: "the database is not taking writes" in systemd.status())
        await_silence(systemd)
    await_pings(systemd)

    project.write("raise ImportError('half deployed')", 'processes = 1\nlease = "600ms"')
    os.kill(supervisor.workers()[0], signal.SIGKILL)
    until(lambda: systemd.status() == "0 of 1 workers ready")
    await_silence(systemd)
    project.write(JOBS, 'processes = 1\nlease = "600ms"')
    await_pings(systemd)
    until(lambda: systemd.status() == "1 of 1 workers ready")


def test_a_watchdog_meant_for_another_process_is_not_fed(sqlite_project, systemd):
    environment = systemd.environment(**WATCHED, WATCHDOG_PID=str(os.getpid()))
    supervisor = sqlite_project.write(JOBS).start(env=environment).ready()
    until(lambda: systemd.status() == "2 of 2 workers ready")
    assert supervisor.stop() == 0
    until(lambda: systemd.values("STOPPING"))
    assert not pings(systemd)


LOGGING = """
import logging

@walq.task(max_attempts=2, backoff=walq.Backoff(base=0))
def fail():
    logging.getLogger("shop").critical("out of stock")
    raise ValueError("one\\n<0>two")
"""


def journal(project, config="", jobs=LOGGING, stream="$(stat -Lc %d:%i /proc/$$/fd/2)"):
    project.write(jobs, config).task("fail").enqueue()
    script = launcher(project, f'JOURNAL_STREAM={stream} exec {SUPERVISE} "$@"')
    supervisor = project.start("--drain", executable=script)
    supervisor.wait()
    return supervisor.log.read_text().splitlines()


def test_each_line_for_the_journal_starts_with_its_priority(sqlite_project):
    lines = journal(sqlite_project, '[log]\nlevel = "debug"')
    priorities = {json.loads(line[3:])["event"]: line[:3] for line in lines}
    expected = {"job started": 7, "ready": 6, "job will be retried": 4, "job failed": 3, "out of stock": 2}
    assert {event: priorities[event] for event in expected} == {event: f"<{n}>" for event, n in expected.items()}


def test_every_line_of_a_traceback_keeps_its_priority_in_the_journal(sqlite_project):
    lines = journal(sqlite_project, '[log]\nformat = "console"')
    assert [line for line in lines if "Traceback" in line or line.endswith("<0>two")]
    assert {line[:3] for line in lines} == {"<6>", "<4>", "<3>", "<2>"}
    assert {line[:3] for line in lines if "Traceback" in line} == {"<4>", "<3>"}


def test_the_reason_for_a_failed_start_reaches_the_journal_as_an_error(sqlite_project):
    lines = journal(sqlite_project, jobs="import not_installed")
    assert {line[:3] for line in lines if "not_installed" in line} == {"<3>"}


def test_a_log_that_was_redirected_away_from_the_journal_has_no_priorities(sqlite_project):
    lines = journal(sqlite_project, stream="1:1")
    assert "job failed" in [json.loads(line)["event"] for line in lines]
