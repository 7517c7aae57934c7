"""Jobs that cannot run cost a claim nothing, whatever the planner believes. The server counts the pages it reads."""

import json
import re

import pytest

import walq
from walq.storage.sql.admission import HIDDEN, UNPLACED, park_of
from walq.storage.sql.parking import NEVER

from ...support import drivers

BYSTANDERS = 10_000
EXPLAIN = [
    "LOAD 'auto_explain'",
    "SET auto_explain.log_min_duration = 0",
    "SET auto_explain.log_analyze = on",
    "SET auto_explain.log_timing = off",
    "SET auto_explain.log_buffers = on",
    "SET auto_explain.log_nested_statements = on",
    "SET auto_explain.log_format = json",
]
# State, queue, task, group, rate key, due time and park. All outrank the jobs that can run.
KINDS = {
    "future": "'scheduled', 'default', 'plain', '', '', 4e9, 0",
    "blocked": "'blocked', 'default', 'plain', '', '', 1, 0",
    "finished": "'completed', 'default', 'plain', '', '', 4e9, 0",
    "paused": "'pending', 'paused', 'plain', '', '', 1, 0",
    "unknown task": f"'pending', 'default', 'unknown', '', '', 1, {park_of('unknown')}",
    "full group": "'pending', 'default', 'plain', 'full', '', 1, 0",
    "spent rate": f"'pending', 'default', 'rated', '', 'spent', 1, {park_of('rated', 'spent')}",
    "unpublished task": f"'pending', 'default', 'unpublished', '', '', 1, {UNPLACED}",
}
MOST_PAGES, MOST_ROWS = 300, 1000
SWEEP = 4500, 3000


def add_jobs(url, kind, count):
    drivers.run(
        url,
        f"""INSERT INTO walq_jobs (state, queue, task, group_name, rate_key, due, park, priority, enqueued_at, args)
        SELECT {kind}, 9, 1, '{{}}' FROM generate_series(1, {count})""",
    )


def add_bystanders(url, each):
    for kind in KINDS.values():
        add_jobs(url, kind, each)
    # Parked groups, spent rate keys and stopped ordered groups in number make the other tables and indexes large too.
    columns = "state, queue, task, group_name, rate_key, due, priority, enqueued_at, args, park, ordered, place"
    for sql in [
        f"""INSERT INTO walq_jobs ({columns})
        SELECT 'pending', 'default', 'rated', 'g' || n, 'k' || n, 1, 9, 1, '{{}}', n, 0, NULL FROM each""",
        """INSERT INTO walq_groups (name, queue, park, priority, turn)
        SELECT 'g' || n, 'default', park, nullif(9 * sign(park), 0), n FROM each, unnest(ARRAY[0, n]) AS park""",
        """INSERT INTO walq_parks (park, queue, task, rate_key, priority, opens_at)
        SELECT n, 'default', 'rated', 'k' || n, 9, 4e9 FROM each""",
        f"""INSERT INTO walq_jobs ({columns})
        SELECT state, 'default', 'plain', 'o' || n, '', 1, 9, 1, '{{}}', park, 1, place
        FROM each, (VALUES ('failed', 0, 0), ('pending', {HIDDEN}, NULL)) AS pair (state, park, place)""",
        "INSERT INTO walq_pauses SELECT kind, 'idle' || n FROM each, unnest(ARRAY['queue', 'task']) AS kind",
        f"INSERT INTO walq_parks VALUES ({park_of('unknown')}, 'default', 'unknown', '', 9, 0, {NEVER})",
    ]:
        drivers.run(url, f"WITH each (n) AS (SELECT generate_series(1, {each})) {sql}")


def nodes(plan):
    yield plan
    for child in plan.get("Plans", ()):
        yield from nodes(child)


