"""The `walq` command as a real process: starting a project, enqueueing, and changing jobs."""

import json
import os
import pty
import select
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from walq import options
from walq.cli import VERBS

from ..support.harness import BIN, until

JOBS = """
import uuid
from decimal import Decimal

print("noise on import")

@walq.task
def add(a: int, b: int = 1) -> int:
    return a + b

@walq.task(unique="{order}", group="{note}")
def pay(order: uuid.UUID, amount: Decimal, note: str = "n"): ...

@walq.task(max_attempts=2, backoff=walq.Backoff(base=0))
def fail(text: str = "boom"):
    raise ValueError(text)
"""


def run(folder, *arguments, status=0, stdin=None):
    feed = {"stdin": subprocess.DEVNULL} if stdin is None else {"input": stdin}
    done = subprocess.run([BIN / "walq", *map(str, arguments)], cwd=folder, capture_output=True, timeout=60, **feed)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode().replace("noise on import\n", "")
    assert done.returncode == status, done.stdout + done.stderr
    return done


def read(folder, *arguments, **keywords):
    return json.loads(run(folder, *arguments, "--json", **keywords).stdout)


def refusal(folder, *arguments, status=1, **keywords):
    done = run(folder, *arguments, status=status, **keywords)
    assert done.stdout == ""
    (line,) = done.stderr.splitlines()
    assert line.startswith("walq: ")
    return line


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self.descriptor, self.seen = process, descriptor, b""

    def shows(self, text):
        def look():
            while text.encode() not in self.seen and select.select([self.descriptor], [], [], 0)[0]:
                self.seen += os.read(self.descriptor, 1 << 16)
            return text.encode() in self.seen

        until(look, what=text)

    def type(self, text):
        os.write(self.descriptor, text.encode())


@contextmanager
def terminal(folder, *arguments, stdin=None):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    streams = {"stdin": stdin or theirs, "stdout": theirs, "stderr": theirs}
    process = subprocess.Popen([BIN / "walq", *arguments], cwd=folder, env=environment, **streams)
    try:
        yield Terminal(process, ours)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_init_writes_a_working_project_and_overwrites_nothing(tmp_path):
    run(tmp_path, "init")
    assert run(tmp_path, "enqueue", "jobs.greet", '{"name": "world"}').stdout == "1\n"
    subprocess.run([BIN / "walq-supervise", "--drain", "--processes", "1"], cwd=tmp_path, check=True, timeout=60)
    assert read("/", "show", 1, "--config", tmp_path / "queue.toml")["result"] == "Hello, world!"

    for name in ("queue.toml", "jobs.py"):
        (tmp_path / name).write_text("mine")
    assert "already exists" in refusal(tmp_path, "init")
    assert (tmp_path / "queue.toml").read_text() == "mine"
    (tmp_path / "queue.toml").unlink()
    assert "kept jobs.py" in run(tmp_path, "init").stdout
    assert (tmp_path / "jobs.py").read_text() == "mine"


def test_mistakes_get_one_line_and_a_status(sqlite_project):
    folder = sqlite_project.folder
    assert "walq init" in refusal(folder, "stats", status=78)
    assert "did you mean 'stats'" in refusal(folder, "stat", status=2)
    assert "--colour" in refusal(folder, "jobs", "--colour", status=2)
    sqlite_project.write("1 / 0")
    assert "ZeroDivisionError" in (line := refusal(folder, "enqueue", "jobs.add", status=78))
    assert "jobs.py, line" in line
    (folder / "queue.db").write_text("not a database, though long enough to have a header " * 9)
    assert "not a SQLite database" in refusal("/", "--config", sqlite_project.config, "jobs")


def test_help_and_the_manual_name_every_verb_and_job_option(tmp_path):
    listing = subprocess.run([sys.executable, "-m", "walq"], capture_output=True, text=True, check=True).stdout
    manual = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    assert [verb for verb in VERBS if f"\n  {verb} " not in listing or f"`{verb}" not in manual] == []
    flags, usage = [f"--{name.replace('_', '-')}" for name in options.JOB_FIELDS], run(tmp_path, "enqueue", "-h").stdout
    assert [flag for flag in flags if flag not in usage or flag not in manual] == []


