"""The order of one ordered group. All times here are positions in the ledger.

No death excuses anything, since a head's outcome is durable before its successor starts. Only a run that a long stop
caught before its first line may come out of turn.
"""

from operator import attrgetter
from typing import NamedTuple

from . import ledger
from .history import NEVER, Job
from .ledger import Ending, Kind


class Place(NamedTuple):
    """A job's stay in the line. One that is skipped and then retried has a second."""

    job: Job
    asked: float
    taken: float
    """From here on it was surely in the line."""
    left: float
    """Before this it was surely still there."""
    runs: list
    call: float = 0.0


def check(jobs, skips_failed):
    """The kind and the detail of each violation."""
    places = [place for job in jobs for place in _places(job, skips_failed)]
    yield from _first_starts(places)
    yield from _successions(places)


def _places(job, skips_failed):
    def place(asked, answered, runs, call=0.0):
        last = ledger.ATTEMPTS.get(job.task, 1)
        ends = [run.end for run in runs if run.ending == Ending.DONE]
        ends += [run.end for run in runs if skips_failed and run.ending == Ending.RAISED and run.attempt == last]
        taken = min([answered, *(run.start for run in runs if not run.late)])
        return Place(job, asked, taken, min([job.cancel_asked or NEVER, *ends]), runs, call)

    asked, answered = job.retry_span if skips_failed and job.retry_span else (NEVER, NEVER)
    again = [run for run in job.runs if run.start > asked]
    first = [run for run in job.runs if run.start < asked]
    yield place(job.offered, job.answered if job.answer == Kind.ACK else NEVER, first, job.call)
    if again or answered < NEVER:
        yield place(asked, answered, again)


def _first_starts(places):
    """No job starts until those have left that were in the line before it was offered, or come first in its call."""
    ahead, last, in_call = sorted(places, key=attrgetter("taken"), reverse=True), None, {}
    for place in sorted(places, key=attrgetter("asked")):
        while ahead and ahead[-1].taken < place.asked:
            last = max(filter(None, (last, ahead.pop())), key=attrgetter("left"))
        # After a retry, a late run may be left over from the first stay.
        start = next((run for run in place.runs if place.call or not run.late), None)
        for other in filter(None, (last, in_call.get(place.call))):
            if start and start.start < other.left:
                yield "ordered", f"at {start.at:.3f}, {place.job} began before the end of {other.job}"
                break
        if place.call:
            in_call[place.call] = place


def _successions(places):
    """A job that has started stays the head until it leaves, and never runs after the next has started."""
    runs = sorted((run.start, run.at, i) for i, place in enumerate(places) for run in place.runs if not run.late)
    head, begun = None, set()
    for start, at, index in runs:
        place = places[index]
        if head and head is not place:
            if index in begun:
                yield "ordered repeat", f"at {at:.3f}, {place.job} ran again after {head.job}"
            elif start < head.left:
                yield "ordered", f"at {at:.3f}, {place.job} took the place of {head.job}"
        head = place
        begun.add(index)
