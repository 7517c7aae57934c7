"""SIGHUP: new workers boot on the new config and code, and only then do the old ones retire."""

import os
import signal
import threading
from collections import Counter

import pytest

from ..support.harness import Project, alive, until
from ..support.operating import FREE, charges, reload

FAILED = "reload failed; the old workers carry on"


def code(version, first=""):
    return f"""
{first}
@walq.task
def version():
    return {version!r}

@walq.task
def slow():
    note("slow")
    gate("slow")
    return {version!r}
"""


def serves(project, supervisor, old_workers):
    until(lambda: not set(old_workers) & set(supervisor.workers()), what="the old workers to end")
    return project.task("version").enqueue().wait(30)


@pytest.mark.parametrize("concurrency", [1, 8])
def test_twenty_reloads_under_load_lose_repeat_and_charge_nothing(project, concurrency):
    jobs = """
    @walq.task
    def plain(n: int):
        time.sleep(n % 3 / 1000)
        note("ran", n=n)

    @walq.task
    async def coroutine(n: int):
        await asyncio.sleep(n % 3 / 1000)
        note("ran", n=n)
    """
    project.write(jobs, f"concurrency = {concurrency}")
    supervisor = project.start().ready()
    tasks, enqueued, enough = [project.task("plain"), project.task("coroutine")], [], threading.Event()

    def produce():
        while not enough.wait(0.005):
            if len(enqueued) - project.client.stats()["completed"] < 200:
                numbers = range(len(enqueued), len(enqueued) + 50)
                enqueued.extend(project.client.enqueue_many(tasks[n % 2].prepare(n=n) for n in numbers))

    producer = threading.Thread(target=produce)
    producer.start()
    try:
        until(lambda: project.ledger("ran"))
        for _ in range(20):
            workers = set(supervisor.workers())
            reload(supervisor)
            until(lambda old=workers: project.ledger("ran")[-1]["pid"] not in old, what="a new worker to run a job")
    finally:
        enough.set()
        producer.join()
    until(lambda: project.client.stats()["completed"] == len(enqueued), what="every job to complete")
    until(lambda: len(supervisor.workers()) == 2, what="the old workers to end")
    assert supervisor.stop() == 0
    ran = project.ledger("ran")
    assert Counter(line["n"] for line in ran) == Counter(range(len(enqueued)))
    assert len({line["pid"] for line in ran}) >= 20
    assert {(job.attempts, job.crashes, len(job.errors)) for job in project.client.jobs()} == {(1, 0, 0)}
    assert not supervisor.events("worker died") + supervisor.events("keeper died")


def test_a_reload_follows_a_swapped_symlink_while_an_old_job_finishes_on_the_old_code(project):
    current = project.folder / "current"

    def deploy(name, config):
        (folder := project.folder / name).mkdir()
        release = Project(folder, project.database).write(code(name), config)
        (project.folder / "next").symlink_to(folder)
        os.replace(project.folder / "next", current)
        return release

    first = deploy("first", 'processes = 1\nlease = "1s"\nshutdown_timeout = "10ms"')
    project.config = current / "queue.toml"
    supervisor = project.start(cwd=current).ready()
    slow = project.task("slow").enqueue()
    (began,) = until(lambda: first.ledger("slow"))

    deploy("second", 'processes = 2\nlease = "1s"\nshutdown_timeout = "10ms"')
    reload(supervisor)
    assert project.task("version").using(delay="1500ms").enqueue().wait(30) == "second"
    assert len(supervisor.workers()) == 3

    first.open_gate("slow")
    assert (slow.wait(30), charges(slow)) == ("first", FREE)
    until(lambda: not alive(began["pid"]))
    assert len(supervisor.workers()) == 2


def test_a_broken_release_leaves_the_old_workers_running_and_says_why(project):
    supervisor = project.write(code("old")).start().ready()
    workers = set(supervisor.workers())
    assert project.task("version").enqueue().wait(30) == "old"
    hook = "@walq.on_worker_start\ndef connect(): raise OSError('no route to the cache')"
    for first, config, cause in [
        ("def broken(:", "", "SyntaxError"),
        ("import not_installed", "", "not_installed"),
        ("sys.exit(0)", "", "SystemExit"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "", "SIGKILL"),
        (hook, "", "no route to the cache"),
        ("", "concurency = 2", "concurrency"),
        ("", "lease = ", "not valid TOML"),
        ("", '[tasks."jobs.versoin"]\npriority = 1', "jobs.version"),
    ]:
        project.write(code("new", first), config)
        assert cause in reload(supervisor, FAILED)["cause"]
        until(lambda: set(supervisor.workers()) == workers, what="only the old workers")
        assert project.task("version").enqueue().wait(30) == "old"

    project.config.write_text('database = "other.db"\nmodules = ["jobs"]')
    assert "takes a restart" in reload(supervisor, FAILED)["cause"]
    assert not (project.folder / "other.db").exists()

    project.write(code("mended"))
    reload(supervisor)
    assert serves(project, supervisor, workers) == "mended"


def test_old_workers_serve_while_an_import_hangs_and_a_later_reload_replaces_it(project):
    supervisor = project.write(code("old")).start().ready()
    project.write(code("hung", "note('importing'); gate('never')"))
    os.kill(supervisor.pid, signal.SIGHUP)
    until(lambda: len(project.ledger("importing")) == 2)
    assert project.task("version").enqueue().wait(30) == "old"
    workers = supervisor.workers()
    project.write(code("new"))
    reload(supervisor)
    assert serves(project, supervisor, workers) == "new"


def test_a_release_that_boots_in_part_runs_no_job_and_leaves_no_task_options_behind(project):
    supervisor = project.write(code("old")).start().ready()
    workers = set(supervisor.workers())
    second_worker_fails = """
try:
    os.mkdir(HERE + "/first")
except FileExistsError:
    gate("fail")
    raise
walq.on_worker_start(lambda: note("booted"))
"""
    project.write(code("new", second_worker_fails), '[tasks."jobs.version"]\nqueue = "new"')
    (project.folder / "producer.toml").write_text(f"database = {project.database!r}\nmodules = []")
    os.kill(supervisor.pid, signal.SIGHUP)
    until(lambda: project.ledger("booted"))
    project.config = project.folder / "producer.toml"
    assert project.task("version").using(queue="default", delay="300ms").enqueue().wait(30) == "old"
    project.open_gate("fail")
    until(lambda: supervisor.events(FAILED) and set(supervisor.workers()) == workers)
    assert project.task("version").enqueue().queue == "default"


def test_a_stop_hands_back_the_job_of_a_worker_that_was_retiring(project):
    supervisor = project.write(code("old"), 'shutdown_timeout = "100ms"').start().ready()
    slow = project.task("slow").enqueue()
    until(lambda: project.ledger("slow"))
    reload(supervisor)
    assert supervisor.stop() == 0
    assert (slow.refresh().state, charges(slow), supervisor.tree()) == ("pending", (0, 0, []), [])
