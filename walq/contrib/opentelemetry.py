"""OpenTelemetry: a job carries the context that enqueued it, and each run is a span that continues that trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..base.tracebacks import describe
from ..definitions.prepared import header_sources
from ..errors import Snooze
from ..extras import require
from ..runtime import hooks
from ..runtime.current import CurrentJob

with require("opentelemetry"):
    from opentelemetry import context, propagate, trace

__all__ = ["instrument", "uninstrument"]

_provider: trace.TracerProvider | None = None
_tracer: trace.Tracer = trace.NoOpTracer()


def instrument(tracer_provider: trace.TracerProvider | None = None) -> None:
    """Call this in producers and in workers. A second call only changes the provider, by default the global one."""
    global _provider, _tracer
    _provider, _tracer = tracer_provider, trace.get_tracer("walq", tracer_provider=tracer_provider)
    if _span not in hooks.wrappers:
        hooks.wrappers.insert(0, _span)  # Outermost, so that other middleware runs inside the span.
        header_sources.append(_headers)
        hooks.stop_hooks.append(_flush)


def uninstrument() -> None:
    """Undo `instrument`, if it was called."""
    if _span in hooks.wrappers:
        hooks.wrappers.remove(_span)
        header_sources.remove(_headers)
        hooks.stop_hooks.remove(_flush)


def _headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return headers


def _flush() -> None:
    """A worker process ends without the exit handlers in which the SDK would send its last spans."""
    # Only the SDK's providers have anything to flush; the API's interface has no such method.
    if flush := getattr(_provider or trace.get_tracer_provider(), "force_flush", None):
        flush()


def _attributes(job: CurrentJob) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        # The conventions have renamed this attribute, and backends read one name or the other.
        "messaging.system": "walq",
        "messaging.system.name": "walq",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": job.queue,
        "walq.task": job.task,
    }
    if not (batch := job.batch):
        return attributes | {"messaging.message.id": str(job.id), "walq.attempt": job.attempt}
    return attributes | {"messaging.batch.message_count": len(batch)}


@contextmanager
def _span(job: CurrentJob) -> Iterator[None]:
    # From an empty context, so that a job never joins the trace of whoever happens to run the worker.
    origins = {each.id: propagate.extract(each.headers, context.Context()) for each in job.batch or (job,)}
    links = [
        trace.Link(enqueuer, {"messaging.message.id": str(job_id)})
        for job_id, origin in origins.items()
        if (enqueuer := trace.get_current_span(origin).get_span_context()).is_valid
    ]
    # A span has one parent, so a batch of several jobs begins a trace and only links to theirs.
    parent = next(iter(origins.values())) if len(origins) == 1 else context.Context()
    span = _tracer.start_span(f"process {job.queue}", parent, trace.SpanKind.CONSUMER, _attributes(job), links)
    token = context.attach(trace.set_span_in_context(span, parent))
    try:
        yield
    except BaseException as error:
        _record(span, job, error)
        raise
    else:
        for failure in job.failures or (None,):
            _record(span, job, failure)
    finally:
        context.detach(token)
        span.end()


def _record(span: trace.Span, job: CurrentJob, error: BaseException | None) -> None:
    """A timeout fails the run even if the handler hid it. A snooze, a cancellation and a shutdown do not."""
    if job.interruption == "timeout":
        span.set_attribute("error.type", "timeout")
        span.set_status(trace.StatusCode.ERROR, "timed out")
    elif job.interruption is not None:
        span.set_attribute("walq.interrupted", job.interruption)
    elif isinstance(error, Snooze):
        span.set_attribute("walq.snoozed", True)
    elif error is not None:
        # Not record_exception, which itself raises for an exception whose text cannot be printed.
        cause, traceback = describe(error)
        kind = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
        message = cause.partition(": ")[2]
        span.add_event(
            "exception", {"exception.type": kind, "exception.message": message, "exception.stacktrace": traceback}
        )
        span.set_attribute("error.type", kind)
        span.set_status(trace.StatusCode.ERROR, cause)
