import gc
import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import walq
from walq.maildir import FileQueue, files, holders, names


@pytest.fixture
def queue(tmp_path):
    with FileQueue(tmp_path) as queue:
        yield queue


def drop(folder, name, data, age=60):
    """A file as another program left it in new/, `age` seconds ago."""
    path = folder / "new" / name
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    os.utime(path, (time.time() - age,) * 2)
    return path


def drained(queue):
    found = []
    while True:
        try:
            found.append(queue.pop(timeout=0))
        except TimeoutError:
            return found


def refused(folder):
    """Each refused file with its reason."""
    return {path.with_suffix(""): path.read_text() for path in folder.glob("failed/*.reason")}


def test_messages_are_readable_files_that_come_out_in_order(queue, tmp_path):
    messages = [{"to": "zoë"}, None, False, 0, "", [1.5, 2**70], *range(20)]
    for message in messages:
        queue.push(message)
    assert len(queue) == len(messages)
    assert min((tmp_path / "new").iterdir()).read_text() == '{"to":"zoë"}'
    assert drained(queue) == messages
    assert [path for part in ("tmp", "new", "cur") for path in (tmp_path / part).iterdir()] == []


@pytest.mark.parametrize(
    "message", [float("nan"), {1: 2}, b"x", object(), ["x" * 2**24]], ids=["nan", "key", "bytes", "object", "large"]
)
def test_push_refuses_what_would_not_come_back(queue, message):
    with pytest.raises(walq.InvalidArguments, match="message: "):
        queue.push(message)
    assert len(queue) == 0


def test_a_failed_push_leaves_nothing(queue, tmp_path):
    (tmp_path / "new").rmdir()
    with pytest.raises(FileNotFoundError):
        queue.push(1)
    assert list((tmp_path / "tmp").iterdir()) == []


def test_push_syncs_the_file_before_the_rename_and_the_folder_after(queue, tmp_path):
    if not shutil.which("strace"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("strace is not installed")
    code = f"from walq.maildir import FileQueue; FileQueue({queue.path!r}).push(1)"
    command = ["strace", "-y", "-e", "trace=/fsync|rename", sys.executable, "-c", code]
    trace = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    folder = re.escape(os.path.realpath(tmp_path))
    assert re.search(rf"fsync\(\d+<{folder}/tmp/.*\nrename.*\nfsync\(\d+<{folder}/new>", trace), trace


def test_pop_waits_for_a_message_or_times_out(queue):
    with pytest.raises(TimeoutError, match="no message"):
        queue.pop(timeout="30ms")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(queue.pop, 30)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        queue.push("late")
        assert waiting.result() == "late"


def test_nested_tpops_commit_and_roll_back_on_their_own(queue):
    for letter in "abcd":
        queue.push(letter)
    with pytest.raises(KeyboardInterrupt), queue.tpop() as outer:
        with queue.tpop() as committed:
            assert len(queue) == 2
        with pytest.raises(ValueError), queue.tpop() as rolled_back:
            raise ValueError
        raise KeyboardInterrupt
    assert (outer, committed, rolled_back) == ("a", "b", "c")
    assert drained(queue) == ["a", "c", "d"]


def test_clear_spares_held_messages(queue):
    for n in range(4):
        queue.push(n)
    message = queue.take()
    assert (queue.clear(), len(queue), drained(queue)) == (3, 0, [])
    message.rollback()
    assert drained(queue) == [0]


def test_closing_gives_up_held_messages_and_a_late_commit_says_so(queue, tmp_path):
    queue.push(1)
    with FileQueue(tmp_path) as other:
        message = other.take()
        assert drained(queue) == []
    with pytest.raises(walq.Conflict, match="closed"):
        message.commit()
    assert drained(queue) == [1]


def test_a_message_stays_held_when_its_queue_is_collected(queue, tmp_path):
    queue.push(1)
    message = FileQueue(tmp_path).take()
    gc.collect()
    assert drained(queue) == []
    message.commit()
    del message
    assert list(map(len, (drained(queue), os.listdir(tmp_path / "holders")))) == [0, 1]


def test_order_goes_by_the_numbers(queue, tmp_path):
    for n, name in enumerate(["999.2.7.1.h", "999.10.7.1.h", "1000.0.7.1.h"]):
        drop(tmp_path, name, n, age=n)
    for n, name in enumerate(["z.json", "job-9.json", "job-10.json"], 3):
        os.utime(drop(tmp_path, name, n), (min(n, 4),) * 2)
    assert drained(queue) == [0, 1, 2, 3, 4, 5]


def test_order_outlasts_a_clock_set_back(queue, monkeypatch):
    queue.push(1)
    monkeypatch.setattr(time, "time_ns", lambda: 5)
    queue.push(2)
    queue.push(3)
    assert drained(queue) == [1, 2, 3]


def test_two_files_of_one_name_both_survive(queue, tmp_path):
    name = "x" * 255
    drop(tmp_path, name, "first")
    first = queue.take(0)
    drop(tmp_path, name, "second", age=30)
    second = queue.take(0)
    drop(tmp_path, name, "third", age=0)
    second.rollback()
    first.rollback()
    assert first.ticket != second.ticket
    assert queue.take(0).ticket == first.ticket
    assert drained(queue) == ["second", "third"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b'{"a": ', "not valid JSON"),
        (b"", "empty"),
        (b'"caf\xe9"', "UTF-8"),
        ("{}".encode("utf-16"), "UTF-16"),
        (b"[" * 200_000, "nested"),
        (b" " * (2**24 + 1), "16 MiB"),
    ],
    ids=["cut", "empty", "latin-1", "utf-16", "deep", "large"],
)
def test_a_corrupt_file_is_kept_with_its_reason_and_blocks_nothing(tmp_path, data, reason):
    told = []
    queue = FileQueue(tmp_path, on_refused=lambda *what: told.append(what))
    drop(tmp_path, "1.0.1.1.h", data)
    queue.push("good")
    assert drained(queue) == ["good"]
    ((path, text),) = refused(tmp_path).items()
    assert reason in text and path.read_bytes() == data
    assert told == [(str(path), text.strip())]


