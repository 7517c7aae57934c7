"""From checked arguments to the jobs that storage takes, under one client's configuration and catalog."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from . import registry, scripts
from .catalog import Definition, Recipe
from .errors import InvalidOption
from .storage.records import NewJob
from .templates import Template

if TYPE_CHECKING:
    from .tasks import Enqueuer, Task

R_co = TypeVar("R_co", covariant=True)

_CATALOG_SECONDS = 1.0


class Prepared(msgspec.Struct, Generic[R_co], frozen=True):
    """A job that has been checked and not yet stored."""

    source: Enqueuer[..., Any]
    arguments: str
    headers: dict[str, str] | None = None


Builder = Callable[[str, dict[str, str] | None], NewJob]
_Known = tuple[Definition, Mapping[str, Template]]


def names_of(task: str, catalog: Mapping[str, str]) -> list[str]:
    """The name and the aliases under which a task's jobs may be stored."""
    local = [name for name, known in registry.tasks.items() if known.name == task]
    return sorted({task, *local, *(name for name, stored in catalog.items() if Definition.read(stored).name == task)})


class Definitions:
    """Finds a task's definition: in this process's code if it is here, or else in the workers' catalog."""

    def __init__(self, overrides: Mapping[str, Mapping[str, Any]], modules: Collection[str]) -> None:
        self._overrides, self._modules = overrides, modules
        self._local: dict[Task[..., Any], _Known] = {}
        self._published: dict[str, tuple[str, _Known]] = {}
        self._catalog: Mapping[str, str] = {}
        self._read_at = 0.0

    def of_task(self, task: Task[..., Any]) -> _Known:
        if (known := self._local.get(task)) is None:
            definition = task._definition(self._overrides.get(task.name, {}))
            known = self._local[task] = (definition, definition.templates())
        return known

    def _first_use(self, task: Task[..., Any], catalog: Callable[[], Mapping[str, str]]) -> _Known:
        """A script names its tasks before this queue is known, so its workers may have other names for them."""
        path, own = scripts.path_of(task.function.__module__), task.function.__name__
        if path and task.name == f"{task.module}.{own}" and task.module not in self._modules:
            published = catalog()
            for module in scripts.importable_as(path) if task.name not in published else ():
                if module in self._modules or f"{module}.{own}" in published:
                    raise InvalidOption(
                        f"{task.name}: workers know this task as {module}.{own}, and would never run the job; "
                        f"start this script as `python -m {module}`, or give the task a name="
                    )
        return self.of_task(task)

    def _by_name(self, name: str, catalog: Callable[[], Mapping[str, str]]) -> _Known:
        if name not in self._catalog or time.monotonic() > self._read_at + _CATALOG_SECONDS:
            self._catalog, self._read_at = catalog(), time.monotonic()
        latest = self._catalog.get(name, "")
        text, known = self._published.get(name) or ("", None)
        if known is None or latest != text:
            found = Definition.read(latest) if latest else Definition(name, known=False)
            found = msgspec.structs.replace(found, options=found.options.updated(self._overrides.get(name, {})))
            known = (found, found.templates())
            self._published[name] = (latest, known)
        return known

    def builder(self, source: Enqueuer[..., Any], catalog: Callable[[], Mapping[str, str]]) -> Builder:
        task = source._task or registry.tasks.get(source.name)
        known = (
            (self._local.get(task) or self._first_use(task, catalog)) if task else self._by_name(source.name, catalog)
        )
        cached = source._recipe
        if cached is None or cached[0] is not known:
            cached = source._recipe = (known, Recipe(*known, source._options))
        build = cached[1].job
        if source._task:
            return build

        def check_and_build(arguments: str, headers: dict[str, str] | None) -> NewJob:
            if task:
                task.codec.decode(arguments)
            else:
                known[0].validate(arguments)
            return build(arguments, headers)

        return check_and_build
