"""An exception from a signal's handler, at each point of a call where Python could raise one; and no descriptors."""

import gc
import itertools
import os
import sqlite3
import sys
import threading
from contextlib import closing

import pytest

import walq

from ...races.support import BASIC


def interrupted(call, point):
    """Whether the call got as far as this point. Python runs handlers as a function begins, and after a call into C."""
    points = itertools.count()

    def profile(frame, event, _):
        ours = "/storage/" in frame.f_code.co_filename and frame.f_code.co_name not in ("<genexpr>", "__del__")
        if ours and event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def open_files(folder):
    links = (os.path.realpath(entry.path) for entry in list(os.scandir("/proc/self/fd")))
    return sorted(link for link in links if link.startswith(str(folder)))


CALLS = {
    "single": lambda client: client.enqueue("work"),
    "transaction": lambda client: client.enqueue_many([walq.ref("work").prepare()] * 2),
    "read": lambda client: client.stats(),
    "first use": lambda client: (client.storage.close(), client.enqueue("work")),
}


@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_leaves_no_lock_no_connection_and_no_deleted_log(tmp_path, monkeypatch, caplog, call):
    path, synced = tmp_path / "queue.db", []
    monkeypatch.setattr(os, "fdatasync", lambda file: synced.append(os.readlink(f"/proc/self/fd/{file}")))
    with walq.Client(path) as client:
        CALLS[call](client)
        for point in itertools.count():
            if not interrupted(lambda: CALLS[call](client), point):
                break
            synced.clear()
            other = threading.Thread(target=client.enqueue, args=["work"])
            other.start()
            other.join()
            assert synced == [f"{path}-wal"], point
            assert not client.storage.database._pool._lent, point
        assert point > 20
    gc.collect()
    assert open_files(tmp_path) == []
    assert caplog.records == []


def test_an_interrupt_leaves_a_connection_in_autocommit_outside_any_transaction(tmp_path):
    with (
        walq.Client(tmp_path / "queue.db") as client,
        closing(sqlite3.connect(tmp_path / "queue.db", isolation_level=None)) as connection,
    ):
        enqueue = walq.ref("work").using(client=client, connection=connection).enqueue
        enqueue()
        for point in itertools.count():
            if not interrupted(enqueue, point):
                break
            assert not connection.in_transaction, point
        assert point > 40


def test_a_lack_of_descriptors_is_named_wherever_it_strikes(sqlite_project):
    printed = sqlite_project.write(BASIC).python(
        """
        import os, resource
        def use(name):
            with walq.Client(name) as client:
                client.enqueue(jobs.quick, 1)
                client.storage.listen(["a", "b"]).close()
        use("warm.db")
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        held = [os.dup(0) for _ in range(64 - len(os.listdir("/proc/self/fd")) + 1)]
        while True:
            try:
                use("warm.db")
                break
            except walq.StorageError as error:
                print(error)
            os.close(held.pop())
        """
    )
    lines = printed.splitlines()
    assert len(lines) > 5
    assert [line for line in lines if not ("warm.db" in line and "Too many open files" in line)] == []
    assert all("ulimit -n" in line for line in lines)
