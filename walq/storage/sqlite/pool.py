"""This process's connections to one database, and their safety across fork.

Invariant: no connection is open when the process forks. A child that inherits one believes it holds locks
that it does not, and loses commits. So a fork waits for borrowed connections and closes them all; where that
cannot be done, the child is refused the database.
"""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable

from ...errors import StorageError

_MAX_IDLE = 8
_FORK_WAIT = 10.0


class Pool:
    def __init__(self, connect: Callable[[], sqlite3.Connection], after_close: Callable[[], None]) -> None:
        self._connect, self._after_close = connect, after_close
        self._idle: list[sqlite3.Connection] = []
        self._lent: dict[sqlite3.Connection, int] = {}
        self._reset()
        weakref.finalize(self, _close_all, self._idle).atexit = False
        with _forking:
            _pools.add(self)

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._gate = threading.RLock()
        self._returned = threading.Condition()
        self._draining = False

    def take(self) -> sqlite3.Connection:
        if self._pid != os.getpid():
            self._disown()
        with self._gate:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            self._lent[connection] = threading.get_ident()
        return connection

    def try_take(self) -> sqlite3.Connection | None:
        """A second connection for a thread that has one, and so must not wait for a fork."""
        if not self._gate.acquire(timeout=0.01):
            return None
        try:
            return self.take()
        finally:
            self._gate.release()

    def give_back(self, connection: sqlite3.Connection, reusable: bool = True) -> None:
        if reusable and not connection.in_transaction and len(self._idle) < _MAX_IDLE:
            self._idle.append(connection)
        else:
            connection.close()
        del self._lent[connection]
        if self._draining:
            with self._returned:
                self._returned.notify_all()

    def close(self) -> None:
        if self._pid == os.getpid():
            self._drain()
            self._gate.release()

    def _drain(self) -> None:
        """Close every connection that comes back in time, and leave the gate shut."""
        self._gate.acquire()
        self._draining = True
        with self._returned:
            me = threading.get_ident()
            self._returned.wait_for(lambda: set(self._lent.copy().values()) <= {me}, _FORK_WAIT)
        self._draining = False
        _close_all(self._idle)
        if not self._lent:
            self._after_close()

    def _disown(self) -> None:
        """Start afresh in a child, unless connections came along: those must never be used or closed."""
        if not (self._idle or self._lent):
            self._reset()
            return
        self._leak()
        raise StorageError(
            "this process was forked while its parent had the queue's database open, so it cannot use it "
            "safely; fork outside any job transaction, and in a server that forks from C, load the "
            "application after the fork"
        )

    def _leak(self) -> None:
        import ctypes

        for connection in [*self._idle, *self._lent]:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))
            self._lent[connection] = 0
        self._idle.clear()


def _close_all(connections: list[sqlite3.Connection]) -> None:
    while connections:
        connections.pop().close()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_forking = threading.RLock()
_drained: list[Pool] = []


def _before_fork() -> None:
    _forking.acquire()
    _drained[:] = [pool for pool in _pools if pool._pid == os.getpid()]
    for pool in _drained:
        pool._drain()


def _in_parent() -> None:
    while _drained:
        _drained.pop()._gate.release()
    _forking.release()


def _in_child() -> None:
    for pool in _drained:
        if pool._lent:
            pool._leak()
    _in_parent()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
