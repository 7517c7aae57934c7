"""A worker that dies in the middle of a log line, or a log that nobody reads any more, holds up nobody."""

import os
import signal
import threading

from ..support.harness import json_lines, until

JOBS = """
import logging

audit = logging.getLogger("audit")
audit.addHandler(logging.FileHandler(HERE + "/audit.log"))

@walq.task(max_crashes=1)
def shout():
    note("shouting")
    logging.getLogger("shop").warning("x" * 5_000_000)

@walq.task
def speak(n: int):
    audit.warning("spoke %d", n)
"""


def test_killing_a_worker_in_the_middle_of_a_long_line_leaves_all_logging_working(project):
    reader, writer = os.pipe()
    supervisor = project.write(JOBS).start(stderr=writer)
    os.close(writer)
    shout = project.task("shout").enqueue()
    copy = project.folder / "copy.log"
    with open(reader, "rb", buffering=0) as pipe, copy.open("wb", buffering=0) as log:
        # The line is far longer than the pipe, so its writer cannot finish while nobody reads.
        while b"x" * 100 not in (data := pipe.read(4096)):
            assert data
        os.kill(project.ledger("shouting")[0]["pid"], signal.SIGKILL)
        copier = threading.Thread(target=lambda: [log.write(data) for data in iter(lambda: pipe.read(65536), b"")])
        copier.start()
        try:
            assert "SIGKILL" in project.reaches(shout, "failed").errors[0].cause
            until(lambda: len(supervisor.workers()) == 2)
            for n in range(10):
                project.task("speak").enqueue(n=n).wait(30)
            assert supervisor.stop() == 0
        finally:
            supervisor.kill_tree()
            copier.join()
    spoken = [f"spoke {n}" for n in range(10)]
    assert copy.stat().st_size < 5_000_000
    assert (project.folder / "audit.log").read_text().splitlines() == spoken
    assert [line["event"] for line in json_lines(copy) if line.get("logger") == "audit"] == spoken


def test_jobs_go_on_when_the_reader_of_the_log_has_gone(project):
    reader, writer = os.pipe()
    supervisor = project.write(JOBS).start(stdout=writer, stderr=writer)
    os.close(writer)
    os.close(reader)
    for n in range(3):
        project.task("speak").enqueue(n=n).wait(30)
    assert supervisor.stop() == 0
    assert len((project.folder / "audit.log").read_text().splitlines()) == 3
