"""walq's own log. Lines about jobs and workers are derived from events, here and nowhere else.

Inside an application they go to the standard logger "walq". Under the supervisor they go to standard error, and from
a process that has loaded the job modules, to that logger as well.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import msgspec
import structlog

from .. import events
from ..base import alerts
from ..base.text import printable
from ..config import Log
from .current import run_here
from .stderr import Stderr

Line = MutableMapping[str, Any]

_JOURNAL_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}
_encode = msgspec.json.Encoder(enc_hook=repr).encode
_LEVELS = {name: getattr(logging, name.upper()) for name in _JOURNAL_PRIORITIES} | {"exception": logging.ERROR}
_logger = logging.getLogger("walq")


def _for_stdlib(_: object, __: str, line: Line) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The values stay out of the message's template, by which error trackers group records."""
    exc_info, event, traceback = line.pop("exc_info", None), line.pop("event"), line.pop("exception", "")
    template = " ".join([printable(event).replace("%", "%%"), *(f"{key}=%s" for key in line)]) + "%s"
    values = [*map(repr, line.values()), f"\n{traceback}".rstrip() if not exc_info else ""]
    extra = {key: line[key] for key in ("job_id", "task", "queue", "attempt") if key in line}
    return (template, *map(printable, values)), {"exc_info": exc_info, "extra": {"walq": extra}}


def _spread(record: logging.LogRecord) -> bool:
    """Passed as `extra`, these attributes would be refused wherever a record factory sets one too."""
    vars(record).update(vars(record).pop("walq", {}))
    return True


_logger.addFilter(_spread)


class _Proxy:
    target: Any = structlog.wrap_logger(_logger, [_for_stdlib], structlog.stdlib.BoundLogger)

    def __getattr__(self, level: str) -> Any:
        return getattr(self.target, level)


log = _Proxy()
alerts.log = log


def _add_context(_: object, method: str, line: Line) -> Line:
    if (run := run_here()) is not None:
        line.setdefault("job_id", run.job.id)
        line.setdefault("task", run.job.task)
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


@cache
def stderr() -> Stderr:
    return Stderr(lambda lines: log.error("log lines were dropped while nothing read them", lines=lines))


def _processors(settings: Log) -> tuple[list[Any], Any]:
    stamp = structlog.processors.TimeStamper("iso", utc=True)
    enrich = [structlog.contextvars.merge_contextvars, _add_context, stamp, structlog.processors.format_exc_info]
    return enrich, _renderer(settings.format)


def _filtering(settings: Log) -> Any:
    return structlog.make_filtering_bound_logger(_LEVELS[settings.level])


def configure(settings: Log, timeout: float = 0.1) -> None:
    """Write walq's own lines to standard error, waiting so many seconds for a reader that takes none."""
    enrich, render = _processors(settings)
    stderr().timeout = timeout
    log.target = _filtering(settings)(stderr(), [*enrich, render], {})
    follow_events(_LEVELS[settings.level])


class _Default(logging.StreamHandler):  # type: ignore[type-arg]
    """The root handler of an application that has set up none."""


def adopt_application(settings: Log) -> None:
    """Let the job modules' logging hear walq's lines, and give it their form unless they have set it up themselves."""
    enrich, render = _processors(settings)
    log.target = _filtering(settings)(stderr(), [_tell_application, *enrich, render], {})
    _logger.addHandler(logging.NullHandler())
    if not structlog.is_configured():
        structlog.configure([*enrich, render], _filtering(settings), logger_factory=lambda *_: stderr())
    if not logging.root.handlers:
        handler = _Default(stderr())
        before = [structlog.stdlib.add_logger_name, *enrich]
        handler.setFormatter(structlog.stdlib.ProcessorFormatter(render, foreign_pre_chain=before))
        _install(handler, _LEVELS[settings.level])


