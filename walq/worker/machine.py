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


def offspring(pid: int) -> list[psutil.Process]:
    """The living descendants of a group leader, and the orphans that remain in its group."""
    found = set()
    with suppress(psutil.Error):
        found.update(psutil.Process(pid).children(recursive=True))
    for other in psutil.pids():
        with suppress(OSError, psutil.Error):
            if other != pid and os.getpgid(other) == pid:
                found.add(psutil.Process(other))
    return [process for process in found if not is_gone(process.pid)]
