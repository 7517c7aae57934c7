"""Jobs that cannot run cost a claim nothing, whatever the planner believes. The server counts the pages it reads."""

import json
import re

import pytest

import walq

from . import drivers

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
# State, queue, task, group, rate key and due time. All outrank the jobs that can run.
KINDS = {
    "future": "'scheduled', 'default', 'plain', '', '', 4e9",
    "blocked": "'blocked', 'default', 'plain', '', '', 1",
    "finished": "'completed', 'default', 'plain', '', '', 4e9",
    "paused": "'pending', 'paused', 'plain', '', '', 1",
    "unknown task": "'pending', 'default', 'unknown', '', '', 1",
    "full group": "'pending', 'default', 'plain', 'full', '', 1",
    "spent rate": "'pending', 'default', 'rated', '', 'spent', 1",
}
MOST_PAGES, MOST_ROWS = 300, 1000


def add_jobs(url, kind, count):
    drivers.run(
        url,
        f"""INSERT INTO walq_jobs (state, queue, task, group_name, rate_key, due, priority, enqueued_at, args)
        SELECT {kind}, 9, 1, '{{}}' FROM generate_series(1, {count})""",
    )


def add_bystanders(url, each):
    for kind in KINDS.values():
        add_jobs(url, kind, each)
    # Groups and rate keys in number make the lanes a large table too.
    drivers.run(
        url,
        f"""WITH jobs AS (
            INSERT INTO walq_jobs (state, queue, task, group_name, rate_key, due, priority, enqueued_at, args)
            SELECT 'pending', 'default', 'unknown', 'g' || n, 'k' || n, 1, 9, 1, '{{}}'
            FROM generate_series(1, {each}) AS n RETURNING *
        ) INSERT INTO walq_lanes
            (queue, group_name, task, rate_key, grouped, priority, turn, tie, group_limit, limit_from)
        SELECT queue, group_name, task, key, (key = '')::integer, 9, 1, id, 1, id
        FROM jobs, unnest(ARRAY['', rate_key]) AS key""",
    )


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
        if re.search(r"SELECT walq_lock_lanes|OFFSET \$", entry["Query Text"]):
            continue  # The first is logged by its parts. The second is retention, counting up to its limit.
        if pages > MOST_PAGES or rows > MOST_ROWS:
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

    def work(name):
        ways = [{}, {"group": name}, {"unique": name}, {"ttl": "1h"}, {"delay": 0.0001}, {"rate_key": name}]
        jobs = walq.enqueue_many(plain.using(**way).prepare() for way in ways * 3)
        jobs.append(plain.using(after=[jobs[0]]).enqueue())
        jobs.append(rated.using(group=name, rate_key=name).enqueue())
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
        for table in ("jobs", "lanes"):
            drivers.run(postgres_url, f"ALTER TABLE walq_{table} SET (autovacuum_enabled = off)")
        if statistics == "of an empty queue":
            analyze()
        if statistics == "of a drained queue":
            add_jobs(postgres_url, KINDS["finished"], BYSTANDERS)
            analyze()
        client.pause(queue="paused")
        holder = plain.using(group="full", priority=9).enqueue()
        walq.enqueue_many(rated.using(rate_key="spent", priority=9).prepare() for _ in range(3))
        drivers.run(postgres_url, "UPDATE walq_jobs SET state = 'running', token = 1 WHERE id = ?", [holder.id])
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
        assert wasteful(cluster.log.read_bytes()[start:].decode()) == {}
