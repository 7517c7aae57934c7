"""`walq-supervise` as an operator meets it: its options, its refusals and its log."""

import ctypes
import os
import subprocess

import pytest

from ..support.harness import BIN, json_lines

JOBS = """
@walq.task(max_attempts=2, backoff=walq.Backoff(base=0))
def divide(n: int) -> float:
    return 12 / n
"""

_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1
_libc = ctypes.CDLL(None)


def obey_permissions():
    """Root may write any file, unless it gives that up. For any other user this changes nothing."""
    _libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(_CAP_DAC_OVERRIDE))


def refusal(project, *arguments):
    """All that a start which must fail prints."""
    supervisor = project.start(*arguments, preexec_fn=obey_permissions)
    status, text = supervisor.wait(30), supervisor.log.read_text()
    assert status == os.EX_CONFIG, text
    assert text.startswith(f"walq-supervise: {project.config}: "), text
    assert text.count("walq-supervise: ") == 1, text
    assert (supervisor.events("ready"), supervisor.tree()) == ([], [])
    return text


def assert_one_line_with(text, *words):
    assert len(text.splitlines()) == 1, text
    assert [word for word in words if word not in text] == [], text


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        pytest.param('modules = ["jobs"]\nlease = 30s', ["not valid TOML", "line 2"], id="syntax"),
        pytest.param('modules = ["jobs"]\nproceses = 2', ["proceses", "did you mean 'processes'"], id="unknown key"),
        pytest.param('modules = ["jobs"]\nprocesses = "two"', ["processes", "whole number", "'two'"], id="wrong type"),
        pytest.param("processes = 2", ["modules", "required"], id="no modules"),
        pytest.param('modules = ["jobz"]', ["modules", "'jobz'", "put jobz.py in"], id="missing module"),
        pytest.param('modules = ["jobs"]\n[tasks."jobs.divid"]', ["did you mean 'jobs.divide'"], id="unknown task"),
        pytest.param('modules = ["jobs"]\ndatabase = ":memory:"', ["database", "path of a file"], id="memory"),
        pytest.param(None, ["No such file", "walq init"], id="no file"),
    ],
)
def test_a_bad_config_is_refused_in_one_line_and_leaves_no_database(sqlite_project, toml, words):
    project = sqlite_project.write(JOBS)
    project.config.unlink()
    if toml is not None:
        project.config.write_text(toml)
    assert_one_line_with(refusal(project), *words)
    assert not os.path.exists(project.database)


@pytest.mark.parametrize("arguments", [(), ("--check",)], ids=["start", "check"])
@pytest.mark.parametrize("fault", ["no folder", "read-only folder", "read-only file", "a folder", "not a database"])
def test_a_database_that_cannot_be_written_is_refused_in_one_line(sqlite_project, fault, arguments):
    project, path = sqlite_project, sqlite_project.folder / "data" / "queue.db"
    project.database = str(path)
    project.write(JOBS)
    if fault != "no folder":
        path.parent.mkdir(0o555 if fault == "read-only folder" else 0o755)
    if fault == "read-only file":
        project.client.stats()
        project.client.close()
        path.chmod(0o444)
    elif fault == "a folder":
        path.mkdir()
    elif fault == "not a database":
        path.write_text("a shopping list\n" * 100)

    assert_one_line_with(refusal(project, *arguments), ": database: ", str(path.parent), "; ")
    if fault == "not a database":
        assert path.read_text() == "a shopping list\n" * 100


@pytest.mark.parametrize("arguments", [(), ("--check",)], ids=["start", "check"])
def test_an_import_error_shows_only_the_users_own_frames(sqlite_project, arguments):
    text = refusal(sqlite_project.write("import a_missing_dependency"), *arguments)
    frames = [line.split('"')[1] for line in text.splitlines() if line.startswith("  File ")]
    assert frames == [str(sqlite_project.folder / "jobs.py")]
    assert text.endswith("ModuleNotFoundError: No module named 'a_missing_dependency'\n")


@pytest.mark.parametrize(("code", "cause"), [("os.abort()", "SIGABRT"), ("os._exit(0)", "status 0")])
def test_a_module_that_ends_the_process_on_import_fails_the_start(sqlite_project, code, cause):
    sqlite_project.write(f"import resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n{code}")
    assert_one_line_with(refusal(sqlite_project), "modules", cause)


