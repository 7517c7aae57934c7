"""The tasks that this process has defined, by name and by alias.

Invariant: a job never runs another function than the one that it was enqueued for. A module that is loaded again
defines its tasks again. So may a test, but the task that it displaces can then no longer be enqueued.
"""

from weakref import WeakSet

from .origin import clash
from .spec import TaskSpec

tasks: dict[str, TaskSpec] = {}
_ever_named: dict[str, WeakSet[TaskSpec]] = {}


def register(task: TaskSpec) -> None:
    names = (task.name, *task.aliases)
    earlier = {name: tasks[name] for name in names if name in tasks}
    for name, other in earlier.items():
        if not other._origin.gives_way_to(task._origin):
            raise clash(other._origin, task._origin, name)
    for name in names:
        for other in _ever_named.get(name, ()):
            other._give_name_to(task._origin)
    if (replaced := earlier.get(task.name)) and replaced.name == task.name:
        for alias in replaced.aliases:
            if tasks.get(alias) is replaced:
                del tasks[alias]
    _ever_named.setdefault(task.name, WeakSet()).add(task)
    tasks.update(dict.fromkeys(names, task))
