"""Kills that are paced by the work itself, so that they land among running jobs on a machine of any speed."""

import os
import random
import signal
from contextlib import suppress

from ..support.harness import until


def kill_along(project, supervisors, event, counts, seed=0):
    """As the ledger reaches each count of `event`, SIGKILL the worker that noted it last, and at times a keeper."""
    chance = random.Random(seed)
    for count in counts:
        until(lambda count=count: len(project.ledger(event)) >= count, what=f"{count} of {event}")
        workers = [pid for supervisor in supervisors for pid in supervisor.workers()]
        victims = [line["pid"] for line in project.ledger(event) if line["pid"] in workers][-1:]
        if chance.random() < 0.5:
            victims.append(chance.choice(supervisors).keeper())
        for pid in victims:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def noted(project, event, count=1):
    """The ledger's lines of an event, once there are at least `count`."""
    return until(lambda: len(lines := project.ledger(event)) >= count and lines, what=f"{count} of {event}")


def passes_over(project):
    """Run a `ping` job of the lowest priority. Any job that could have been claimed before it, was."""
    project.task("ping").using(priority=-1000).enqueue().wait(30)