def test_enqueue_refuses_what_does_not_fit_the_task(project):
    folder = project.write(JOBS).folder
    for arguments, cause in [
        (["jobs.ad"], "did you mean 'jobs.add'"),
        (["jobs.add", '{"a": "1"}'], "Expected `int`"),
        (["jobs.add", "{a: 1}"], "column 2"),
        (["jobs.add", '{"a": 1}', "--run-at", "2030-01-01T09:00"], "zone"),
        (["jobs.add", '{"a": 1}', "--after", "99"], "99"),
    ]:
        assert cause in refusal(folder, "enqueue", *arguments)
    assert list(project.client.jobs()) == []


def test_enqueue_applies_the_job_options(project):
    folder = project.write(JOBS).folder
    assert run(folder, "enqueue", "jobs.next_release", "--no-import").stdout == "1\n"
    given = "-q mail --priority -3 --run-at 2090-01-01T09:00+01:00 --group g --group-limit 4 --unique k --after 1"
    given += " --max-attempts 7 --timeout 1m --backoff base=10s,factor=3"
    first, second = (read(folder, "enqueue", "jobs.add", '{"a": 1}', *given.split()) for _ in range(2))
    expected = {"queue": "mail", "priority": -3, "group": "g", "state": "blocked", "run_at": "2090-01-01T08:00:00Z"}
    assert {key: first[key] for key in expected} == expected
    assert (first["duplicate"], second["duplicate"], second["id"]) == (False, True, first["id"])
    meta = options.Meta.read(project.client.storage.get([first["id"]])[0].meta)
    assert (meta.max_attempts, meta.timeout, meta.backoff) == (7, 60, options.Backoff(base=10, factor=3))


def test_json_lines_are_read_as_people_save_them_and_stored_as_python_would(project):
    folder, order = project.write(JOBS).folder, "0a0b0c0d-0000-4000-8000-00000000000e"
    lines = f'\ufeff{{"order": "{order.upper()}", "amount": 1.10, "note": "é\u2028"}}\r\n \r\n'
    lines += f'  {{"amount": "2", "order": "{order}"}}'
    done = run(folder, "enqueue", "jobs.pay", stdin=lines.encode())
    assert (done.stdout, done.stderr) == ("1\n1\n", "enqueued 1 job; 1 duplicate\n")
    assert [job.args for job in project.client.jobs()] == [{"order": order, "amount": "1.10", "note": "é\u2028"}]
    assert "empty" in refusal(folder, "enqueue", "jobs.fail", stdin=b"")
    assert run(folder, "enqueue", "jobs.fail", "-", stdin=b"").stderr == "enqueued 0 jobs\n"


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'"amount": []}', "amount"),
        (b'"amount": 1, "amount": 2}', "twice"),
        (b'"amount": 1, "note": "\xe9"}', "UTF-8"),
        (b'"amount": 1, "note": "' + b"x" * 2000 + b'"}', "group"),
        (b'"amount": 1', "column"),
    ],
    ids=["type", "repeated key", "encoding", "template", "cut short"],
)
def test_a_bad_line_is_named_and_nothing_is_enqueued(sqlite_project, bad, cause):
    start = b'{"order": "0a0b0c0d-0000-4000-8000-00000000000e", '
    lines = start + b'"amount": 1}\n\n' + start + bad + b"\n"
    line = refusal(sqlite_project.write(JOBS).folder, "enqueue", "jobs.pay", "-", stdin=lines)
    assert line.startswith("walq: line 3: ") and cause in line
    assert list(sqlite_project.client.jobs()) == []


def test_json_lines_show_progress_on_a_terminal(sqlite_project):
    folder = sqlite_project.write(JOBS).folder
    with terminal(folder, "enqueue", "jobs.add", "-", stdin=subprocess.PIPE) as screen:
        screen.process.stdin.write(b'{"a": 1}\n' * 1000)
        screen.process.stdin.flush()
        screen.shows("checked 1,000 lines")
        screen.process.stdin.close()
        screen.shows("enqueued 1,000 jobs")
    assert sqlite_project.client.stats()["pending"] == 1000


