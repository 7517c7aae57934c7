"""The client: enqueueing, reading and managing the jobs of one queue database."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec

from . import events, fields, options, reports
from .calls import Calls
from .config import STORAGE_FIELDS, Config, load_config
from .current import running
from .errors import Conflict, DiskFull, InvalidOption, JobNotFound
from .job import Job
from .prepared import Builder, Definitions, Prepared, names_of
from .schedules import Rule
from .storage import Settings, Storage, open_storage, storage_behind
from .storage.protocol import Clock
from .storage.records import FINISHED, WAITING, Inserted, NewJob, Selection, State
from .units import Duration, parse_duration

if TYPE_CHECKING:
    from .gathering import Gathering
    from .tasks import Enqueuer

R = TypeVar("R")
Jobs = Job[Any] | int | Iterable[Job[Any] | int] | None
States = str | Iterable[str] | None

_PAGE = 500
_FRAMEWORKS = {"sqlalchemy": ".contrib.sqlalchemy", "django": ".contrib.django.connections"}
_IDLE = (*WAITING, *FINISHED)
_enqueued = events.listeners[events.JobEnqueued]


def _checked(name: str, field: Callable[[Any], R], value: object) -> R:
    try:
        return fields.at(name, field, value)
    except ValueError as error:
        raise InvalidOption(str(error)) from None


def selection(
    state: States = None,
    queue: str | None = None,
    task: Enqueuer[..., Any] | str | None = None,
    group: str | None = None,
) -> Selection:
    states = _checked("state", fields.several(fields.choice(*map(str, State))), state) if state is not None else ()
    if state is not None and not states:
        raise InvalidOption("state: the list is empty; name a state, or leave it out")
    names = {"queue": queue, "task": getattr(task, "name", task), "group": group}
    clean: dict[str, Any] = {key: _checked(key, fields.optional(fields.name), name) for key, name in names.items()}
    return Selection(tuple(map(State, states)), **clean)


def delete_jobs(storage: Storage, ids: Sequence[int], states: Sequence[State]) -> int:
    """Deleting needs room too, so on a full disk it goes in smaller steps."""
    try:
        return storage.delete(ids, states)
    except DiskFull:
        if not (half := len(ids) // 2):
            raise
    return delete_jobs(storage, ids[:half], states) + delete_jobs(storage, ids[half:], states)


class Client:
    """A queue, given as a path, ":memory:", a URL, an open connection or a Storage.

    Safe to share between threads and across forks.
    """

    def __init__(
        self,
        database: str | os.PathLike[str] | Storage | Config | Any,
        *,
        durability: str = "full",
        initialization: str | Iterable[str] = (),
        clock: Clock | None = None,
    ) -> None:
        given = options.checked({"durability": durability, "initialization": initialization}, STORAGE_FIELDS, "Client")
        if given != {"durability": "full", "initialization": ()} and isinstance(database, Config | Storage):
            raise InvalidOption("Client: durability and initialization are set where the storage is opened")
        self.config = database if isinstance(database, Config) else Config(**given)
        settings = Settings(self.config.durability, self.config.initialization, clock)
        self._definitions = Definitions(self.config.tasks, self.config.modules)
        self._calls = Calls()
        self._gathering: Gathering | None = None
        self._connection: Any = None
        self.storage: Storage
        if isinstance(database, Config):
            self.storage = open_storage(database.database, settings)
        elif isinstance(database, str | os.PathLike):
            if str(database).endswith(".toml"):
                raise InvalidOption(f"{database} is not a database; use Client.from_config for a config file")
            self.storage = open_storage(_checked("database", fields.name, os.fspath(database)), settings)
            self.storage.connect()
        elif isinstance(database, Storage):
            self.storage = database
        else:
            self.storage, self._connection = storage_behind(driver_connection(database), settings), database

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], *, create: bool = True) -> Self:
        """The queue that a queue.toml names. Without `create`, a missing database is an error."""
        config = load_config(path)
        client = cls(config)
        if not create:
            client.storage = open_storage(
                config.database, Settings(config.durability, config.initialization, None, False)
            )
        return client

    def close(self) -> None:
        """Wait for the calls under way, and refuse new ones. A caller's own connection stays open."""
        self._calls.close()
        self.storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<walq.Client {self.storage.location}>"

    def _open_connection(self) -> Any:
        """The connection of the transaction that the caller is in, if any."""
        if (job := running.get()) is not None and job._connection is not None:
            same_queue = self.storage.same_queue(job._host.client.storage)
            return job._connection if same_queue else self._connection
        return self._connection

    def _joined(self, connection: Any = None) -> Storage:
        """The storage, inside the caller's transaction if there is one."""
        if connection is None:
            connection = self._open_connection()
        return self.storage if connection is None else self.storage.on(driver_connection(connection))

    async def _off_loop(self, call: Callable[[], R]) -> R:
        import asyncio

        if self._open_connection() is not None:  # A connection serves one thread, and here need wait for no lock.
            return call()
        return await asyncio.wrap_future(self._calls.submit(call))

    # Enqueueing

    def enqueue(self, task: Prepared[R] | Enqueuer[..., R] | str, /, *args: Any, **kwargs: Any) -> Job[R]:
        """Store one job: a prepared one, or a task or task name followed by its arguments."""
        return self._enqueue(as_prepared(task, args, kwargs))

    def _enqueue(self, job: Prepared[R]) -> Job[R]:
        """What `enqueue_many` does for one job, without the cost of its lists."""
        source = job.source
        with self._calls:
            storage = self._joined(source._connection)
            new = self._builder(source, source, storage)(job.arguments, job.headers)
            inserted = storage.insert((new,))
        if inserted.records or _enqueued:
            return self._announce([new], inserted)[0]
        return Job(self, inserted.ids[0], new, inserted.at)

    async def _aenqueue(self, job: Prepared[R]) -> Job[R]:
        from . import gathering  # Loads asyncio.

        source = job.source
        if source._connection is not None:  # A driver's connection belongs to the thread that made it.
            return self._enqueue(job)
        # Building a job without its task reads the database, and a listener may block: neither suits the loop.
        if source._task and not _enqueued and self._open_connection() is None:
            new = self._builder(source, source, self.storage)(job.arguments, job.headers)
            if gathering.can_share(new):
                if not (stored := self._gathering and self._gathering.join(new)):
                    self._gathering = fresh = gathering.Gathering(new, self._calls, self.storage)
                    stored = fresh.first
                job_id, at = await stored
                return Job(self, job_id, new, at)
        return await self._off_loop(lambda: self._enqueue(job))

    def enqueue_many(self, jobs: Iterable[Prepared[R]]) -> list[Job[R]]:
        """Store all of the prepared jobs, or none."""
        prepared = jobs if isinstance(jobs, list | tuple) else list(jobs)
        with self._calls:
            if not prepared:
                return []
            storage = self._joined(_source(prepared[0])._connection)
            new = self._build(prepared, storage)
            inserted = storage.insert(new)
        return self._announce(new, inserted)

    def _announce(self, new: Sequence[NewJob], inserted: Inserted) -> list[Job[Any]]:
        at, duplicates = inserted.at, inserted.duplicates
        stored: list[Job[Any]] = [Job(self, job_id, job, at) for job_id, job in zip(inserted.ids, new, strict=True)]
        for position, record in inserted.records.items():
            stored[position] = Job(self, record.id, record, at, position in duplicates)
        if _enqueued:
            for job in stored:
                if not job.duplicate:
                    events.emit(events.JobEnqueued(job.id, job.task, job.queue))
        return stored

    def _build(self, prepared: Sequence[Prepared[Any]], storage: Storage) -> list[NewJob]:
        new, first, source = [], _source(prepared[0]), None
        for job in prepared:
            if type(job) is not Prepared or job.source is not source:
                build = self._builder(source := _source(job), first, storage)
            new.append(build(job.arguments, job.headers))
        return new

    def _builder(self, source: Enqueuer[..., Any], first: Enqueuer[..., Any], storage: Storage) -> Builder:
        if source._connection is not first._connection or source._client not in (None, self):
            raise InvalidOption("jobs that are enqueued together must share one client and one connection")
        return self._definitions.builder(source, storage.catalog)

    # Reading

    def get(self, job: Job[Any] | int) -> Job[Any]:
        """Raises JobNotFound."""
        job_id = _checked("id", options.job_id, job)
        with self._calls:
            for record in self._joined().get([job_id]):
                return Job(self, job_id, record)
        raise JobNotFound(job_id)

    def jobs(
        self,
        state: States = None,
        queue: str | None = None,
        task: Enqueuer[..., Any] | str | None = None,
        group: str | None = None,
        *,
        newest_first: bool = False,
        after: int | None = None,
    ) -> Iterator[Job[Any]]:
        """The matching jobs in id order, starting after the id `after`. No cursor is held between pages."""
        after = _checked("after", fields.optional(fields.whole(0, options.MAX_ID)), after)
        return self._select(selection(state, queue, task, group), after, newest_first)

    def _pages(self, chosen: Selection, after: int | None = None, newest_first: bool = False) -> Iterator[list[int]]:
        size = _PAGE // 8
        while True:
            with self._calls:
                ids = self._joined().find(chosen, after, size, newest_first)
            if not ids:
                return
            yield ids
            after, size = ids[-1], _PAGE

    def _select(self, chosen: Selection, after: int | None = None, newest_first: bool = False) -> Iterator[Job[Any]]:
        for ids in self._pages(chosen, after, newest_first):
            with self._calls:
                records = self._joined().get(ids)
            for record in reversed(records) if newest_first else records:
                if not chosen.states or record.state in chosen.states:
                    yield Job(self, record.id, record)

    def stats(self) -> reports.Stats:
        with self._calls:
            storage = self._joined()
            return reports.stats(storage.counts(), storage.paused(), storage.now())

    # Changing jobs. Each takes jobs, ids or filters, and returns how many it changed.

    def retry(self, jobs: Jobs = None, /, **filters: Any) -> int:
        """Start failed, expired or cancelled jobs afresh. Filters without a state leave cancelled jobs alone."""
        dead = (State.FAILED, State.EXPIRED)
        refusal = "only a failed, expired or cancelled job can be retried, and not while a twin holds its unique key"
        return self._change(jobs, filters, dead, lambda storage, ids, _: storage.retry(ids), refusal)

    def cancel(self, jobs: Jobs = None, /, **filters: Any) -> int:
        """Cancel jobs and those that wait for them. A running job is interrupted."""
        return self._change(jobs, filters, (*WAITING, State.RUNNING), lambda storage, ids, _: storage.cancel(ids))

    def reschedule(
        self, jobs: Jobs = None, /, *, delay: Duration | None = None, run_at: datetime | None = None, **filters: Any
    ) -> int:
        """Make waiting jobs due after `delay`, or at `run_at`."""
        if (delay is None) == (run_at is None):
            raise InvalidOption("reschedule: give either delay or run_at")
        if run_at is None:
            due = self.storage.now() + _checked("delay", parse_duration, delay)
        else:
            due = _checked("run_at", fields.moment, run_at)
        refusal = "only a waiting job can be rescheduled"
        return self._change(jobs, filters, WAITING, lambda storage, ids, _: storage.reschedule(ids, due), refusal)

    def delete(self, jobs: Jobs = None, /, **filters: Any) -> int:
        """Delete jobs that are not running, and cancel those that wait for them."""
        refusal = "cancel it before deleting it"
        return self._change(jobs, filters, _IDLE, delete_jobs, refusal)

    def clear(self, queue: str | None = None) -> int:
        """Delete the waiting jobs of one queue, or of all."""
        return self.delete(state=WAITING, queue=queue)

    def _change(
        self,
        jobs: Jobs,
        filters: dict[str, Any],
        usual: tuple[State, ...],
        change: Callable[[Storage, Sequence[int], tuple[State, ...]], int],
        refusal: str = "",
    ) -> int:
        names: dict[str, fields.Field] = dict.fromkeys(("state", "queue", "task", "group"), lambda value: value)
        chosen = selection(**options.checked(filters, names, "filter"))
        if (jobs is None) == (chosen == Selection()):
            raise InvalidOption("give either jobs or filters (state, queue, task, group)")
        states = chosen.states or usual
        pages: Iterable[Sequence[int]]
        if jobs is None:
            # Newest first: jobs that arrive meanwhile are left alone, and dependents go before their parents.
            pages = self._pages(msgspec.structs.replace(chosen, states=states), newest_first=True)
        else:
            ids = _checked("id", fields.several(options.job_id), jobs)
            pages = (ids[start : start + _PAGE] for start in range(0, len(ids), _PAGE))
        changed = 0
        for page in pages:
            with self._calls:
                changed += change(self._joined(), page, states)
        if not changed and isinstance(jobs, Job | int):
            job = self.get(jobs)
            if refusal:
                raise Conflict(f"job {job.id} is {job.state}; {refusal}")
        return changed

    # Steering the queue

    def pause(self, queue: str | None = None, task: Enqueuer[..., Any] | str | None = None) -> None:
        """Start no more jobs of a queue or a task, until `resume`. This outlasts restarts."""
        self._set_paused(selection(queue=queue, task=task), True)

    def resume(self, queue: str | None = None, task: Enqueuer[..., Any] | str | None = None) -> None:
        self._set_paused(selection(queue=queue, task=task), False)

    def _set_paused(self, chosen: Selection, paused: bool) -> None:
        if (chosen.queue is None) == (chosen.task is None):
            raise InvalidOption("give either queue or task")
        with self._calls:
            storage = self._joined()
            for name in [chosen.queue] if chosen.queue else names_of(chosen.task or "", storage.catalog()):
                storage.set_paused("queue" if chosen.queue else "task", name, paused)

    def set_group_limit(self, group: str, limit: int | str | None, *, queue: str = "default") -> None:
        """Override a group's limit, or with None go back to the limit that its jobs give."""
        names = _checked("queue", fields.name, queue), _checked("group", fields.name, group)
        number = _checked("limit", fields.optional(options.group_limit), limit)
        with self._calls:
            self._joined().set_group_limit(*names, number)

    def schedule(self, name: str, job: Prepared[Any] | Enqueuer[..., Any] | str, rule: Rule) -> None:
        """Make or change a schedule, which stays until `unschedule`. An unchanged rule keeps its next time."""
        if not isinstance(rule, Rule):
            raise InvalidOption(f'schedule: expected walq.Cron("…") or walq.Every("…"), not {rule!r:.60}')
        with self._calls:
            storage = self._joined()
            (new,) = self._build([msgspec.structs.replace(as_prepared(job, (), {}), headers=None)], storage)
            if new.placement.after or new.placement.run_at is not None:
                raise InvalidOption("schedule: a scheduled job cannot have after or run_at")
            storage.save_schedule(rule.record(_checked("name", fields.name, name), new, storage.now(), False), 0.0)

    def unschedule(self, name: str) -> bool:
        """Whether there was such a schedule."""
        with self._calls:
            return self._joined().delete_schedule(_checked("name", fields.name, name))

    def schedules(self) -> list[reports.Schedule]:
        with self._calls:
            return reports.schedules(self._joined())

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy of the database to a new file, while work goes on."""
        with self._calls:
            self.storage.backup(os.fspath(path))


def driver_connection(given: Any) -> Any:
    """The driver's own connection behind a framework's, with the framework's transaction begun."""
    if type(given).__module__ not in ("sqlite3", "psycopg"):
        for kind in type(given).__mro__:
            if module := _FRAMEWORKS.get(kind.__module__.partition(".")[0]):
                return import_module(module, __package__).driver_connection(given)
    return given


def as_client(given: object) -> Client:
    """The Client itself, or the one behind an AsyncClient."""
    if not isinstance(client := getattr(given, "sync", given), Client):
        raise InvalidOption(f"client: expected a walq.Client, not a {type(given).__name__}")
    return client


def _source(job: object) -> Enqueuer[..., Any]:
    if not isinstance(job, Prepared):
        raise InvalidOption(f"expected a job from task.prepare(…), not {job!r:.80}")
    return job.source


def as_prepared(
    task: Prepared[R] | Enqueuer[..., R] | str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Prepared[R]:
    from .tasks import Enqueuer, ref

    if isinstance(task, Prepared) and not (args or kwargs):
        return task
    if not isinstance(task, str | Enqueuer):
        raise InvalidOption(f"expected a task or its name with arguments, or a prepared job alone, not {task!r:.80}")
    return (ref(task) if isinstance(task, str) else task).prepare(*args, **kwargs)
