import subprocess
import sys
from functools import partial

import pytest

from walq import storage
from walq.testing import StorageConformance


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