def _install(handler: _Default, level: int) -> None:
    root, before, basic_config = logging.root, logging.root.level, logging.basicConfig
    handler.addFilter(lambda record: record.name != _logger.name)
    if level > logging.INFO:  # The root's level does not bind a logger that has its own, as Django's do.
        handler.setLevel(level)
    if before == logging.WARNING:
        root.setLevel(min(level, before))
    root.addHandler(handler)

    @wraps(basic_config)
    def give_way(**options: Any) -> None:
        """A start hook or a job may call basicConfig, which does nothing while the root has a handler."""
        if root.handlers == [handler]:
            root.removeHandler(handler)
            root.setLevel(before)
        basic_config(**options)

    logging.basicConfig = give_way


def _shows(handler: logging.Handler, level: int) -> bool:
    """Whether it is sure to write a record of this level where standard error goes."""
    with suppress(AttributeError, OSError, ValueError):
        same = os.path.sameopenfile(handler.stream.fileno(), 2)  # type: ignore[attr-defined]
        return same and level >= handler.level and not handler.filters
    return False


def _tell_application(_: object, method: str, line: Line) -> Line:
    """Trouble always goes to the logger, since error trackers need no handler. The rest goes only to handlers."""
    level, inherited = _LEVELS[method], logging.root.handlers if _logger.propagate else ()
    handlers = [each for each in (*_logger.handlers, *inherited) if type(each) not in (_Default, logging.NullHandler)]
    if handlers or level >= logging.WARNING:
        _logger.disabled = False  # dictConfig disables the loggers that exist, and here this one is older than any.
        shown = False
        with suppress(Exception, SystemExit):
            arguments, options = _for_stdlib(None, method, dict(line))
            _logger.log(level, *arguments, **options)
            shown = _logger.isEnabledFor(level) and any(_shows(handler, level) for handler in handlers)
        if shown:
            raise structlog.DropEvent
    if "exception" in line:
        line.pop("exc_info", None)
    return line


_FOLLOWED: dict[type[events.Event], tuple[str, str]] = {
    events.JobStarted: ("debug", "job started"),
    events.JobCompleted: ("info", "job completed"),
    events.WorkerStarted: ("info", "worker started"),
    events.WorkerStopping: ("info", "worker stopping"),
}
_LINES = _FOLLOWED | {
    events.JobRetrying: ("warning", "job will be retried"),
    events.JobFailed: ("error", "job failed"),
    events.JobExpired: ("warning", "job expired"),
}
"""These three are logged by the worker itself, which may have an exception to go with them."""


def log_event(event: events.Event, error: BaseException | None = None) -> None:
    level, message = _LINES[type(event)]
    values = msgspec.structs.asdict(event)
    if traceback := values.pop("traceback", None):
        values |= {"exception": traceback, "exc_info": error}
    try:
        if level == "error" and (sentry := sys.modules.get("sentry_sdk")):
            _log_and_capture(sentry, message, values)
        else:
            getattr(log.target, level)(message, **values)
    except Exception:  # A log handler that raises changes no outcome.
        pass


def _log_and_capture(sentry: Any, message: str, values: dict[str, Any]) -> None:
    """Sentry reports the exception that ends a program, so it should the one that ends a job.

    Before its version 3 it does so from the log record. Since then, only if it is set up to.
    """
    last_event = getattr(sentry, "last_event_id", object)
    before = last_event()
    log.error(message, **values)
    if last_event() == before:
        about = {key: values[key] for key in ("job_id", "task", "queue", "attempt", "cause")}
        if error := values.get("exc_info"):
            sentry.capture_exception(error, extras=about)
        else:
            text = f"job of {values['task']} failed: {values['cause']}"
            sentry.capture_message(text, "error", extras=about, fingerprint=[message, values["task"]])


def follow_events(threshold: int) -> None:
    """Listen only for the events that will be logged, so that the rest are never made."""
    events.off(log_event)
    for kind, (level, _) in _FOLLOWED.items():
        if _LEVELS[level] >= threshold:
            events.on(kind)(log_event)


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
