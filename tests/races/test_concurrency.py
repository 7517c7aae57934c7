"""Several jobs in one worker: on threads, on one event loop, and who is charged when it dies."""

import pytest

from ..support.harness import until
from ..support.operating import FREE, charges


def test_threads_and_coroutines_share_one_limit_and_reach_it(project):
    jobs = """
    import threading

    lock, inside, full = threading.Lock(), set(), threading.Event()

    def enter(n):
        with lock:
            inside.add(walq.current_job().id)
            note("entered", n=n, inside=len(inside), main=threading.current_thread() is threading.main_thread())
            if len(inside) == 6:
                full.set()

    def leave():
        with lock:
            inside.remove(walq.current_job().id)
        return walq.current_job().id

    @walq.task
    def plain(n: int):
        enter(n)
        full.wait()
        time.sleep(0.002)
        return leave()

    @walq.task
    async def coroutine(n: int):
        enter(n)
        while not full.is_set():
            await asyncio.sleep(0.002)
        await asyncio.sleep(0.002)
        return leave()
    """
    project.write(jobs, "processes = 1\nconcurrency = 6")
    tasks = [project.task("plain"), project.task("coroutine")]
    enqueued = project.client.enqueue_many(tasks[n % 2].prepare(n=n) for n in range(300))
    project.drain()
    entered = project.ledger("entered")
    assert sorted(line["n"] for line in entered) == list(range(300))
    assert max(line["inside"] for line in entered) == 6
    assert all(line["main"] == bool(line["n"] % 2) for line in entered)
    assert all(job.refresh().result == job.id for job in enqueued)


@pytest.mark.parametrize("prefix", ["", "async "], ids=["threads", "coroutines"])
def test_after_a_crash_each_suspect_runs_alone_and_only_the_guilty_one_is_charged(project, prefix):
    jobs = f"""
    inside = set()

    @walq.task(max_crashes=2)
    {prefix}def work(name: str):
        inside.add(name)
        note("began", name=name)
        while not os.path.exists(HERE + "/gate-crashed"):
            if name == "guilty" and len(inside) == 4:
                open(HERE + "/gate-crashed", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            {"await asyncio" if prefix else "time"}.sleep(0.2 if name != "guilty" else 0.005)
        {"await asyncio" if prefix else "time"}.sleep(0.02)
        note("company", name=name, inside=sorted(inside))
        if name == "guilty":
            os.kill(os.getpid(), signal.SIGKILL)
        inside.remove(name)
    """
    project.write(jobs, "processes = 1\nconcurrency = 4")
    names = ["a", "guilty", "b", "c", *(f"later-{n}" for n in range(8))]
    enqueued = {name: project.task("work").enqueue(name=name) for name in names}
    project.drain()
    guilty = enqueued.pop("guilty").refresh()
    assert (guilty.state, guilty.crashes) == ("failed", 2)
    assert all("SIGKILL" in error.cause for error in guilty.errors)
    assert {name: charges(job) for name, job in enqueued.items()} == dict.fromkeys(enqueued, FREE)
    company = project.ledger("company")
    suspects = [line["inside"] for line in company if line["name"] in names[:4]]
    assert sorted(suspects) == [["a"], ["b"], ["c"], ["guilty"], ["guilty"]]
    assert max(len(line["inside"]) for line in company) > 1


