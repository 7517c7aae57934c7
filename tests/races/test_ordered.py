"""An ordered group runs its jobs one at a time and in the order of their enqueues, whatever befalls its head."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import groupby, pairwise

import psutil
import psycopg
import pytest

import walq

from ..storage.sqlite.test_sync_order import verdicts
from ..support.harness import BIN, Project, until
from ..support.operating import launcher, need_permission
from .support import BASIC, completed
from .upsets import kill_along, noted, passes_over

JOBS = (
    BASIC
    + """
SOON = walq.Backoff(base=0.02, factor=1)

@walq.task(group="customer-{customer}", ordered=True, max_attempts=3, backoff=walq.Backoff(base=0.2))
def deliver(customer: int, n: int):
    status = {2: 429, 4: 500}.get(n, 200) if first_time(f"post-{n}") else 200
    note("post", n=n, status=status)
    if status == 429:
        raise walq.Snooze(0.2)
    if status == 500:
        raise OSError("500")

def stumble(group, n):
    note("end", group=group, n=n)
    if n % 7 in (2, 5) and first_time(f"{group}-{n}"):
        raise walq.Snooze(0.01) if n % 7 == 2 else OSError("as planned")

@walq.task(max_attempts=2, backoff=SOON, max_crashes=100)
def step(group: str, n: int):
    note("start", group=group, n=n)
    time.sleep(0.005)
    stumble(group, n)

@walq.task(max_attempts=2, backoff=SOON, max_crashes=100)
async def astep(group: str, n: int):
    note("start", group=group, n=n)
    await asyncio.sleep(0.005)
    stumble(group, n)

@walq.task(group="{group}", ordered=True)
def link(name: str, group: str = "g", waits: bool = False, first: str = ""):
    note("link", name=name, group=group)
    if waits:
        gate(name)
    if first and first_time(name):
        raise walq.Snooze(0.1) if first == "snoozes" else OSError("as planned")

@walq.task
def ping(): ...
"""
)


@pytest.fixture
def postgres_project(tmp_path, postgres_url):
    with closing(Project(tmp_path, postgres_url)) as project:
        yield project


def links(project, group="g"):
    return [line["name"] for line in project.ledger("link") if line["group"] == group]


def test_webhooks_arrive_in_order_past_a_429_and_a_500(project):
    project.write(JOBS, "concurrency = 4").start().ready()
    for n in range(1, 9):
        project.task("deliver").enqueue(customer=7, n=n)
    completed(project, 8)
    posts = [(line["n"], line["status"]) for line in project.ledger("post")]
    assert posts == [(1, 200), (2, 429), (2, 200), (3, 200), (4, 500), *((n, 200) for n in range(4, 9))]


def test_many_groups_keep_their_order_in_mixed_pools_under_kills(project):
    pools = "".join(f'[[pools]]\nname = "of-{n}"\nprocesses = 1\nconcurrency = {n}\n' for n in (1, 6))
    project.write(JOBS, pools)
    supervisors = [supervisor.ready() for supervisor in (project.start(), project.start())]
    groups, length = [f"g{n}" for n in range(12)], 30

    def produce(seed):
        chance = random.Random(seed)
        with walq.Client(project.database) as client:
            for n in range(length):
                for group in groups[seed::3]:
                    options = {"priority": chance.randrange(3), "delay": chance.choice([0, 0, 0, 0.02])}
                    task = project.task(chance.choice(["step", "astep"]))
                    ordered = True if group < "g5" else "skip_failed"
                    task.using(client=client, group=group, ordered=ordered, **options).enqueue(group=group, n=n)

    with ThreadPoolExecutor() as threads:
        producers = threads.map(produce, range(3))
        kill_along(project, supervisors, "start", range(40, 300, 50))
        list(producers)
    completed(project, len(groups) * length)

    starts, ends = project.ledger("start"), project.ledger("end")
    assert any(supervisor.events("worker died") for supervisor in supervisors)
    for group in groups:
        begun = [line for line in starts if line["group"] == group]
        assert [n for n, _ in groupby(line["n"] for line in begun)] == list(range(length)), group
        both = sorted(begun + [line for line in ends if line["group"] == group], key=lambda line: line["at"])
        for before, line in pairwise(both):
            if line["event"] == "end":
                assert (before["event"], before["n"], before["pid"]) == ("start", line["n"], line["pid"]), "an overlap"
            elif line["n"] != before["n"]:
                assert before["event"] == "end", "a job was passed before it had ended"


@pytest.mark.parametrize("death", ["failed", "expired"])
def test_a_dead_head_stops_its_group_until_it_is_retried_cancelled_or_deleted(project, death):
    supervisor = project.write(JOBS).start().ready()
    client, link, remedies = project.client, project.task("link"), ("retry", "cancel", "delete")
    head = link.using(ttl="1h", run_at=datetime.now(UTC) - timedelta(hours=2)) if death == "expired" else link
    heads = {group: head.enqueue(group=group, name=f"{group} 1", first="fails") for group in remedies}
    client.enqueue_many(link.using(priority=5).prepare(group=group, name=f"{group} 2") for group in remedies)
    for job in heads.values():
        project.reaches(job, death)
    supervisor.kill_tree()
    project.start().ready()
    ran = [1] if death == "failed" else []

    for remedy, job in heads.items():
        passes_over(project)
        assert links(project, remedy) == [f"{remedy} {n}" for n in ran]
        (project.folder / f"once-{remedy} 1").touch()
        assert getattr(client, remedy)(job) == 1
        until(lambda remedy=remedy: f"{remedy} 2" in links(project, remedy), what=f"the group to go on after {remedy}")
        assert links(project, remedy) == [f"{remedy} {n}" for n in (*ran, *[1] * (remedy == "retry"), 2)]


def test_a_skipped_head_that_is_retried_joins_the_back(project):
    project.write(JOBS).start().ready()
    link = project.task("link").using(ordered="skip_failed")
    head, *_ = project.client.enqueue_many(
        [link.prepare(name="a", first="fails"), link.prepare(name="b", waits=True), link.prepare(name="c")]
    )
    noted(project, "link", 2)
    project.client.retry(head)
    link.enqueue(name="d")
    passes_over(project)
    project.open_gate("b")
    completed(project, 5)
    assert links(project) == list("abcad")


# Each job returns a tag, which reaches the log with its outcome. Its successor writes that tag as it starts.
RELAY = """
side = []