def test_wait_prints_results_and_reports_failures(project):
    folder = project.write(JOBS).folder
    assert "still pending" in refusal(folder, "enqueue", "jobs.add", '{"a": 0}', "--wait-timeout", "0", status=124)
    project.start().ready()
    assert run(folder, "enqueue", "jobs.add", "-", "--wait", stdin=b'{"a": 1}\n{"a": 2, "b": 5}\n').stdout == "2\n7\n"
    assert "ValueError: boom" in run(folder, "enqueue", "jobs.fail", "--wait", status=1).stderr


def test_retry_cancel_and_delete_take_ids_or_filters(project):
    folder, client = project.write(JOBS).folder, project.client
    failed = [project.task("fail").enqueue() for _ in range(3)]
    completed = project.task("add").enqueue(a=1)
    project.drain()

    def states():
        return [str(job.state) for job in client.jobs()]

    assert "either" in refusal(folder, "retry")
    done = run(folder, "retry", completed.id, 99, failed[0].id, status=1)
    assert done.stdout == "retried 1 job\n" and "is completed" in done.stderr and "no job 99" in done.stderr
    assert states() == ["pending", "failed", "failed", "completed"]
    assert read(folder, "retry", "--task", "jobs.fail") == {"retried": 2}
    assert "too late" in run(folder, "cancel", completed.id, failed[0].id, status=1).stderr
    assert states() == ["cancelled", "pending", "pending", "completed"]
    run(folder, "delete", failed[1].id)
    assert "--yes" in refusal(folder, "delete", "--state", "cancelled,completed")
    assert read(folder, "delete", "--state", "Cancelled, completed", "--yes") == {"deleted": 2}
    assert states() == ["pending"]


def test_clear_asks_first_and_deletes_only_what_it_counted(project):
    folder, add = project.write(JOBS).folder, project.task("add")
    other = add.using(queue="other").enqueue(a=0)
    add.enqueue(a=1), add.using(delay="1h").enqueue(a=2)
    with terminal(folder, "clear") as screen:
        screen.shows("Delete 3 jobs")
        screen.type("\n")
        assert screen.process.wait(30) == 1
    with terminal(folder, "clear", "--queue", "default") as screen:
        screen.shows("Delete 2 jobs")
        late = add.enqueue(a=3)
        screen.type("y\n")
        assert screen.process.wait(30) == 0
    assert [job.id for job in project.client.jobs()] == [other.id, late.id]


def test_pause_and_resume(project):
    folder = project.write(JOBS).folder
    project.task("add").using(queue="mail").enqueue(a=1)
    assert "did you mean 'mail'" in run(folder, "pause", "--queue", "mial").stderr
    run(folder, "pause", "--task", "jobs.add")
    assert project.client.storage.paused() == [("queue", "mial"), ("task", "jobs.add")]
    run(folder, "resume", "--queue", "mial")
    assert project.client.storage.paused() == [("task", "jobs.add")]


def test_a_backup_under_load_is_whole_and_never_overwrites(sqlite_project):
    project = sqlite_project.write(JOBS)
    project.start().ready()
    add, made = project.task("add"), []

    def produce():
        made.extend(project.client.enqueue_many(add.prepare(a=n) for n in range(50)))

    produce()
    with subprocess.Popen([BIN / "walq", "backup", "copy.db"], cwd=project.folder) as backup:
        until(lambda: produce() or backup.poll() is not None)
    assert backup.returncode == 0
    with closing(sqlite3.connect(project.folder / "copy.db")) as copy:
        assert copy.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        count, last = copy.execute("SELECT count(*), max(id) FROM walq_jobs").fetchone()
    assert count == last and count % 50 == 0 and 50 <= count <= len(made)
    assert "already exists" in refusal(project.folder, "backup", "copy.db")
