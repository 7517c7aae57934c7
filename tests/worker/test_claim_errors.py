"""Storage that fails part of the way through a worker's recording and claiming."""

import pytest

import walq
from walq.storage import Settings
from walq.storage.sql.store import SqlStorage
from walq.storage.sqlite.database import SqliteDatabase

from ..support.harness import until


class Failing(SqlStorage):
    syncs_fail = False
    failed_syncs = 0
    fail_after_an_outcome = _armed = False

    def sync(self):
        if self.syncs_fail:
            self.failed_syncs += 1
            raise walq.CommitUnknown("the sync failed")
        super().sync()

    def _record_and_look(self, worker, report, claim, result, lock_timeout):
        if self._armed:
            self._armed = self.fail_after_an_outcome = False
            raise walq.StorageError("the disk has hiccups")
        super()._record_and_look(worker, report, claim, result, lock_timeout)
        self._armed = bool(self.fail_after_an_outcome and report.outcomes and claim and claim.again)


@pytest.fixture
def storage(tmp_path):
    storage = Failing(SqliteDatabase(str(tmp_path / "queue.db"), Settings()))
    with walq.Client(storage) as client:
        walq.configure(client)
        yield storage


@pytest.mark.parametrize("concurrency", [1, 3])
def test_no_job_of_an_ordered_group_starts_until_a_sync_has_worked(storage, concurrency):
    ran = []

    @walq.task(name="deliver", group="g", ordered=True)
    def deliver(n: int):
        ran.append(n)
        storage.syncs_fail = n == 0

    *_, last = [deliver.enqueue(n) for n in range(3)]
    with walq.Worker(concurrency=concurrency):
        until(lambda: storage.failed_syncs >= 3)
        assert ran == [0]
        storage.syncs_fail = False
        last.wait(30)
    assert ran == [0, 1, 2]


def test_a_failure_is_announced_although_the_claim_after_it_goes_wrong(storage):
    failures = []
    walq.events.listeners[walq.events.JobFailed].append(failures.append)

    @walq.task(name="paused")
    def paused(): ...

    @walq.task(name="fails")
    def fails():
        paused.enqueue()  # Setting it aside takes the next claim a second transaction.
        storage.fail_after_an_outcome = True
        raise ValueError

    walq.get_client().pause(task=paused)
    job = fails.enqueue()
    walq.Worker().drain()
    assert not storage.fail_after_an_outcome
    assert [event.job_id for event in failures] == [job.id]
