import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest

from walq import storage
from walq.testing import StorageConformance
from walq.testing.conformance.rig import job
from walq.testing.conformance.workers import _hears


class TestDatabase(StorageConformance):
    @pytest.fixture
    def open_storage(self, database):
        return partial(storage.open_storage, database)


class TestMemory(StorageConformance):
    @pytest.fixture
    def open_storage(self):
        return partial(storage.open_storage, ":memory:")


def test_importing_walq_testing_needs_no_pytest():
    code = "import sys, walq.testing; print('pytest' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_the_suite_hears_a_notification_that_follows_another_queues(postgres_url):
    with closing(storage.open_storage(postgres_url)) as queue, closing(queue.listen(["q"])) as listener:
        queue.insert([job(queue="other")])
        clear = listener.clear
        listener.clear = lambda: clear() or not queue.insert([job(queue="q")]).ids
        assert _hears(listener)
