"""A worker from boot to exit: putting its parts together, and running its hooks around its loop."""

import inspect
from collections.abc import Callable
from typing import Any

from ... import events
from ...config import Pool
from ...runtime import hooks
from ...runtime.logs import log
from ..deployment import Deployment
from ..scoreboard import Phase, clock
from .claims import Claims
from .concurrent import ConcurrentLoop
from .conditions import Conditions
from .host import Host
from .registration import Registration
from .serial import SerialLoop


class Engine:
    def __init__(self, host: Host, deployment: Deployment, pool: Pool, lease: float, draining: bool) -> None:
        self._host, self._pool = host, pool
        self.registration = registration = Registration(host, deployment, pool, lease)
        conditions = Conditions(deployment.handlers, lambda unmet: registration.publish(unmet=unmet))
        self.claims = Claims(host, deployment, pool, conditions, lease, draining)

    def _call_hook(self, hook: Callable[[], Any]) -> None:
        if inspect.isawaitable(result := hook()):
            self._host.run_on_loop(result)

    def start(self) -> None:
        for hook in hooks.start_hooks:
            self._call_hook(hook)

    def run(self, when_idle: Callable[[], bool] = lambda: False) -> None:
        """`when_idle` is asked when there is nothing to do: whether to look again at once, instead of waiting."""
        host, slot, loop = self._host, self._host.slot, SerialLoop if self._pool.concurrency == 1 else ConcurrentLoop
        host.watchdog.start()
        if registered := slot.phase == Phase.READY:  # One that is stopped while booting only runs its stop hooks.
            events.emit(events.WorkerStarted(slot.worker, self._pool.name))
        try:
            loop(host, self.claims, self.registration, when_idle).work()
        finally:
            host.check_descriptors()
            slot.idle, slot.ending_since = False, clock()
            if registered:
                events.emit(events.WorkerStopping(slot.worker, self._pool.name))
            host.watchdog.stop()
            for hook in hooks.stop_hooks:
                try:
                    self._call_hook(hook)
                except Exception:
                    log.exception("stop hook failed", hook=hook.__qualname__)
            self.close()

    def close(self) -> None:
        self.registration.listener.close()
        self._host.close_loop()
