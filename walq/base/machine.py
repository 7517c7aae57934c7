"""What can be known about other processes on this machine."""

import os
from contextlib import suppress
from functools import cache

import psutil

_MARK = "WALQ_STARTED_BY"


@cache
def identity() -> str:
    """The same for two processes only if a process id means the same to both."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except (PermissionError, psutil.AccessDenied):
        return False
    except (ProcessLookupError, psutil.NoSuchProcess):
        return True


def is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def stop_mark(pid: int) -> int | None:
    """None unless a signal or a debugger has the process stopped. The same number twice means that it has not run."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return sum(process.num_ctx_switches())
    return None


def name(pid: int) -> str:
    with suppress(psutil.Error):
        return psutil.Process(pid).name()
    return "unknown"


def mark_offspring() -> None:
    """Have the programs that this process starts say whose they are, whatever group or session they move to."""
    os.environ[_MARK] = f"{identity()}/{os.getpid()}"


def offspring(pid: int, session: int | None = None) -> list[psutil.Process]:
    """The living descendants of a group leader, and the orphans that remain in its group or bear its mark.

    For a leader that may be long dead, give its `session`, in case another group has its id by now.
    """
    found = set()
    with suppress(psutil.Error):
        found.update(psutil.Process(pid).children(recursive=True))
    for other in psutil.pids():
        with suppress(OSError, psutil.Error):
            process = psutil.Process(other)
            in_group = os.getpgid(other) == pid and session in (None, os.getsid(other))
            if other != pid and (in_group or process.environ().get(_MARK) == f"{identity()}/{pid}"):
                found.add(process)
    return [process for process in found if process.pid != os.getpid() and not is_gone(process.pid)]


def kill_offspring(pid: int, session: int | None = None) -> None:
    """Repeats until none is left, since they may be forking."""
    for _ in range(20):
        if not (found := offspring(pid, session)):
            return
        for process in found:
            with suppress(psutil.Error):
                process.kill()
