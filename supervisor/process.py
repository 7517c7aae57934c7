"""Forking, naming, signalling and reaping children."""

import ctypes
import fcntl
import gc
import os
import signal
import sys
import termios
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import NoReturn

from setproctitle import setproctitle

from walq.base import machine
from walq.base.text import printable
from walq.runtime import logs
from walq.worker.scoreboard import Killed, Slot, clock

WAKE = signal.SIGURG
"""Tells a worker to look at its slot and at the queue. A process that does not expect it ignores it."""

HANDLED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, WAKE)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


def name_process(title: str) -> None:
    setproctitle(f"walq: {printable(title)}")


def fork(title: str, main: Callable[[], int], when_orphaned: signal.Signals) -> int:
    """Run `main` in a child that leads its own process group. It must call `accept_signals` once it is ready."""
    parent = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
    try:
        if pid := os.fork():
            with suppress(OSError):
                os.setpgid(pid, pid)
            return pid
    finally:
        if os.getpid() == parent:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    status = 1
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in HANDLED:
            signal.signal(number, signal.SIG_DFL)
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(when_orphaned))
        if os.getppid() == parent:
            os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
            os.close(null)
            _leave_terminal()
            name_process(title)
            status = main()
    except BaseException:
        logs.stderr().write(traceback.format_exc())
    finally:
        with suppress(Exception):
            logs.stderr().finish()
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _leave_terminal() -> None:
    """A prompt on the terminal would stop this background group for good. With no terminal, it fails at once."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


def exit_as_python(status: int) -> NoReturn:
    """Join threads, run exit handlers and close files. `sys.exit` would first unwind into the supervisor's code."""
    gc.unfreeze()
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError("Py_Exit does not return")


def accept_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED)


def wake(slot: Slot) -> None:
    if slot.pid:
        with suppress(OSError):
            os.kill(slot.pid, WAKE)


def kill_group(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def kill_worker(slot: Slot, reason: Killed) -> None:
    if slot.pid and not slot.killed:
        slot.killed_at, slot.killed = clock(), reason
        if slot.pid != os.getpid():
            with suppress(OSError):
                os.killpg(slot.pid, signal.SIGSTOP)  # So that no handler sees its children die, and fails.
        machine.kill_offspring(slot.pid)
    if slot.pid:
        kill_group(slot.pid)


def adopt_orphans() -> None:
    """Become the parent of whatever a worker leaves behind, as PID 1 would."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def _may_have_orphans(known: Collection[int]) -> bool:
    """Searching every process takes milliseconds, which a crashed job need not wait if nothing was adopted."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as children:
            return any(int(pid) not in known for pid in children.read().split())
    except OSError:
        return True


def reap(workers: Collection[int], others: Collection[int]) -> Iterator[tuple[int, int]]:
    """The id and exit code of each child that has ended, adopted orphans included."""
    with suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in workers:
                kill_group(ended.si_pid)  # Before reaping, while no other process can have this id.
                if ended.si_status and _may_have_orphans({*workers, *others}):
                    machine.kill_offspring(ended.si_pid)
            yield ended.si_pid, os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
