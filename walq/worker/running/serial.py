"""The loop of a worker that runs one job at a time, on the thread that claims them."""

from __future__ import annotations

from contextvars import copy_context
from typing import TYPE_CHECKING

from ..scoreboard import DONE, STATE, clock
from .run import Run

if TYPE_CHECKING:
    from .engine import Engine

_LOCK_TIMEOUT = 0.25


def work(engine: Engine) -> None:
    claims = engine.claims
    while not engine.abandoned:
        if engine.wants_notices() and engine.may_claim():
            engine.notices.deliver(engine.notices.take(_LOCK_TIMEOUT))
        request = claims.request(1) if engine.may_claim() else None
        if request is None and not claims.report:
            return
        runs = claims.record_and_claim(request, _LOCK_TIMEOUT)
        if runs is None:
            engine.waker.sleep(claims.pause())
            continue
        claims.sync()
        if runs:
            if pause := claims.hold_back_if_unsynced(runs):
                engine.waker.sleep(pause)
            _run_all(engine, runs)
            engine.tidy()
            if pause := claims.pacing.pause():
                engine.waker.sleep(pause)
        elif request and not engine.when_idle() and not engine.board.notices:
            _rest(engine)


def _run_all(engine: Engine, runs: list[Run]) -> None:
    claims, words, last = engine.claims, engine.words, runs[-1]
    for run in runs:
        if run.handler.is_async:
            engine.run_on_loop(run.execute_async())
        else:
            copy_context().run(run.execute)
        if engine.untidy:
            engine.tidy()
        if words[run.cell + STATE] == DONE and run.members is None:
            claims.add(run)
            continue
        engine.ended(run)
        # The scoreboard cannot hold this outcome, so it is committed before another job can crash the process.
        if run.started and run is not last:
            engine.tidy()
            while claims.record_and_claim(None, _LOCK_TIMEOUT) is None and not engine.abandoned:
                engine.waker.sleep(claims.pause())


def _rest(engine: Engine) -> None:
    longest = engine.after_claim()
    until = None if longest is None else clock() + longest
    engine.slot.batching, engine.slot.idle = False, True
    while engine.may_claim() and not engine.listener.wait(None if until is None else until - clock()):
        if until is not None and clock() >= until:
            break
    engine.slot.idle = False
    while engine.may_claim() and (pause := engine.claims.pacing.stand_back()):
        engine.waker.sleep(pause)
