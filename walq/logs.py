"""walq's own log. Lines about jobs and workers are derived from events, here and nowhere else.

Inside an application they go to the standard logger "walq". Under the supervisor each is one write to standard
error, with no lock between processes, so a process that dies in mid-line holds up nobody.
"""

import logging
import os
import time
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import Any

import msgspec
import structlog

from . import events
from .config import Log
from .current import running
from .text import printable

Line = MutableMapping[str, Any]

_JOURNAL_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}
_encode = msgspec.json.Encoder(enc_hook=repr).encode


def _for_stdlib(_: object, __: str, line: Line) -> tuple[tuple[str], dict[str, Any]]:
    exc_info, event, traceback = line.pop("exc_info", None), line.pop("event"), line.pop("exception", "")
    text = " ".join([event, *(f"{key}={value!r}" for key, value in line.items())])
    return (printable(f"{text}\n{traceback}".rstrip()),), {"exc_info": exc_info}


class _Proxy:
    target: Any = structlog.wrap_logger(logging.getLogger("walq"), [_for_stdlib], structlog.stdlib.BoundLogger)

    def __getattr__(self, level: str) -> Any:
        return getattr(self.target, level)


log = _Proxy()


def _add_context(_: object, method: str, line: Line) -> Line:
    if (job := running.get()) is not None:
        line.setdefault("job_id", job.id)
        line.setdefault("task", job.task)
    line["level"], line["pid"] = "error" if method == "exception" else method, os.getpid()
    return line


def _as_json(_: object, __: str, line: Line) -> str:
    try:
        return _encode(line).decode()
    except (TypeError, ValueError, RecursionError):
        return _encode({key: printable(str(value)) for key, value in line.items()}).decode()


def _to_journal() -> bool:
    stderr = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"


def for_journal(text: str, level: str) -> str:
    """Where standard error is the journal, each line begins with its priority."""
    prefix = f"<{_JOURNAL_PRIORITIES.get(level, 6)}>" if _to_journal() else ""
    return prefix + text.replace("\n", f"\n{prefix}")


def _renderer(form: str) -> Callable[[Any, str, Line], str]:
    render: Callable[[Any, str, Line], str] = _as_json
    if form == "console" or (form == "auto" and os.isatty(2)):
        console = structlog.dev.ConsoleRenderer(colors=os.isatty(2), exception_formatter=structlog.dev.plain_traceback)

        def render(logger: Any, method: str, line: Line) -> str:
            return console(logger, method, {k: printable(v) if isinstance(v, str) else v for k, v in line.items()})

    if not _to_journal():
        return render
    return lambda logger, method, line: for_journal(render(logger, method, line), line["level"])


class _Stderr:
    def write(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        with suppress(OSError):
            while data:
                data = data[os.write(2, data) :]

    def msg(self, text: str) -> None:
        self.write(text + "\n")

    debug = info = warning = error = critical = exception = msg


def _processors(settings: Log) -> tuple[list[Any], Any]:
    stamp = structlog.processors.TimeStamper("iso", utc=True)
    enrich = [structlog.contextvars.merge_contextvars, _add_context, stamp, structlog.processors.format_exc_info]
    return enrich, _renderer(settings.format)


def _filtering(settings: Log) -> Any:
    return structlog.make_filtering_bound_logger(getattr(logging, settings.level.upper()))


def configure(settings: Log) -> None:
    """Write walq's own lines to standard error."""
    enrich, render = _processors(settings)
    log.target = _filtering(settings)(_Stderr(), [*enrich, render], {})
    follow_events(getattr(logging, settings.level.upper()))


def adopt_application(settings: Log) -> None:
    """Give the job modules' logging the same form, unless they have set it up themselves."""
    enrich, render = _processors(settings)
    if not structlog.is_configured():
        structlog.configure([*enrich, render], _filtering(settings), logger_factory=lambda *_: _Stderr())
    if not logging.root.handlers:
        handler = logging.StreamHandler(_Stderr())
        before = [structlog.stdlib.add_logger_name, *enrich]
        handler.setFormatter(structlog.stdlib.ProcessorFormatter(render, foreign_pre_chain=before))
        logging.basicConfig(level=settings.level.upper(), handlers=[handler])


_LINES: dict[type[events.Event], tuple[str, str]] = {
    events.JobStarted: ("debug", "job started"),
    events.JobCompleted: ("info", "job completed"),
    events.JobRetrying: ("warning", "job will be retried"),
    events.JobFailed: ("error", "job failed"),
    events.WorkerStarted: ("info", "worker started"),
    events.WorkerStopping: ("info", "worker stopping"),
}


def _log_event(event: events.Event) -> None:
    level, message = _LINES[type(event)]
    values = msgspec.structs.asdict(event)
    if traceback := values.pop("traceback", None):
        values["exception"] = traceback
    getattr(log.target, level)(message, **values)


def follow_events(threshold: int) -> None:
    """Listen only for the events that will be logged, so that the rest are never made."""
    events.off(_log_event)
    for kind, (level, _) in _LINES.items():
        if getattr(logging, level.upper()) >= threshold:
            events.on(kind)(_log_event)


class Trouble:
    """Logs a lasting fault once it has lasted `after` seconds, then twice a minute, and its end."""

    def __init__(self, what: str, after: float = 0.0) -> None:
        self._what, self._after = what, after
        self._since = self._logged = 0.0
        self.failures = 0

    def failed(self, error: BaseException) -> None:
        now = time.monotonic()
        self._since = self._since or now
        self.failures += 1
        if now - self._since >= self._after and (not self._logged or now - self._logged > 30):
            self._logged = now
            log.warning(f"{self._what} failed; trying again", cause=str(error))

    def ended(self) -> None:
        if self.failures:
            if self._logged:
                log.info(f"{self._what} works again", seconds=round(time.monotonic() - self._since, 1))
            self._since, self._logged, self.failures = 0.0, 0.0, 0
