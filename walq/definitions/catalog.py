"""Finding a task's definition, for one client: in this process's code, or else as workers published it."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec

from ..errors import InvalidOption
from . import registry, scripts
from .definition import Definition
from .factory import JobFactory
from .prepared import TaskRef
from .spec import TaskSpec

Published = Callable[[], Mapping[str, str]]

_FRESH_SECONDS = 1.0


def names_of(task: str, catalog: Mapping[str, str]) -> list[str]:
    """The name and the aliases under which a task's jobs may be stored."""
    local = [name for name, known in registry.tasks.items() if known.name == task]
    return sorted({task, *local, *(name for name, stored in catalog.items() if Definition.read(stored).name == task)})


class Catalog:
    def __init__(self, overrides: Mapping[str, Mapping[str, Any]], modules: Collection[str]) -> None:
        self._overrides, self._modules = overrides, modules
        self._local: dict[TaskSpec, Definition] = {}
        self._decoded: dict[str, tuple[str, Definition]] = {}
        self._published: Mapping[str, str] = {}
        self._read_at = 0.0

    def factory(self, source: TaskRef[..., Any], read: Published) -> JobFactory:
        task = source._task or registry.tasks.get(source.name)
        found = (self._local.get(task) or self._first_use(task, read)) if task else self._by_name(source.name, read)
        if (factory := source._factory) is None or factory.definition is not found:
            check = None if source._task else task.codec.decode if task else found.validate
            factory = source._factory = JobFactory(found, source._options, check)
        return factory

    def of_task(self, task: TaskSpec) -> Definition:
        if task not in self._local:
            self._local[task] = task._definition(self._overrides.get(task.name, {}))
        return self._local[task]

    def _first_use(self, task: TaskSpec, read: Published) -> Definition:
        """A script names its tasks before this queue is known, so its workers may have other names for them."""
        path, own = scripts.path_of(task.function.__module__), task.function.__name__
        if path and task.name == f"{task.module}.{own}" and task.module not in self._modules:
            published = read()
            for module in scripts.importable_as(path) if task.name not in published else ():
                if module in self._modules or f"{module}.{own}" in published:
                    raise InvalidOption(
                        f"{task.name}: workers know this task as {module}.{own}, and would never run the job; "
                        f"start this script as `python -m {module}`, or give the task a name="
                    )
        return self.of_task(task)

    def _by_name(self, name: str, read: Published) -> Definition:
        if name not in self._published or time.monotonic() > self._read_at + _FRESH_SECONDS:
            self._published, self._read_at = read(), time.monotonic()
        latest = self._published.get(name, "")
        text, found = self._decoded.get(name) or ("", None)
        if found is None or latest != text:
            found = Definition.read(latest) if latest else Definition(name, known=False)
            found = msgspec.structs.replace(found, options=found.options.updated(self._overrides.get(name, {})))
            self._decoded[name] = (latest, found)
        return found
