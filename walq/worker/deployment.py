"""The code that a worker runs: its tasks under the configuration, checked as a whole before any job starts."""

import importlib
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import msgspec

from ..base.units import Rate
from ..client import Client
from ..config import Config
from ..config.schedules import Rule
from ..definitions import registry
from ..definitions.factory import JobFactory
from ..definitions.prepared import Prepared, TaskRef
from ..definitions.spec import TaskSpec
from ..errors import InvalidArguments, InvalidOption
from ..options import Options, fields
from ..runtime import hooks
from ..storage.records import Batch, NewJob
from ..tasks import ref


def import_modules(config: Config) -> None:
    """Raises ConfigError, with a traceback only where the fault lies in the user's own code."""
    if config.folder not in sys.path:
        sys.path.insert(0, config.folder)
    importlib.invalidate_caches()
    for module in config.modules:
        try:
            importlib.import_module(module)
        except BaseException as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                cure = f"put {module.replace('.', '/')}.py in {config.folder}, or install it"
                raise config.error("modules", f"there is no module {module!r}; {cure}") from None
            trace = traceback.TracebackException.from_exception(error)
            trace.stack[:] = [frame for frame in trace.stack[1:] if "importlib" not in frame.filename]
            raise config.error("modules", f"importing {module!r} failed:\n{''.join(trace.format()).rstrip()}") from None


class Handler:
    """What running a job of one task needs, looked up once."""

    __slots__ = ("codec", "decode", "function", "is_async", "options")

    def __init__(self, task: TaskSpec, options: Options) -> None:
        self.function, self.is_async = task.function, task.is_async
        self.codec, self.decode, self.options = task.codec, task.codec.decode, options


class Deployment:
    """Every mapping is by task name, aliases included. Raises ConfigError."""

    def __init__(self, client: Client, tasks: Iterable[TaskSpec] | None = None) -> None:
        self.handlers: dict[str, Handler] = {}
        self.definitions: dict[str, str] = {}
        self.rates: dict[str, tuple[Rate, str]] = {}
        self.batches: dict[str, Batch] = {}
        self.schedules: dict[str, tuple[Rule, NewJob]] = {}
        self._client, self._config = client, client.config
        self._groups: dict[tuple[str, str], tuple[Options, str]] = {}
        for task in dict.fromkeys(registry.tasks.values() if tasks is None else tasks):
            try:
                self._add(task)
            except (InvalidOption, InvalidArguments) as error:
                raise self._config.error("tasks", error) from None
        for name in self._config.tasks:
            self._require(f'tasks."{name}"', name)
        for number, spool in enumerate(self._config.spools, 1):
            self._require(f"spools.{number}.task", spool.task)
        for name, declared in self._config.schedules.items():
            self._require(f"schedules.{name}.task", declared.task)
            try:
                self._schedule(name, declared.rule, ref(declared.task).prepare(**declared.args))
            except (InvalidOption, InvalidArguments) as error:
                raise self._config.error(f"schedules.{name}.args", error) from None

    def _require(self, key: str, name: str) -> None:
        names = {task.name for task in registry.tasks.values()}
        if name not in names:
            raise self._config.error(key, f"the modules define no task {name!r}; {fields.suggest(name, names)}")

    def _add(self, task: TaskSpec) -> None:
        definition = self._client._catalog.of_task(task)
        task.codec.check()
        options = definition.options
        JobFactory(definition, {})
        if unknown := [name for name in options.requires if name not in hooks.conditions]:
            hint = fields.suggest(unknown[0], hooks.conditions)
            raise InvalidOption(f"{task.name}: requires: there is no condition {unknown[0]!r}; {hint}")
        if options.group is not None:
            self._share_group(task.name, options, options.group)
        published = msgspec.json.encode(msgspec.structs.replace(definition, schema=task.codec.schema())).decode()
        handler = Handler(task, options)
        for name in (task.name, *task.aliases):
            self.handlers[name], self.definitions[name] = handler, published
            if options.rate:
                self.rates[name] = (options.rate, definition.shared_rate_key())
            if task.batch:
                self.batches[name] = task.batch
        if task.schedule:
            self._schedule(task.name, task.schedule, TaskRef(task.name, task, {}).prepare())

    def _share_group(self, task: str, options: Options, group: str) -> None:
        """Tasks that give one group template in one queue must agree on how the group runs."""
        first, other = self._groups.setdefault((options.queue, group), (options, task))
        if bool(first.ordered) != bool(options.ordered):
            ordered, unordered = (task, other) if options.ordered else (other, task)
            raise InvalidOption(
                f"{ordered} makes the group {group!r} ordered, and {unordered} does not; "
                "set ordered on both, or give one another group"
            )
        if first.group_limit != options.group_limit:
            raise InvalidOption(f"{other} and {task} give the group {group!r} two limits; use one")

    def _schedule(self, name: str, rule: Rule, job: Prepared[Any]) -> None:
        self.schedules[name] = (rule, self._client._catalog.factory(job.source, dict).job(job.arguments))
