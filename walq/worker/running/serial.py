"""The loop of a worker that runs one job at a time, on the thread that claims them."""

from contextvars import copy_context

from ..scoreboard import DONE, STATE, clock
from .announce import deliver
from .loop import Loop
from .run import Run

_LOCK_TIMEOUT = 0.25


class SerialLoop(Loop):
    def work(self) -> None:
        host, claims = self._host, self._claims
        while not host.abandoned:
            if self._wants_notices() and self._may_claim():
                deliver(self._take_notices(_LOCK_TIMEOUT))
            request = claims.request(1) if self._may_claim() else None
            if request is None and not claims.report:
                return
            runs = claims.record_and_claim(request, _LOCK_TIMEOUT)
            if runs is None:
                host.waker.sleep(claims.pause())
                continue
            claims.sync()
            if runs:
                if pause := claims.hold_back_if_unsynced(runs):
                    host.waker.sleep(pause)
                self._run_all(runs)
                host.tidy()
                if pause := claims.pacing.pause():
                    host.waker.sleep(pause)
            elif request and not self._when_idle() and not host.board.notices:
                self._rest()

    def _run_all(self, runs: list[Run]) -> None:
        host, claims, words, last = self._host, self._claims, self._host.words, runs[-1]
        for run in runs:
            if run.handler.is_async:
                host.run_on_loop(run.execute_async())
            else:
                copy_context().run(run.execute)
            if host.untidy:
                host.tidy()
            if words[run.cell + STATE] == DONE and run.members is None:
                claims.add(run)
                continue
            self._take_in(run)
            # The scoreboard cannot hold this outcome, so it is committed before another job can crash the process.
            if run.started and run is not last:
                host.tidy()
                while claims.record_and_claim(None, _LOCK_TIMEOUT) is None and not host.abandoned:
                    host.waker.sleep(claims.pause())

    def _rest(self) -> None:
        slot, longest = self._host.slot, self._longest_wait()
        until = None if longest is None else clock() + longest
        slot.batching, slot.idle = False, True
        while self._may_claim() and not self._registration.listener.wait(None if until is None else until - clock()):
            if until is not None and clock() >= until:
                break
        slot.idle = False
        while self._may_claim() and (pause := self._claims.pacing.stand_back()):
            self._host.waker.sleep(pause)
