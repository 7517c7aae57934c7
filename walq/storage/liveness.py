"""Whether a registered worker is still there, as far as its record and this machine can tell at a glance."""

from .. import machine
from .protocol import CLOCK_STEP
from .records import WorkerRecord


def is_renewed(worker: WorkerRecord, now: float) -> bool:
    """Whether it has shown a sign of life within its lease."""
    return -CLOCK_STEP < now - worker.seen_at <= worker.info.lease


def is_gone(worker: WorkerRecord, remote: bool) -> bool:
    """Whether the worker's whole tree is certainly gone, so that there is no need to wait for its lease."""
    info, here = worker.info, machine.identity()
    if not here or not info.machine:
        return False
    if info.machine != here:
        rebooted = info.machine.partition("/")[0] != here.partition("/")[0]
        return rebooted and not remote
    return all(machine.is_gone(pid) for pid in (info.pid, info.supervisor_pid, worker.keeper_pid) if pid)
