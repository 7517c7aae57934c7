"""The tasks that this process has defined, by name and by alias.

Invariant: a job never runs another function than the one that it was enqueued for. A module that is loaded again
defines its tasks again. So may a test, but the task that it displaces can then no longer be enqueued.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from .errors import InvalidOption

if TYPE_CHECKING:
    from .tasks import Task

tasks: dict[str, Task[..., Any]] = {}
_ever_named: dict[str, WeakSet[Task[..., Any]]] = {}


class Origin:
    """Which function a task was made of, and during which load of which module, if any."""

    def __init__(self, function: Callable[..., Any], module: str) -> None:
        self.function, self.path = function, f"{module}.{function.__qualname__}"
        self.is_local = "<locals>" in self.path
        self.loader = ""
        self.load: CodeType | None = None
        """Each load of a module, and each cell of a notebook, runs a code object of its own."""
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        running, spec = frame.f_globals.get("__name__"), frame.f_globals.get("__spec__")
        if frame.f_code.co_name != "<module>":
            return
        if running == function.__module__ and not self.is_local:
            self.loader, self.load = module, frame.f_code
        elif spec and spec.name == running:  # An import, and not the main program, which may be a test runner.
            self.loader, self.load = spec.name, frame.f_code

    def is_same_function(self, other: Origin) -> bool:
        return self.function == other.function or (self.path == other.path and self._parts() == other._parts())

    def _parts(self) -> list[object]:
        from .functions import captured

        if not isinstance(function := self.function, FunctionType):
            return [function]
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return [function.__code__, *map(id, captured(function) + defaults)]

    def gives_way_to(self, new: Origin) -> bool:
        if self.is_same_function(new) or (self.is_local and self.load is None):
            return True
        if self.path != new.path:
            return False
        return self.load is None or new.load is None or (self.loader == new.loader and self.load is not new.load)


def _clash(old: Origin, new: Origin, name: str) -> InvalidOption:
    which = f"two functions called {old.path}" if old.path == new.path else f"{old.path} and {new.path}"
    return InvalidOption(f"{which} are both named {name!r}; rename one, or give each its own name=")


def register(task: Task[..., Any]) -> None:
    names = (task.name, *task.aliases)
    earlier = {name: tasks[name] for name in names if name in tasks}
    for name, other in earlier.items():
        if not other._origin.gives_way_to(task._origin):
            raise _clash(other._origin, task._origin, name)
    for name in earlier:
        for other in _ever_named.get(name, ()):
            vars(other).pop("codec", None)  # So that its next use comes to `refuse_if_displaced`.
    if (replaced := earlier.get(task.name)) and replaced.name == task.name:
        for alias in replaced.aliases:
            if tasks.get(alias) is replaced:
                del tasks[alias]
    _ever_named.setdefault(task.name, WeakSet()).add(task)
    tasks.update(dict.fromkeys(names, task))


def refuse_if_displaced(task: Task[..., Any]) -> None:
    current = tasks.get(task.name, task)._origin
    reloaded = current.load is not None and current.path == task._origin.path
    if not reloaded and not current.is_same_function(task._origin):
        raise _clash(task._origin, current, task.name)
