"""Declaring tasks, and asking for jobs of them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import cache, cached_property, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, cast, overload

from . import fields, hooks, registry, scripts
from .catalog import Definition, Recipe
from .client import as_client
from .default import get_client, listed_modules
from .errors import InvalidArguments, InvalidOption
from .job import Job
from .options import JOB_FIELDS, TASK_FIELDS, JobOptions, Options, TaskOptions, checked
from .prepared import Prepared
from .schedules import Rule
from .storage.records import Batch
from .units import Duration, parse_duration

if TYPE_CHECKING:
    from .async_client import AsyncClient
    from .client import Client
    from .codec import Codec

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")

MAX_BATCH = 1000
_NAMING: dict[str, fields.Field] = {"name": fields.name, "aliases": fields.several(fields.name)}


class Enqueuer(Generic[P, R]):
    """A task, or only its name, together with the options for its next jobs."""

    def __init__(
        self,
        name: str,
        task: Task[..., Any] | None,
        options: Mapping[str, Any],
        client: Client | None = None,
        connection: Any = None,
    ) -> None:
        self.name = name
        self._task, self._options, self._client, self._connection = task, options, client, connection
        self._recipe: tuple[object, Recipe] | None = None

    def using(
        self, *, client: Client | AsyncClient | None = None, connection: Any = None, **options: Unpack[JobOptions]
    ) -> Enqueuer[P, R]:
        """The same task with other options, another client, or inside the caller's own transaction."""
        if deployed := options.keys() & {"rate", "requires"}:
            raise InvalidOption(f"{self.name}: {deployed.pop()} holds for a whole task; set it there or in queue.toml")
        clean = checked(options, JOB_FIELDS, self.name)
        timed = {"delay", "run_at"} if clean.keys() & {"delay", "run_at"} else ()
        earlier = {option: value for option, value in self._options.items() if option not in timed}
        chosen = self._client if client is None else as_client(client)
        connection = self._connection if connection is None else connection
        return Enqueuer(self.name, self._task, earlier | clean, chosen, connection)

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Prepared[R]:
        """A checked job that is not yet stored, for `enqueue_many`."""
        if self._task is not None:
            arguments = self._task.codec.encode(args, kwargs)
        elif args:
            raise InvalidArguments(f"{self.name}: a task enqueued by name takes keyword arguments only")
        else:
            from .codec import encode_untyped

            arguments = encode_untyped(self.name, kwargs)
        if not hooks.header_sources:
            return Prepared(self, arguments)
        return Prepared(self, arguments, {k: v for source in hooks.header_sources for k, v in source().items()})

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Store a job. When this returns it is on disk."""
        return (self._client or get_client())._enqueue(self.prepare(*args, **kwargs))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """`enqueue`, without blocking the event loop."""
        return await (self._client or get_client())._aenqueue(self.prepare(*args, **kwargs))

    def __repr__(self) -> str:
        return f"<walq task {self.name}>"


@cache
def _script_name(path: str) -> str:
    return scripts.module_name(path, listed_modules())


def module_of(function: Callable[..., Any]) -> str:
    """A script's tasks get the names that a worker importing it will give them."""
    if function.__module__ not in scripts.MAIN:
        return function.__module__
    if path := scripts.path_of(function.__module__):
        return _script_name(path)
    spec = getattr(sys.modules.get(function.__module__), "__spec__", None)
    return spec.name if spec else "__main__"


