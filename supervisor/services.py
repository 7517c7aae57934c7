"""Children that the config asks for besides workers and the keeper. Each may be killed at any point."""

import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from walq.config import Config
from walq.errors import WalqError
from walq.runtime import logs
from walq.runtime.logs import log
from walq.worker.scoreboard import Board, clock

from . import process
from .backoff import Backoff

Main = Callable[[Config, Board], None]


def _spooler(config: Config, board: Board) -> None:
    from . import spooler

    spooler.main(config, board)


def _metrics(config: Config, board: Board) -> None:
    from . import metrics

    metrics.main(config, board)


def check(config: Config) -> None:
    """Raises ConfigError if a service lacks what it needs."""
    if config.metrics:
        from . import metrics

        metrics.check(config)


def _wanted(config: Config) -> dict[str, Main]:
    return {
        name: main
        for name, main, on in [("spooler", _spooler, config.spools), ("metrics", _metrics, config.metrics)]
        if on
    }


def _run(main: Main, config: Config, board: Board) -> int:
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    process.accept_signals()
    try:
        main(config, board)
    except WalqError as error:
        logs.log.error("service failed", cause=str(error))
    return 1


@dataclass
class _Service:
    pid: int = 0
    born: float = 0.0
    replaced: bool = False
    backoff: Backoff = field(default_factory=Backoff)


class Services:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._services: dict[str, _Service] = {}

    @property
    def pids(self) -> list[int]:
        return [service.pid for service in self._services.values() if service.pid]

    def ensure(self, config: Config) -> None:
        for name, main in _wanted(config).items():
            service = self._services.setdefault(name, _Service())
            if not service.pid and clock() >= service.backoff.not_before:
                service.born, service.replaced = clock(), False
                try:
                    service.pid = process.fork(name, partial(_run, main, config, self._board), signal.SIGKILL)
                except OSError as error:
                    log.error("cannot start a service", service=name, cause=str(error))
                    service.backoff.failed(0)

    def kill(self) -> None:
        for service in self._services.values():
            if service.pid:
                service.replaced = True
                process.kill_group(service.pid)

    def ended(self, pid: int, exit_code: int) -> None:
        for name, service in self._services.items():
            if service.pid == pid:
                service.pid = 0
                if not service.replaced:
                    log.error("service ended and will be restarted", service=name, exit_code=exit_code)
                    service.backoff.failed(clock() - service.born)
