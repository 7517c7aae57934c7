"""Whether two tasks of one name are the same function, as after a reload, or two that clash."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from ..errors import InvalidOption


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

    def is_reload_of(self, old: Origin) -> bool:
        same_place = (self.path, self.loader) == (old.path, old.loader)
        return same_place and self.load is not None and self.load is not old.load

    def gives_way_to(self, new: Origin) -> bool:
        if self.is_same_function(new) or (self.is_local and self.load is None):
            return True
        if self.path != new.path:
            return False
        return self.load is None or new.load is None or new.is_reload_of(self)


def clash(old: Origin, new: Origin, name: str) -> InvalidOption:
    which = f"two functions called {old.path}" if old.path == new.path else f"{old.path} and {new.path}"
    return InvalidOption(f"{which} are both named {name!r}; rename one, or give each its own name=")