def wasteful(log):
    """The statements that read many pages, or that read many rows only to pass over them."""
    found, count = {}, 0
    for match in re.finditer(r"plan:\s*(?=\{)", log):
        entry, count = json.JSONDecoder().raw_decode(log, match.end())[0], count + 1
        pages = entry["Plan"]["Shared Hit Blocks"] + entry["Plan"]["Shared Read Blocks"]
        steps = list(nodes(entry["Plan"]))
        rows = sum(
            (step["Actual Rows"] + step.get("Rows Removed by Filter", 0)) * step["Actual Loops"] for step in steps
        )
        if re.search(r"walq_[a-z_]+\(|OFFSET \$", entry["Query Text"]):
            continue  # A function is logged by its parts. The second is retention, counting up to its limit.
        # The keeper's check of admission goes through the groups and parks on purpose, a page of 200 at a time.
        sweeping = re.search(r"RECURSIVE s \(id, n\)|, park\) > \(|queue\) > \(", entry["Query Text"])
        most_pages, most_rows = SWEEP if sweeping else (MOST_PAGES, MOST_ROWS)
        if pages > most_pages or rows > most_rows:
            indexes = [step.get("Index Name", step["Node Type"]) for step in steps if "Scan" in step["Node Type"]]
            found[" ".join(entry["Query Text"].split())] = (pages, rows, indexes)
    assert count > 100
    return found


@pytest.mark.parametrize("statistics", ["none", "of an empty queue", "of a small queue", "of a drained queue", "fresh"])
def test_no_statement_of_a_working_queue_reads_the_jobs_that_cannot_run(cluster, postgres_url, statistics):
    @walq.task(name="plain", max_attempts=2, backoff=walq.Backoff(base=0))
    def plain(fail: bool = False) -> bool:
        assert not fail
        return True

    @walq.task(name="rated", rate="2/h")
    def rated(): ...

    @walq.batch_task(name="items", size=2)
    def items(numbers: list[int]): ...

    def late(): ...

    def work(name):
        ways = [{}, {"group": name}, {"unique": name}, {"ttl": "1h"}, {"delay": 0.0001}, {"rate_key": name}]
        ways.append({"group": f"ordered {name}", "ordered": True})
        jobs = walq.enqueue_many(plain.using(**way).prepare() for way in ways * 3)
        jobs.append(plain.using(after=[jobs[0]]).enqueue())
        jobs.append(rated.using(group=name, rate_key=name).enqueue())
        jobs += [items.enqueue(1), items.using(group=name).enqueue(2), walq.ref("late").enqueue()]
        walq.task(name="late", group="late")(late)
        failing, cancelled = plain.enqueue(fail=True), plain.using(group=name).enqueue()
        client.cancel(cancelled.id)
        walq.Worker(client).drain()
        assert {job.refresh().state for job in jobs} == {"completed"} and failing.refresh().state == "failed"
        client.retry(failing.id)
        client.reschedule(failing.id, delay="1h")
        client.delete(failing.id)

    def analyze():
        with drivers.connect(postgres_url) as connection:
            connection.autocommit = True
            connection.execute("VACUUM ANALYZE")

    with walq.Client(postgres_url, initialization=EXPLAIN) as client:
        walq.configure(client)
        for table in ("jobs", "groups", "parks", "pauses", "admissions", "starts"):
            drivers.run(postgres_url, f"ALTER TABLE walq_{table} SET (autovacuum_enabled = off)")
        if statistics == "of an empty queue":
            analyze()
        if statistics == "of a drained queue":
            add_jobs(postgres_url, KINDS["finished"], BYSTANDERS)
            analyze()
        client.pause(queue="paused")
        holder = plain.using(group="full", priority=9).enqueue()
        walq.enqueue_many(rated.using(rate_key="spent", priority=9).prepare() for _ in range(3))
        drivers.run(
            postgres_url, "UPDATE walq_jobs SET state = 'running', token = 1, slot = 1 WHERE id = ?", [holder.id]
        )
        plain.using(group="full", priority=9).enqueue()
        if statistics == "of a small queue":
            analyze()
        for name in "ab":  # Statements are prepared, and their plans kept, while the tables are still tiny.
            work(name)
        add_bystanders(postgres_url, BYSTANDERS)
        if statistics == "fresh":
            analyze()
        start = cluster.log.stat().st_size
        work("c")
        found = wasteful(cluster.log.read_bytes()[start:].decode())
        assert not found, "\n".join(map(str, found.items()))
