"""By the system calls: no enqueue returns before a sync of the WAL that began after its commit was written."""

import re
import subprocess
import sys
import textwrap

import pytest

import walq

from ...support.operating import need_permission

PRODUCER = """\
import asyncio, os, sys, walq

NAME, DURABILITY = sys.argv[1:]
client = walq.Client("queue.db", durability=DURABILITY)
task = walq.ref("jobs.work").using(client=client)
returns = os.open("returns", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def tag(n):
    return f"<tag {NAME}-{n}>"

def returned(*jobs):
    os.write(returns, "".join(job.args["tag"] for job in jobs).encode())
"""
SINGLE = "for n in range(20): returned(task.enqueue(tag=tag(n)))"
CASES = {
    "single": (SINGLE, 1, 20),
    "awaited": ("for n in range(10): returned(asyncio.run(task.aenqueue(tag=tag(n))))", 1, 10),
    "many": (
        "for m in range(5): returned(*walq.enqueue_many(task.prepare(tag=tag(f'{m}.{n}')) for n in range(40)))",
        1,
        200,
    ),
    # The holder is as another process leaves it between its commit and its sync.
    "duplicate": (
        """
        hasty = walq.Client("queue.db", durability="normal")
        for n in range(10):
            task.using(client=hasty, unique=str(n)).enqueue(tag=tag(n))
            twin = task.using(unique=str(n)).enqueue(tag="turned away")
            assert twin.duplicate
            returned(twin)
        """,
        1,
        10,
    ),
    "concurrent": (
        """
        for n in range(15):
            returned(task.enqueue(tag=tag(n)))
            returned(task.using(unique=str(n)).enqueue(tag=tag(f"unique {n}")))
        """,
        4,
        120,
    ),
}


def trace(folder, code, processes, durability):
    need_permission("strace", "-o", "/dev/null", "true")
    walq.Client(folder / "queue.db").close()
    (folder / "producer.py").write_text(PRODUCER + textwrap.dedent(code))
    script = f'for n in $(seq {processes}); do "$0" producer.py $n {durability} & done; wait'
    options = ["-f", "--seccomp-bpf", "-y", "-xx", "-s", "8192", "-e", "trace=pwrite64,write,fsync,fdatasync"]
    command = ["strace", *options, "-o", "trace", "sh", "-c", script, sys.executable]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return (folder / "trace").read_text().splitlines()


def calls(lines):
    """Each successful call as it ends: its name, file and data, and the lines at which it began and ended."""
    begun = {}
    for number, line in enumerate(lines):
        pid, rest = line.split(maxsplit=1)
        if call := re.match(r'(\w+)\(\d+<([^>]*)>(?:, "([^"]*)")?', rest):
            path, data = (bytes.fromhex((text or "").replace("\\x", "")) for text in call.groups()[1:])
            begun[pid] = (call[1], path, data, number)
        if re.search(r"\) += \d+$", rest) and pid in begun:
            yield *begun.pop(pid), number


def verdicts(lines):
    """For each job that an enqueue returned, whether it was durable by then."""
    written, committed, syncs, found, last_frame = set(), {}, [], [], False
    for name, path, data, began, ended in calls(lines):
        tags = re.findall(rb"<tag [^>]+>", data)
        if path.endswith(b"/returns"):
            found += [any(committed[tag] < start and end < began for start, end in syncs) for tag in tags]
        elif not path.endswith(b"-wal"):
            continue
        elif name.endswith("sync"):
            syncs.append((began, ended))
        elif len(data) == 24:  # A frame's header. In the last frame of a commit, its second word is not zero.
            last_frame = any(data[4:8])
        else:
            written.update(tags)
            if last_frame:
                committed, written, last_frame = dict.fromkeys(written, ended) | committed, set(), False
    return found


@pytest.mark.parametrize("case", CASES)
def test_an_enqueue_returns_only_after_a_sync_that_began_after_its_write(tmp_path, case):
    code, processes, jobs = CASES[case]
    assert verdicts(trace(tmp_path, code, processes, "full")) == [True] * jobs


def test_the_trace_shows_a_sync_that_is_missing(tmp_path):
    assert verdicts(trace(tmp_path, SINGLE, 1, "normal")) == [False] * 20


def test_the_trace_shows_a_sync_that_comes_before_the_write(tmp_path):
    code = """
    for n in range(20):
        os.fdatasync(os.open("queue.db-wal", os.O_RDONLY))
        returned(task.enqueue(tag=tag(n)))
    """
    assert verdicts(trace(tmp_path, code, 1, "normal")) == [False] * 20
