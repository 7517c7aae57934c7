"""Recording how claims ended. Every write here is fenced: it needs the job's current token."""

from collections.abc import Sequence

from ..records import FINISHED, Outcome, Report, State, Streak
from . import rates
from .database import Session
from .inserting import LARGE
from .tallies import Tallies
from .transitions import KEY_IF_KEPT, now_waiting, tell_dependents

RUNNING = "walq_jobs INDEXED BY walq_others WHERE state <> 'pending' AND state = 'running'"

_COMPLETE = f"UPDATE walq_jobs SET state = 'completed', token = NULL, attempts = attempts + 1, {KEY_IF_KEPT}"
_NEVER_RAN = (State.PENDING, State.CANCELLED, State.EXPIRED)
_GROW = "size = nullif(coalesce(size, 0) + ?, 0)"


def _large(result: str | None) -> int:
    return len(result) if result and len(result) > LARGE else 0


def settle(session: Session, report: Report, now: float, tallies: Tallies) -> dict[int, State]:
    """Returns the state reached by each outcome whose token was good."""
    outcomes = list(report.outcomes)
    if report.abandoned:
        unseen = session.rows(f"SELECT id, token FROM {RUNNING} AND token IN :tokens", tokens=report.abandoned)
        outcomes += [Outcome(job_id, token, State.PENDING) for job_id, token in unseen]
    ended = _complete(session, report.streaks, tallies) if report.streaks else []
    settled = _record(session, outcomes, now, tallies) if outcomes else {}
    tell_dependents(session, ended + [job for job, state in settled.items() if state in FINISHED], now, tallies)
    if unstarted := [(o.id, o.token) for o in outcomes if o.started is None and settled.get(o.id) in _NEVER_RAN]:
        rates.refund(session, unstarted)
    return settled


def _complete(session: Session, streaks: Sequence[Streak], tallies: Tallies) -> list[int]:
    ids: list[int] = []
    singly: dict[tuple[str, str], list[Streak]] = {}
    for streak in streaks:
        ids += streak.ids
        if streak.results or len(streak.ids) < 4:
            singly.setdefault((streak.queue, streak.task), []).append(streak)
            continue
        count = session.run(
            f"{_COMPLETE}, started_at = :started, finished_at = :finished WHERE id IN :ids AND token = :token",
            started=streak.started,
            finished=streak.finished,
            ids=streak.ids,
            token=streak.token,
        )
        _tally([streak], count, tallies)
    for alike in singly.values():
        count = session.many(
            f"{_COMPLETE}, started_at = ?, finished_at = ?, result = ?, {_GROW} WHERE id = ? AND token = ?",
            [
                (s.started, s.finished, result := s.results.get(job), _large(result), job, s.token)
                for s in alike
                for job in s.ids
            ],
        )
        _tally(alike, count, tallies)
    return ids


def _tally(streaks: Sequence[Streak], recorded: int, tallies: Tallies) -> None:
    """Count the jobs that were recorded. Any others the keeper has already recorded, and those ran first."""
    for streak in reversed(streaks):
        if runs := min(recorded, len(streak.ids)):
            part = runs / len(streak.ids)
            tallies.add(streak.queue, streak.task, "completed", runs, streak.ran * part, streak.waited * part)
            recorded -= runs


def _label(outcome: Outcome, state: State) -> str:
    if state in FINISHED:
        return state.value
    return "crashed" if outcome.crashed else "retried" if outcome.attempted else "snoozed" if outcome.due else ""


def _record(session: Session, outcomes: Sequence[Outcome], now: float, tallies: Tallies) -> dict[int, State]:
    held = {
        (job_id, token): rest
        for job_id, token, *rest in session.rows(
            """SELECT id, token, queue, task, due, cancel, committed FROM walq_jobs
            WHERE id IN :ids AND token IS NOT NULL ORDER BY id FOR UPDATE /* NO KEY */""",
            ids=[outcome.id for outcome in outcomes],
        )
    }
    settled, updates, errors, waiting = {}, [], [], []
    for o in outcomes:
        if (o.id, o.token) not in held:
            continue
        queue, task, due, cancel, committed = held.pop((o.id, o.token))
        state = State.COMPLETED if committed else o.state
        if cancel and state != State.COMPLETED:
            state = State.CANCELLED
        finished = (o.finished or now) if state in FINISHED else None
        new_due = None if finished else o.due
        attempted = int(o.attempted or state == State.COMPLETED)
        suspect = None if o.suspect is None else int(o.suspect)
        counts = (attempted, int(o.crashed), suspect, int(finished is None), int(o.started is None))
        updates.append((state.value, o.started, finished, new_due, new_due, o.result, _large(o.result), *counts, o.id))
        settled[o.id] = state
        if failure := o.failure:
            errors.append((o.id, failure.at, failure.attempt, failure.kind, failure.cause, failure.traceback))
        if finished is None:
            waiting.append((o.id, state, queue))
        if label := _label(o, state):
            started = o.started or now
            tallies.add(queue, task, label, 1, (o.finished or now) - started, started - due)
    session.many(
        f"""UPDATE walq_jobs SET state = ?, token = NULL, cancel = 0, started_at = ?, finished_at = ?,
            scheduled_for = CASE WHEN ? <> due THEN coalesce(scheduled_for, due) ELSE scheduled_for END,
            due = coalesce(?, due), result = ?, {_GROW}, attempts = attempts + ?, crashes = crashes + ?,
            suspect = coalesce(?, suspect),
            unique_held = CASE WHEN ? = 1 OR unique_while = 'kept' THEN unique_held ELSE 0 END,
            ttl = CASE WHEN ? = 1 THEN ttl END
        WHERE id = ?""",
        updates,
    )
    session.many("INSERT INTO walq_errors (job, at, attempt, kind, cause, traceback) VALUES (?, ?, ?, ?, ?, ?)", errors)
    now_waiting(session, waiting)
    return settled