@walq.on_worker_start
def take_a_side():
    side.append(first_time("side"))

@walq.condition
def left() -> bool:
    return side[0]

@walq.condition
def right() -> bool:
    return not side[0]

def relay(n):
    if n:
        with open(HERE + "/returns", "ab", buffering=0) as returns:
            returns.write(f"<tag {n - 1}>".encode())
    note("relay")
    return f"<tag {n}>"

@walq.task(requires="left")
def on_left(n: int) -> str:
    return relay(n)

@walq.task(requires="right")
async def on_right(n: int) -> str:
    return relay(n)

@walq.task
def anywhere(n: int) -> str:
    return relay(n)
"""


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("tasks", [["anywhere"], ["on_left", "on_right"]], ids=["one worker", "two workers"])
def test_a_head_s_outcome_is_synced_before_its_successor_starts(sqlite_project, tasks, concurrency):
    """Syncs are slowed, so that a successor which did not wait for one would be sure to start first."""
    need_permission("strace", "-o", "/dev/null", "true")
    project = sqlite_project.write(BASIC + RELAY, f"processes = {len(tasks)}\nconcurrency = {concurrency}")
    trace = project.folder / "trace"
    options = "-f --seccomp-bpf -y -xx -s 8192 -e trace=pwrite64,write,fsync,fdatasync"
    options += " -e inject=fsync,fdatasync:delay_enter=30ms"
    script = f"exec strace {options} -o '{trace}' '{BIN}/walq-supervise' \"$@\""
    ordered = [project.task(task).using(group="g", ordered=True) for task in tasks]
    project.client.enqueue_many(ordered[n % len(tasks)].prepare(n=n) for n in range(13))

    traced = project.start(executable=launcher(project, script))
    completed(project, 13)
    psutil.Process(traced.pid).children()[0].terminate()
    assert traced.wait() == 0

    assert len({line["pid"] for line in project.ledger("relay")}) == len(tasks)
    assert verdicts(trace.read_text().replace(" (DELAYED)", "").splitlines()) == [True] * 12


@pytest.mark.parametrize("setback", ["snoozes", "fails"])
def test_a_late_commit_of_a_lower_id_does_not_displace_a_started_head(postgres_project, setback):
    project = postgres_project
    project.write(JOBS).start().ready()
    link = project.task("link")
    with psycopg.connect(project.database) as application:
        late = link.using(connection=application, priority=9).enqueue(name="late")
        head = link.enqueue(name="head", waits=True, first=setback)
        noted(project, "link")
    link.enqueue(name="last")
    assert late.id < head.id
    passes_over(project)
    assert links(project) == ["head"]

    project.open_gate("head")
    if setback == "fails":
        project.reaches(head, "failed")
        passes_over(project)
        project.client.retry(head)
    until(lambda: "last" in links(project), what="the last job")
    assert links(project) == ["head", "head", "late", "last"]


@pytest.mark.parametrize("ending", ["commit", "rollback"])
@pytest.mark.parametrize("target", ["head", "next"])
def test_an_open_transaction_in_ordered_groups_holds_up_no_other_and_strands_nothing(postgres_project, target, ending):
    """It changes a head that has yet to be claimed, or the job after a head that ends while it is open."""
    project = postgres_project.write(JOBS, "concurrency = 4")
    project.start().ready()
    client, link, groups = project.client, project.task("link"), ("enqueue", "cancel", "reschedule")
    if target == "head":
        client.pause(queue="default")
    else:
        client.enqueue_many(link.prepare(group=group, name="a", waits=True) for group in groups)
        noted(project, "link", 3)
    jobs = {(group, name): link.enqueue(group=group, name=name) for group in groups for name in "bc"}

    with psycopg.connect(project.database) as application, walq.Client(application) as inside:
        application.execute("SELECT 1")
        link.using(connection=application).enqueue(group="enqueue", name="d")
        assert inside.cancel(jobs["cancel", "b"]) == 1
        assert inside.reschedule(jobs["reschedule", "b"], delay=0.1) == 1
        client.resume(queue="default")
        project.open_gate("a")
        for name in "xyz":
            link.enqueue(group="other", name=name).wait(30)
        jobs["enqueue", "c"].wait(30)
        passes_over(project)
        before = ["a"] * (target == "next")
        assert (links(project, "cancel"), links(project, "reschedule")) == (before, before)
        getattr(application, ending)()

    until(lambda: not any(client.jobs(["scheduled", "pending", "running"])), what="every group to finish")
    after = {"enqueue": "bcd", "cancel": "c", "reschedule": "bc"} if ending == "commit" else dict.fromkeys(groups, "bc")
    assert {group: links(project, group) for group in groups} == {group: [*before, *after[group]] for group in groups}
