"""However a job fails, and however often, its outcome is recorded."""

AWKWARD = r"""
class Unprintable(Exception):
    def __str__(self):
        raise SystemExit("no text")
    __repr__ = __str__

@walq.task
def awkward(kind: str):
    raise {
        "unprintable": Unprintable(),
        "surrogate": ValueError("a\udc80b"),
        "nul": ValueError("a\0b"),
        "huge": ValueError("x" * 5_000_000),
    }[kind]
"""


def test_an_exception_that_cannot_be_printed_or_encoded_is_recorded(project):
    causes = {
        "unprintable": "Unprintable: <its text cannot be printed>",
        "surrogate": r"ValueError: a\udc80b",
        "nul": r"ValueError: a\x00b",
        "huge": "ValueError: xxx",
    }
    project.write(AWKWARD)
    jobs = {kind: project.task("awkward").enqueue(kind=kind) for kind in causes}
    supervisor = project.drain()

    for kind, job in jobs.items():
        job = job.refresh()
        assert (job.state, job.attempts, job.crashes) == ("failed", 1, 0)
        assert job.errors[0].cause.startswith(causes[kind])
        assert len(job.errors[0].cause) < 10_000
    assert len(supervisor.events("job failed")) == len(causes)


def test_attempt_five_thousand_is_recorded_and_backs_off_by_the_maximum(project):
    project.write("@walq.task(max_attempts=10_000)\ndef stubborn():\n    raise ValueError('again')")
    job, storage = project.task("stubborn").enqueue(), project.client.storage
    # Stand in for the first 4,999 attempts, whose waits would add up to months.
    with storage.database.write() as session:
        session.run("UPDATE walq_jobs SET attempts = 4999")
    project.drain()

    job = job.refresh()
    (error,) = job.errors
    assert (job.state, job.attempts, error.attempt, error.cause) == ("scheduled", 5000, 5000, "ValueError: again")
    assert 0.7 * 3600 < (job.run_at - error.time).total_seconds() < 1.3 * 3600