def test_a_suspect_that_cannot_yet_run_alone_does_not_stop_the_queue(project):
    jobs = """
    @walq.task
    def hold(name: str):
        note(name)
        gate(name)

    @walq.task
    def quick(): pass
    """
    project.write(jobs, "processes = 1\nconcurrency = 3")
    supervisor = project.start().ready()
    held = [project.task("hold").enqueue(name="suspect") for _ in range(2)]
    until(lambda: len(project.ledger("suspect")) == 2)
    project.client.pause(queue="default")
    supervisor.kill_tree()
    project.start().ready()
    long = project.task("hold").using(queue="other").enqueue(name="long")
    until(lambda: project.ledger("long") and all(job.refresh().state == "pending" for job in held))
    project.client.resume(queue="default")

    project.task("quick").enqueue().wait(30)
    assert len(project.ledger("suspect")) == 2
    project.open_gate("long")
    project.open_gate("suspect")
    for job in [long, *held]:
        job.wait(30)
        assert charges(job) == FREE


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_handler_that_exits_or_cancels_itself_fails_only_its_own_job(project, concurrency):
    jobs = """
    @walq.task
    def exits(): sys.exit(3)

    @walq.task
    async def exits_async(): sys.exit(3)

    @walq.task
    async def cancels_itself():
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    @walq.task
    async def fine(): await asyncio.sleep(0.05)
    """
    project.write(jobs, f"processes = 1\nconcurrency = {concurrency}")
    fine, *odd = [project.task(name).enqueue() for name in ("fine", "exits", "exits_async", "cancels_itself")]
    supervisor = project.drain()
    assert [charges(job) for job in odd] == [(1, 0, ["error"])] * 3
    assert charges(fine) == FREE
    assert len(supervisor.events("worker started")) == 1


def test_thousands_of_async_jobs_share_one_connection_on_one_loop_and_leak_no_descriptor(project):
    jobs = """
    import socket

    class Echo:
        \"""Like an HTTP client, it works only on the loop that it was opened on.\"""

        async def open(self):
            near, far = socket.socketpair()
            asyncio.get_running_loop().add_reader(far, lambda: far.sendall(far.recv(100)))
            self.reader, self.writer = await asyncio.open_connection(sock=near)
            self.lock, self.loop = asyncio.Lock(), asyncio.get_running_loop()

        async def ask(self, n):
            async with self.lock:
                self.writer.write(b"%d\\n" % n)
                return int(await self.reader.readline())

    echo = Echo()
    walq.on_worker_start(echo.open)

    @walq.task
    async def ask(n: int):
        answer = await echo.ask(n)
        return [answer, asyncio.get_running_loop() is echo.loop, os.getpid(), len(os.listdir("/proc/self/fd"))]
    """
    project.write(jobs, 'concurrency = 100\n[log]\nlevel = "warning"')
    ask = project.task("ask")
    project.client.enqueue_many(ask.prepare(n=n) for n in range(5000))
    supervisor = project.drain()
    answers, same_loop, pids, descriptors = zip(*(job.result for job in project.client.jobs()), strict=True)
    assert list(answers) == list(range(5000))
    assert all(same_loop)
    assert len(set(pids)) <= 2
    assert max(descriptors) - min(descriptors) < 10
    assert supervisor.log.read_text() == ""


def test_a_job_that_takes_the_gil_while_its_worker_holds_the_write_lock_does_not_lock_everyone_out(sqlite_project):
    jobs = """
    import ctypes, gc, sqlite3, threading

    @walq.task
    def hog():
        if os.path.exists(HERE + "/ledger.jsonl"):
            return
        writing = threading.Event()

        def trace(sql):
            if "UPDATE" in sql:
                writing.set()
                time.sleep(1)

        gc.unfreeze()
        for thing in gc.get_objects():
            if type(thing) is sqlite3.Connection:
                thing.set_trace_callback(trace)
        note("waiting")
        writing.wait()
        note("hogging")
        ctypes.PyDLL(None).sleep(600)  # PyDLL keeps the GIL.

    @walq.task
    def quick(): pass
    """
    project = sqlite_project.write(jobs, "processes = 1\nconcurrency = 4")
    project.start().ready()
    hog = project.task("hog").enqueue()
    until(lambda: project.ledger("waiting"))
    first = project.task("quick").enqueue()
    until(lambda: project.ledger("hogging"))
    second = project.task("quick").enqueue()
    for job in (hog, first, second):
        job.wait(30)
        assert charges(job) == FREE
