"""Every stated limit, at its edge and far over, in processes whose address space is capped."""

import resource
import subprocess
import sys
import textwrap

import pytest

from .support.harness import BIN

CAP = 1536 * 2**20
JOBS = """
MIB = 2**20

def nest(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value

@walq.task
def echo(value):
    return value

@walq.task
def text(size: int) -> str:
    return "x" * size

@walq.task
def nested(depth: int):
    return nest(depth)

@walq.task(group="{key}", unique="{key}", rate_key="{key}", rate="100/s")
def keyed(key: str) -> int:
    return len(key)

@walq.task
def complains(size: int):
    walq.current_job().progress(1, note="x" * size)
    raise ValueError("x" * size)

@walq.batch_task(size=1000, wait="1h")
def batch(items: list[int]):
    note("batch", size=len(items))
"""
PRELUDE = """\
import asyncio, datetime, pytest, walq
from jobs import *
client = walq.get_client()

def refused(cause, call, *args, **kwargs):
    with pytest.raises((walq.InvalidArguments, walq.InvalidOption), match=cause) as caught:
        call(*args, **kwargs)
    assert len(str(caught.value)) < 500, "the message repeats the input"
"""


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))


def capped(project, *command):
    return subprocess.run(command, cwd=project.folder, capture_output=True, text=True, preexec_fn=cap, timeout=100)


def produce(project, code):
    done = capped(project, sys.executable, "-c", PRELUDE + textwrap.dedent(code))
    assert done.returncode == 0, done.stderr[-3000:]


def drain(project):
    """Run the jobs in a capped worker, which must survive them, and return them in order."""
    supervisor = project.start("--drain", preexec_fn=cap)
    assert supervisor.wait(100) == 0
    assert not supervisor.events("worker died")
    return list(project.client.jobs())


@pytest.fixture
def queue(project):
    return project.write(JOBS, "processes = 1")


def test_the_cap_is_felt(sqlite_project):
    assert "MemoryError" in capped(sqlite_project, sys.executable, "-c", f"bytearray({CAP})").stderr


def test_arguments_and_results_may_have_16_mib(queue):
    code = """
    room = 16 * MIB - len('{"value":""}')
    echo.enqueue("x" * room)
    for value in ("x" * (room + 1), "é" * (9 * MIB), "x" * (300 * MIB), [0] * (20 * MIB)):
        refused("16 MiB", echo.enqueue, value)
        refused("16 MiB", walq.ref("elsewhere.echo").enqueue, value=value)
    for size in (16 * MIB - 2, 16 * MIB - 1, 300 * MIB):
        text.enqueue(size)
    """
    produce(queue, code)
    echoed, fits, *over = drain(queue)
    assert (len(echoed.result), len(fits.result)) == (2**24 - 12, 2**24 - 2)
    assert [(job.state, "16 MiB" in job.errors[0].cause) for job in over] == [("failed", True)] * 2


def test_a_small_value_whose_json_would_be_vast_is_refused(queue):
    produce(queue, 'refused("16 MiB", echo.enqueue, ["x" * MIB] * 4000)')
    assert not list(queue.client.jobs())


def test_arguments_and_results_may_nest_100_deep(queue):
    code = """
    echo.enqueue(nest(100))
    (loop := []).append(loop)
    for value in (nest(101), nest(1_000_000), loop):
        refused("limit of 100", echo.enqueue, value)
        refused("limit of 100", walq.ref("elsewhere.echo").enqueue, value=value)
    for depth in (100, 101, 1_000_000):
        nested.enqueue(depth)
    """
    produce(queue, code)
    echoed, fits, *over = drain(queue)
    assert str(echoed.result) == str(fits.result) == "[" * 100 + "0" + "]" * 100
    assert [(job.state, "limit of 100" in job.errors[0].cause) for job in over] == [("failed", True)] * 2


def test_names_and_keys_may_have_1024_bytes(queue):
    code = """
    import random
    noise = lambda: random.randbytes(512).hex()  # So that no index can compress it.
    random.seed(1)
    echo.using(queue=noise(), group=noise(), unique=noise()).enqueue(1)
    keyed.enqueue(noise())
    keyed.enqueue("é" * 512)
    client.schedule(noise(), echo.prepare(1), walq.Every("1h"))
    client.set_group_limit(noise(), 2, queue=noise())
    client.pause(queue=noise())
    for name in ("x" * 1025, "é" * 513, "x" * (200 * MIB)):
        for option in ("queue", "group", "unique", "rate_key"):
            refused("1,024 bytes", echo.using, **{option: name})
        refused("1,024 bytes|16 MiB", keyed.enqueue, name)
        refused("1,024 bytes", walq.ref, name)
        refused("1,024 bytes", walq.task(name=name), nest)
        refused("1,024 bytes", client.schedule, name, echo.prepare(1), walq.Every("1h"))
        refused("1,024 bytes", client.set_group_limit, name, 2)
        refused("1,024 bytes", client.pause, queue=name)
    """
    produce(queue, code)
    assert [job.result for job in drain(queue)] == [1, 1024, 512]


