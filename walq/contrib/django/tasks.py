"""Each Django task is also a walq task, named by its module path, so all that walq does by task applies to it."""

from __future__ import annotations

import sys
from typing import Any

from ...definitions import registry
from ...tasks import Enqueuer, module_of
from ...tasks import Task as WalqTask
from .api import Task, apps, autodiscover_modules, timezone
from .running import handler


def _name(task: Task[..., Any]) -> str:
    """Its `module_path`, as a worker has it: in a script, Django's own starts with `__main__`."""
    return f"{module_of(task.func)}.{task.func.__qualname__}"


class Twin(WalqTask[..., Any]):
    """`declared` is the Django task as its decorator made it."""

    def __init__(self, declared: Task[..., Any]) -> None:
        options = {"name": _name(declared), "queue": declared.queue_name, "priority": int(declared.priority)}
        super().__init__(handler(declared), options)
        self.declared = declared


def twin(task: Task[..., Any]) -> Twin:
    """The walq task for a Django task or for any `using()` of it, made at first need."""
    known = registry.tasks.get(_name(task))
    if isinstance(known, Twin) and known.declared.func is task.func:
        return known
    # While the decorator runs, the module does not have the name yet, and `task` is the declared one.
    named = getattr(sys.modules.get(task.func.__module__), task.func.__name__, None)
    return Twin(named if isinstance(named, Task) and named.func is task.func else task)


def enqueuer(task: Task[..., Any]) -> Enqueuer[..., Any]:
    """The twin with only what `using()` changed, which leaves queue.toml its say over the decorator."""
    own = twin(task)
    changed: dict[str, Any] = {}
    if task.queue_name != own.declared.queue_name:
        changed["queue"] = task.queue_name
    if task.priority != own.declared.priority:
        changed["priority"] = int(task.priority)
    if (moment := task.run_after) is not None:
        changed["run_at"] = moment if timezone.is_aware(moment) else timezone.make_aware(moment)
    return own.using(**changed) if changed else own


def discover() -> None:
    """Import each app's `tasks` module. Its tasks of other backends may come here by `using(backend=…)`."""
    autodiscover_modules("tasks")
    for app in apps.get_app_configs():
        for value in list(getattr(sys.modules.get(f"{app.name}.tasks"), "__dict__", {}).values()):
            if issubclass(type(value), Task):  # isinstance would wake a lazy object.
                twin(value)
