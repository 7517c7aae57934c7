"""What can be known about other processes on this machine."""

import os
from contextlib import suppress
from functools import cache

import psutil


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


def _group(leader: int) -> set[psutil.Process]:
    found = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid != leader and os.getpgid(pid) == leader:
                found.add(psutil.Process(pid))
    return found


def offspring(pid: int, session: int | None = None) -> list[psutil.Process]:
    """The living descendants of a group leader, and the orphans that remain in its group.

    For a leader that may be long dead, give its `session`, in case another group has its id by now.
    """
    found = _group(pid)
    with suppress(psutil.Error):
        found.update(psutil.Process(pid).children(recursive=True))
    living = []
    for process in found:
        with suppress(OSError):
            if not is_gone(process.pid) and session in (None, os.getsid(process.pid)):
                living.append(process)
    return living


def kill_offspring(pid: int, session: int | None = None) -> None:
    """Repeats until none is left, since they may be forking."""
    for _ in range(20):
        if not (found := offspring(pid, session)):
            return
        for process in found:
            with suppress(psutil.Error):
                process.kill()