def test_a_corrupt_file_that_cannot_be_set_aside_stays_and_blocks_nothing(queue, tmp_path):
    (tmp_path / "failed").touch()
    drop(tmp_path, "1.0.1.1.h", b"{")
    queue.push("good")
    assert queue.pop(0) == "good"
    with pytest.raises(FileExistsError):
        queue.pop(0)
    assert len(queue) == 1


def test_only_regular_files_are_read_and_hidden_ones_are_left(queue, tmp_path):
    hidden = drop(tmp_path, ".partial", 1)
    (tmp_path / "new/link").symlink_to(hidden)
    (tmp_path / "new/folder").mkdir()
    os.mkfifo(tmp_path / "new/pipe")
    assert drained(queue) == []
    assert ["regular file" in reason for reason in refused(tmp_path).values()] == [True] * 3
    assert hidden.exists() and len(queue) == 0


def test_a_byte_order_mark_and_crlf_change_nothing(queue, tmp_path):
    drop(tmp_path, "a b.JSON", b'\xef\xbb\xbf{\r\n "a": 1\r\n}\r\n')
    assert drained(queue) == [{"a": 1}]


def test_a_file_being_written_in_new_is_left_until_it_is_whole(queue, tmp_path):
    for byte in '\ufeff{"a": [true, -1.5, "é"]}'.encode():
        queue.push("other")
        assert drained(queue) == ["other"]
        with open(tmp_path / "new/slow.json", "ab") as file:
            file.write(bytes([byte]))
    assert drained(queue) == [{"a": [True, -1.5, "é"]}]
    assert refused(tmp_path) == {}


def test_draining_lists_each_file_a_few_times_and_keeps_one_descriptor(queue, tmp_path, monkeypatch):
    count, listed, listing = 5000, [], files.listing
    for n in range(count):
        (tmp_path / f"new/1.{n}.1.1.h").write_text(str(n))
    monkeypatch.setattr(files, "listing", lambda folder: listed.append(len(found := listing(folder))) or found)
    before = psutil.Process().num_fds()
    held = [queue.take(0) for _ in range(100)]
    assert drained(queue) == list(range(len(held), count))
    assert psutil.Process().num_fds() <= before + 1
    assert count <= sum(listed) < 40 * count


@pytest.mark.parametrize("seed", range(3))
def test_random_use_agrees_with_a_sorted_list(queue, seed):
    chance, waiting, held = random.Random(seed), [], []
    for n in range(300):
        action = chance.choice(["push", "take", "commit", "rollback"])
        if action == "push":
            queue.push(n)
            waiting.append(n)
        elif action == "take" and waiting:
            held.append(queue.take(0))
            assert held[-1].value == min(waiting)
            waiting.remove(held[-1].value)
        elif action != "take" and held:
            message = held.pop(chance.randrange(len(held)))
            getattr(message, action)()
            waiting += [message.value] * (action == "rollback")
        assert len(queue) == len(waiting)


PIECES = [b":walq.", b"a" * 24, b"b" * 16, b".", b"1.2.3.4.", b"9" * 100, b"\n", "²٣é".encode()]
FILE_NAMES = st.lists(st.sampled_from(PIECES) | st.binary(min_size=1), min_size=1).map(
    lambda pieces: os.fsdecode(b"".join(pieces)[:255].replace(b"/", b"_").replace(b"\0", b"_"))
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(FILE_NAMES, FILE_NAMES)
def test_any_name_can_be_placed_held_and_given_back(name, other):
    assert str(names.parse(name)) == name
    held = names.parse(name).ticketed("c" * 16)
    assert len(os.fsencode(str(held))) <= 255
    assert names.parse(str(held)) == held
    assert names.parse(str(held.ticketed())) == (held.base, held.ticket, None)
    first, second = (names.numbered_place(each) or names.dated_place(each, 1_000_002) for each in (name, other))
    assert (first < second) + (first == second) + (first > second) == 1


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 10**14), st.integers(0, 10**7)), unique=True))
def test_numbered_names_sort_as_their_numbers(pairs):
    named = {f"{ms}.{counter}.1.23.host.example": (ms, counter) for ms, counter in pairs}
    assert [named[name] for name in sorted(named, key=names.numbered_place)] == sorted(pairs)


def test_closing_gives_up_what_threads_took_at_the_same_first_moment(queue, monkeypatch):
    both, holder = threading.Barrier(2), holders.Holder

    def slow_holder(folder):
        with suppress(threading.BrokenBarrierError):
            both.wait(0.1)
        return holder(folder)

    monkeypatch.setattr(holders, "Holder", slow_holder)
    queue.push(1)
    queue.push(2)
    with ThreadPoolExecutor(2) as pool:
        taken = list(pool.map(queue.take, [5, 5]))
    queue.close()
    assert [message.held for message in taken] == [False, False]
    assert len(queue) == 2
