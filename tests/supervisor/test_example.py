"""The example that `make run` starts."""

import shutil
from pathlib import Path

import pytest

from ..support.harness import until

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def example(sqlite_project):
    for name in ("queue.toml", "example_jobs.py"):
        shutil.copy(CONFIGS / name, sqlite_project.folder)
    return sqlite_project


def test_the_example_feeds_itself_and_shows_jobs_completing(example):
    supervisor = example.start()
    until(lambda: supervisor.log.read_text().count("job completed") >= 4, what="a sample and its three files")
    assert supervisor.stop() == 0

    jobs = list(example.client.jobs("completed", task="example_jobs.analyse"))
    assert jobs
    for job in jobs:
        path = Path(job.args["path"])
        assert job.result["lines"] == len(path.read_bytes().splitlines())
        assert f"file={path.name}" in supervisor.log.read_text()
    assert example.client.stats()["failed"] == 0


def test_the_example_analyses_a_file_it_is_given(example):
    source = example.folder / "source.py"
    source.write_text("def one():\n    async def two(): ...\n" + "# filler\n" * 98)
    job = example.client.enqueue("example_jobs.analyse", path=str(source))
    example.drain()

    result = job.wait(timeout=5)
    assert (result["lines"], result["functions"]) == (100, 2)
    assert 0 < result["compressed_bytes"] < source.stat().st_size / 5