def test_check_runs_no_job_and_creates_nothing(sqlite_project):
    project = sqlite_project.write(JOBS)
    before = set(project.folder.iterdir())
    command = [BIN / "walq-supervise", "--check", "--processes", "5"]
    printed = subprocess.check_output(command, cwd=project.folder, text=True)
    assert_one_line_with(printed, "queue.toml is good", "1 task", "5 worker processes")
    assert set(project.folder.iterdir()) == before

    job = project.task("divide").enqueue(n=1)
    assert project.start("--check").wait() == 0
    assert job.refresh().state == "pending"


def test_processes_overrides_the_file(project):
    supervisor = project.write(JOBS, "processes = 1").start("--processes", "3").ready()
    assert len(supervisor.workers()) == 3
    assert supervisor.stop() == 0


def test_processes_must_be_at_least_one(sqlite_project):
    supervisor = sqlite_project.write(JOBS).start("--processes", "0")
    assert supervisor.wait() == 2
    assert "--processes" in supervisor.log.read_text()


def test_drain_runs_what_is_due_and_what_that_enqueues_and_leaves_the_rest(project):
    project.write(
        JOBS
        + """
@walq.task
def chain(left: int):
    if left:
        chain.enqueue(left - 1)
"""
    )
    project.task("chain").enqueue(left=20)
    failing = project.task("divide").enqueue(n=0)
    project.task("divide").using(delay="1h").enqueue(n=1)
    project.task("divide").using(queue="resting").enqueue(n=1)
    project.client.pause(queue="resting")

    assert project.drain().tree() == []
    counts = {str(state): count for state, count in project.client.stats().counts.items() if count}
    assert counts == {"completed": 21, "failed": 1, "scheduled": 1, "pending": 1}
    assert failing.refresh().attempts == 2


@pytest.mark.parametrize("concurrency", [1, 3])
def test_every_log_line_about_a_job_carries_its_id_and_task(project, concurrency):
    project.write(
        JOBS
        + """
import logging, structlog

@walq.task
def chatty(n: int):
    logging.getLogger("shop").info("from logging %d", n)
    structlog.get_logger().info(f"from structlog {n}")

@walq.task
async def chatty_async(n: int):
    await asyncio.sleep(0.001)
    chatty(n)
""",
        f"concurrency = {concurrency}",
    )
    jobs = [project.task("chatty_async" if n % 2 else "chatty").enqueue(n=n) for n in range(8)]
    failing = project.task("divide").enqueue(n=0)
    supervisor = project.drain()

    def about(event):
        return sorted((line["job_id"], line["task"]) for line in supervisor.events(event))

    for n, job in enumerate(jobs):
        assert about(f"from logging {n}") == about(f"from structlog {n}") == [(job.id, job.task)]
    assert about("job completed") == [(job.id, job.task) for job in jobs]
    assert about("job will be retried") == about("job failed") == [(failing.id, "jobs.divide")]
    assert "ZeroDivisionError" in supervisor.events("job failed")[0]["exception"]
    assert ["job_id" in line for line in supervisor.events("worker stopping")] == [False, False]
    lines = json_lines(supervisor.log)
    assert len(lines) == len(supervisor.log.read_text().splitlines())
    assert all({"timestamp", "level", "pid"} <= line.keys() for line in lines)


@pytest.mark.parametrize(
    "command",
    [
        "walq backup postgresql://app:kw4x@/none",
        "walq stats --config postgresql://app:kw4x@/none",
        "walq copy a b postgresql:///none?password=kw4x",
        'walq copy "postgresql+psycopg://app:kw4x@/none" b',
        "walq copy app:kw4x@none/none b",
        "walq-supervise --config postgresql://app:kw4x@/none",
        "walq-supervise postgresql://app:kw4x@/none",
    ],
)
def test_a_url_in_the_wrong_place_is_refused_without_its_password(sqlite_project, command):
    sqlite_project.write(JOBS).client.stats()
    program, *arguments = command.split()
    done = subprocess.run([BIN / program, *arguments], cwd=sqlite_project.folder, capture_output=True, text=True)
    assert done.returncode and "walq" in done.stderr and "Traceback" not in done.stderr
    assert "kw4x" not in done.stdout + done.stderr