class Task(Enqueuer[P, R]):
    """A function that can be enqueued, and still be called directly."""

    def __init__(self, function: Callable[..., Any], settings: dict[str, Any], batch: Batch | None = None) -> None:
        import inspect

        from . import functions

        if not callable(function):
            raise InvalidOption(f"task: expected a function, not {function!r:.60}; give options by keyword")
        if not hasattr(function, "__qualname__"):
            raise InvalidOption(
                f"task: expected a function, not {function!r:.60}; call it from a def, "
                "or let the decorator that made it call functools.update_wrapper"
            )
        self.function, self.module, self.batch = function, module_of(function), batch
        self._origin = registry.Origin(function, self.module)
        if not (name := settings.pop("name", None)):
            if problem := functions.hidden_name(function):
                raise InvalidOption(problem)
            name = f"{self.module}.{function.__name__}"
        naming = checked({"name": name, "aliases": settings.pop("aliases", ())}, _NAMING, str(name)[:80])
        super().__init__(name, self, {})
        self.aliases: tuple[str, ...] = naming["aliases"]
        self.schedule: Rule | None = settings.pop("schedule", None)
        self.options = Options(**checked(settings, TASK_FIELDS, name))
        self.is_async = inspect.iscoroutinefunction(function)

        parameters = functions.signature(function).parameters
        open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._parameters = ("item",) if batch else None if open_ended else tuple(parameters)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidOption(f"{name}: a generator cannot be a task, since calling it runs nothing")
        if batch and len(parameters) != 1:
            raise InvalidOption(f"{name}: a batch task takes one parameter, the list of items")
        if not isinstance(self.schedule, Rule | None):
            raise InvalidOption(f'{name}: schedule: expected walq.Cron("…") or walq.Every("…")')
        Definition(name, self.options, self._parameters).templates()
        update_wrapper(self, function, updated=())
        registry.register(self)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> str:
        """Pickled by name, as its function would be."""
        return self.function.__qualname__

    @cached_property
    def codec(self) -> Codec:
        """Made at first use, when the names in the annotations exist."""
        from .codec import Codec

        registry.refuse_if_displaced(self)
        return Codec(self.name, self.function, batch=self.batch is not None)

    def _definition(self, overrides: Mapping[str, Any]) -> Definition:
        """The task with its options from queue.toml laid over the decorator's."""
        options = self.options.updated(overrides)
        return Definition(self.name, options, self._parameters, self.codec.json_defaults(), batch=self.batch)


if TYPE_CHECKING:

    class PlainTask(Task[P, R]):
        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    class AsyncTask(Task[P, R]):
        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...

    class BatchTask(Task[[Item], None]):
        def __call__(self, items: list[Item], /) -> Any: ...  # type: ignore[override]

    class _Decorator(Protocol):
        @overload
        def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...  # type: ignore[overload-overlap]
        @overload
        def __call__(self, function: Callable[P, R], /) -> PlainTask[P, R]: ...


@overload
def task(function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...  # type: ignore[overload-overlap]
@overload
def task(function: Callable[P, R], /) -> PlainTask[P, R]: ...
@overload
def task(
    *, name: str = ..., aliases: Iterable[str] = ..., schedule: Rule | None = ..., **options: Unpack[TaskOptions]
) -> _Decorator: ...
def task(function: Any = None, /, **settings: Any) -> Any:
    """Make a function a task."""
    return (lambda function: Task(function, dict(settings))) if function is None else Task(function, settings)


def batch_task(
    *,
    size: int = 100,
    wait: Duration = "1s",
    name: str | None = None,
    aliases: Iterable[str] = (),
    **options: Unpack[TaskOptions],
) -> Callable[[Callable[[list[Item]], Any]], BatchTask[Item]]:
    """Make a task of a function that takes a list. Each job is one item; up to `size` run in one call."""
    allowed: dict[str, fields.Field] = {"size": fields.whole(1, MAX_BATCH), "wait": parse_duration}
    batch = Batch(**checked({"size": size, "wait": wait}, allowed, "batch_task"))
    return lambda function: cast(Any, Task(function, {"name": name, "aliases": aliases, **options}, batch))


def ref(name: str) -> Enqueuer[..., Any]:
    """A task by name, for a program that does not import it."""
    return Enqueuer(checked({"name": name}, _NAMING, "ref")["name"], None, {})


def enqueue_many(jobs: Iterable[Prepared[R]]) -> list[Job[R]]:
    """Store all of the prepared jobs, or none."""
    jobs = list(jobs)
    if not jobs:
        return []
    return ((jobs[0].source._client if isinstance(jobs[0], Prepared) else None) or get_client()).enqueue_many(jobs)