def test_all_names_and_keys_of_one_job_may_be_long_together(project):
    jobs = """
    import random
    random.seed(1)
    name, queue, group, rate_key, unique = (random.randbytes(512).hex() for _ in range(5))

    @walq.task(name=name, queue=queue, group=group, unique=unique, rate_key=rate_key, rate="1/s")
    def longest() -> int:
        return 1
    """
    project.write(jobs, "processes = 1")
    produce(project, "longest.enqueue(), longest.using(unique=None).enqueue()")
    assert [job.result for job in drain(project)] == [1, 1]


def test_durations_may_last_100_years_and_numbers_fill_32_bits(queue):
    code = """
    century, most = "36500d", 2**31 - 1
    echo.using(timeout=century, ttl=century, priority=most, max_attempts=most, max_crashes=most).enqueue(1)
    echo.using(priority=-most, group="g", group_limit=most).enqueue(2)
    echo.using(delay=century).enqueue(3)
    for option in ("delay", "timeout", "ttl", "debounce"):
        for value in ("36501d", 1e300, 10**400, 10**5000, datetime.timedelta.max, "9" * (100 * MIB) + "s"):
            refused("100 years|not a duration|digits", echo.using, **{option: value})
    for option in ("priority", "max_attempts", "max_crashes", "group_limit"):
        for value in (most + 1, 10**400):
            refused("whole number", echo.using, **{option: value})
    walq.Every("10ms")
    for every in ("9ms", 1e-300):
        refused("10 ?ms", walq.Every, every)
    """
    produce(queue, code)
    first, second, distant = drain(queue)
    assert (first.result, second.result, distant.state) == (1, 2, "scheduled")
    assert round((distant.run_at - distant.enqueued_at).total_seconds() / 86400) == 36500


def test_a_batch_may_have_1000_items(queue):
    code = """
    walq.enqueue_many(batch.prepare(n) for n in range(2000))
    for size in (1001, 10**30):
        refused("1,000", walq.batch_task, size=size)
    """
    produce(queue, code)
    assert {job.state for job in drain(queue)} == {"completed"}
    assert [line["size"] for line in queue.ledger("batch")] == [1000, 1000]


def test_a_vast_error_or_progress_note_is_cut_short(queue):
    produce(queue, "complains.enqueue(100 * MIB)")
    (job,) = drain(queue)
    assert job.errors[0].cause.startswith("ValueError: xxx")
    assert len(job.errors[0].cause) + len(job.errors[0].traceback) + len(job.progress.note) < 40_000


def test_an_async_client_takes_1024_calls_at_once(queue):
    code = """
    async def main():
        calls = walq.AsyncClient(client)
        made = [asyncio.ensure_future(calls.enqueue_many(slowly())) for _ in range(20_000)]
        await asyncio.wait(made[-1:])
        all_made.set()
        answers = await asyncio.gather(*made, return_exceptions=True)
        assert [type(answer) for answer in answers] == [list] * 1024 + [walq.Overloaded] * (20_000 - 1024)

    def slowly():
        all_made.wait()  # Or a call could end, and make room, before the last is made.
        yield echo.prepare(1)

    import threading
    all_made = threading.Event()
    asyncio.run(main())
    """
    produce(queue, code)


def test_a_process_may_run_5000_jobs_at_once(project):
    jobs = """
    everyone = asyncio.Barrier(5000)

    @walq.task(timeout="60s")
    async def meet():
        await everyone.wait()
    """
    project.write(jobs, "processes = 1\nconcurrency = 5000")
    produce(project, "walq.enqueue_many(meet.prepare() for _ in range(5000))")
    assert [job.state for job in drain(project)] == ["completed"] * 5000


def test_settings_are_taken_at_their_limits_and_refused_beyond(sqlite_project):
    def check(settings):
        project = sqlite_project.write("@walq.task\ndef work(): ...", settings)
        return capped(project, BIN / "walq-supervise", "--config", project.config, "--check")

    done = check(f'processes = 512\nconcurrency = 5000\nlease = "200ms"\nmax_memory = "1MB"\n#{"x" * (2**20 - 1000)}')
    assert done.returncode == 0, done.stderr
    for cause, settings in [
        ("512", ["processes = 513", f"processes = {10**18}"]),
        ("5,000", ["concurrency = 5001", f"concurrency = {10**18}"]),
        ("200ms", ['lease = "199ms"']),
        ("max_memory", ['max_memory = "1023KB"']),
        ("1 MiB", ["#" + "x" * 2**20]),
    ]:
        for done in map(check, settings):
            assert (done.returncode, cause in done.stderr) == (78, True), done.stderr


def test_a_config_file_larger_than_memory_is_refused(sqlite_project):
    with sqlite_project.config.open("wb") as file:
        file.truncate(4 * CAP)
    done = capped(sqlite_project, BIN / "walq-supervise", "--config", sqlite_project.config, "--check")
    assert (done.returncode, "1 MiB" in done.stderr) == (78, True), done.stderr
