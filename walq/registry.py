"""The tasks that this process has defined, by name and by alias."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .errors import InvalidOption

if TYPE_CHECKING:
    from .tasks import Task

tasks: dict[str, Task[..., Any]] = {}


def _origin(task: Task[..., Any]) -> str:
    return f"{task.module}.{task.function.__qualname__}"


def register(task: Task[..., Any]) -> None:
    """A function may be defined again, as in a reloaded module or a test, but two may not share a name."""
    for name in (task.name, *task.aliases):
        if (other := tasks.get(name)) and _origin(other) != _origin(task) and "<locals>" not in _origin(other):
            raise InvalidOption(f"{_origin(other)} and {_origin(task)} are both named {name!r}; rename one")
    tasks.update(dict.fromkeys((task.name, *task.aliases), task))
