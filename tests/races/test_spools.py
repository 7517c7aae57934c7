import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing, suppress

import pytest

from walq.maildir import FileQueue

from ..maildir.test_maildir import drop, refused
from ..support.harness import until
from .support import BASIC, QUIET, assert_each_ran_once, completed

SPOOL = '[[spools]]\npath = "spool"\ntask = "jobs.quick"\n'

# Kills the spooler once, at the given call of an operation, before or after it has had its effect.
SABOTAGE = """
import walq.maildir

def sabotage(name, nth, after):
    owner = walq.maildir.Message if name == "commit" else type(walq.get_client().storage)
    real, calls = getattr(owner, name), []
    def fatal(*args):
        calls.append(1)
        if len(calls) == nth and first_time("death"):
            after and real(*args)
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args)
    setattr(owner, name, fatal)
"""


@pytest.fixture
def spool(project):
    FileQueue(project.folder / "spool")
    return project.folder / "spool"


def fill(spool, numbers):
    for n in numbers:
        (spool / f"tmp/{n}.json").write_text(json.dumps({"n": n}))
        (spool / f"tmp/{n}.json").rename(spool / f"new/{n}.json")


def left(spool):
    return os.listdir(spool / "new") + os.listdir(spool / "cur")


def stored(project):
    return [job.args["n"] for job in project.client.jobs()]


def test_drain_runs_every_file_of_every_spool_in_order(project, spool):
    jobs = """
from decimal import Decimal

@walq.task(queue="money", group="{to}")
def pay(to: str, amount: Decimal):
    note("paid", amount=str(amount))

@walq.on(walq.events.JobEnqueued)
def heard(event):
    note("enqueued")
"""
    project.write(BASIC + jobs, QUIET + SPOOL + '[[spools]]\npath = "payments"\ntask = "jobs.pay"')
    fill(spool, range(1200))
    FileQueue(payments := project.folder / "payments")
    drop(payments, "a b.JSON", b'\xef\xbb\xbf{\r\n"to": "x",\r\n"amount": 12345678901234567.10\r\n}\r\n')
    project.drain()
    assert_each_ran_once(project, range(1200))
    assert [job.args["n"] for job in project.client.jobs(task="jobs.quick")] == list(range(1200))
    assert [line["amount"] for line in project.ledger("paid")] == ["12345678901234567.10"]
    assert len(list(project.client.jobs(queue="money", group="x"))) == 1
    assert len(project.ledger("enqueued")) == 1201
    assert left(spool) == left(payments) == []


def test_refused_files_are_kept_with_reasons_and_can_be_delivered_again(project, spool):
    project.write(BASIC, SPOOL)
    bad = {"type": ({"n": "one"}, "$.n"), "key": ({"n": 1, "m": 2}, "`m`"), "list": ([1], "object")}
    bad |= {"missing": ({}, "`n`"), "cut": (b'{"n"', "not valid JSON"), "large": (b"", "16 MiB")}
    for name, (data, _) in bad.items():
        drop(spool, name, data)
    os.truncate(spool / "new/large", 2**36)
    fill(spool, [1])
    supervisor = project.drain()
    kept = {path.stem: (path, reason) for path, reason in refused(spool).items()}
    assert {name: bad[name][1] in reason for name, (_, reason) in kept.items()} == dict.fromkeys(bad, True)
    assert {line["path"] for line in supervisor.events("file refused")} == {str(path) for path, _ in kept.values()}
    kept["large"][0].unlink()
    mended = kept["type"][0]
    mended.write_text(mended.read_text().replace('"one"', "2"))
    shutil.move(mended, spool / "new")
    project.drain()
    assert_each_ran_once(project, [1, 2])


def test_a_shell_script_may_reuse_a_name_and_write_straight_into_new(project):
    project.write(BASIC, SPOOL).start().ready()
    spool = project.folder / "spool"
    until((spool / "new").exists)
    script = """
        exec 3> new/slow.json; printf '{"n":' >&3
        for n in $(seq 20); do
            echo '{"n": 7}' > new/job.json
            while [ -e new/job.json ]; do touch -c new/slow.json; sleep 0.01; done
        done
        echo '8}' >&3
    """
    subprocess.run(["bash", "-ec", script], cwd=spool, check=True, timeout=60)
    completed(project, 21)
    assert sorted(stored(project)) == [7] * 20 + [8]
    assert refused(spool) == {}

    shutil.rmtree(spool)
    FileQueue(spool).push({"n": 9})
    completed(project, 22)


@pytest.mark.parametrize(
    "moment", [("insert_once", 1, False), ("insert_once", 1, True), ("commit", 5, True), ("drop_receipts", 1, False)]
)
def test_each_file_is_one_job_wherever_the_spooler_dies(project, spool, moment):
    project.write(f"{BASIC}{SABOTAGE}\nsabotage{moment}", SPOOL)
    fill(spool, range(10))
    assert project.drain().events("service ended and will be restarted")
    assert_each_ran_once(project, range(10))
    assert left(spool) == []


def test_no_receipt_outlives_its_file(sqlite_project):
    FileQueue(sqlite_project.folder / "spool").push({"n": 1})
    sqlite_project.write(BASIC, SPOOL).drain()
    assert_each_ran_once(sqlite_project, [1])
    with closing(sqlite3.connect(sqlite_project.database)) as connection:
        assert connection.execute("SELECT * FROM walq_receipts").fetchall() == []


def test_a_failing_database_loses_and_doubles_nothing(project, spool):
    unsure = """
kind = type(walq.get_client().storage)
real = kind.insert_once

def unsure(*args):
    inserted = real(*args)
    if first_time("doubt"):
        raise walq.CommitUnknown("the answer was lost")
    return inserted

kind.insert_once = unsure
"""
    project.write(BASIC + unsure, SPOOL)
    fill(spool, range(10))
    assert "the answer was lost" in project.drain().log.read_text()
    assert_each_ran_once(project, range(10))


def test_two_supervisors_share_a_spool_while_being_killed(project, spool):
    project.write(BASIC, "processes = 1\n" + SPOOL)
    project.client.pause(task="jobs.quick")
    chance, count = random.Random(1), 0
    supervisors = [project.start().ready(), project.start().ready()]
    for turn in range(6):
        victim = supervisors[turn % 2]
        (spooler,) = until(lambda victim=victim: victim._titled("spooler"))
        fill(spool, range(count, count + 600))
        count += 600
        mark = chance.randrange(500)
        until(lambda mark=mark: len(os.listdir(spool / "new")) <= mark)
        with suppress(ProcessLookupError):
            os.kill(spooler, signal.SIGKILL)
        if turn % 3 == 2:
            victim.kill_tree()
            supervisors[turn % 2] = project.start().ready()
    until(FileQueue(spool).is_idle)
    assert sorted(stored(project)) == list(range(count))
