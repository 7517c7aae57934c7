"""What a task's function takes and returns, seen through its decorators."""

import inspect
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

Function = Callable[..., Any]

_OPEN_ENDED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

# From Python 3.14 annotations are evaluated when they are read, and a name in one may not exist yet.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _UNEVALUATED: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
    _ANNOTATIONS: dict[str, Any] = {"format": Format.FORWARDREF}
else:
    _UNEVALUATED: dict[str, Any] = {}
    _ANNOTATIONS: dict[str, Any] = {}


def signature(function: Function) -> inspect.Signature:
    """What a call must fit: the parameters of a wrapper that lists its own, and otherwise those of what it wraps."""
    if not isinstance(function, FunctionType) or not hasattr(function, "__wrapped__"):
        return inspect.signature(function, **_UNEVALUATED)
    own = inspect.signature(function, follow_wrapped=False, **_UNEVALUATED)
    if vars(function).get("__signature__") is not None:
        return own
    inner = signature(function.__wrapped__)
    if function.__code__.co_flags & _OPEN_ENDED:
        return inner
    # A wrapper that only has other names for the same parameters, or further optional ones, is called by position.
    (own_needed, own_all), (needed, by_position) = _positional(own), _positional(inner)
    fits = len(own_needed) == len(needed) and len(own_all) >= len(by_position) == len(inner.parameters)
    supplies_the_rest = own_needed == needed and not inner.parameters.keys() <= own.parameters.keys()
    return inner if fits and not supplies_the_rest else own


def _positional(found: inspect.Signature) -> tuple[list[str], list[str]]:
    """The names of the parameters that are required, and of all that can be given by position."""
    every = found.parameters.values()
    return [p.name for p in every if p.default is p.empty], [p.name for p in every if p.kind <= p.POSITIONAL_OR_KEYWORD]


def annotation(function: Function, name: str) -> Any:
    """The type of one parameter, or of "return". Raises whatever evaluating it raises."""
    written = inspect.unwrap(function)
    annotated = function.__func__ if inspect.ismethod(function) else function
    alone = SimpleNamespace(__annotations__={name: inspect.get_annotations(annotated, **_ANNOTATIONS).get(name, Any)})
    generics = {parameter.__name__: parameter for parameter in getattr(written, "__type_params__", ())}
    return typing.get_type_hints(alone, getattr(written, "__globals__", {}), generics, include_extras=True)[name]


def _maker(wrapper: Function) -> str:
    """The decorator that made a wrapper. functools.wraps renames a function, but not its code."""
    code = getattr(wrapper, "__code__", None)
    return code.co_qualname.partition(".<locals>")[0] if code else type(wrapper).__name__


def decorator_advice(function: Function) -> str:
    """Words to add to an error about a parameter, which a decorator may be meant to supply."""
    makers = []
    while hasattr(function, "__wrapped__"):
        makers.append(f"@{_maker(function)}")
        function = function.__wrapped__
    if not makers:
        return ""
    return (
        f". If the decorator {' or '.join(makers)} supplies a parameter, let its wrapper list the parameters that "
        "callers pass, or set the wrapper's __signature__ to them"
    )


def captured(function: Function) -> list[object]:
    """The values that a function takes from the scope in which it was made."""
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The name is not bound yet.
            values.append(cell.cell_contents)
    return values


def hidden_name(function: Function) -> str | None:
    """For a wrapper that has not taken the name of the function that it wraps: what is wrong, and the cure."""
    if not isinstance(function, FunctionType) or "<locals>" not in function.__qualname__:
        return None
    if hasattr(function, "__wrapped__") or function.__name__ != function.__code__.co_name:
        return None
    passes_all_on = function.__code__.co_flags & _OPEN_ENDED == _OPEN_ENDED
    scope = function.__qualname__.rpartition(".")[0]
    for inner in captured(function):
        if type(inner) is not FunctionType or inner.__name__ == "<lambda>" or inner.__qualname__.startswith(scope):
            continue
        # While its decorators run, a function is not yet in its module.
        is_global = inner.__qualname__ == inner.__name__
        unbound = is_global and getattr(sys.modules.get(inner.__module__), inner.__name__, None) is not inner
        if unbound or passes_all_on:
            return (
                f"{inner.__name__}: the decorator @{_maker(function)} hides its name, so every task under it would be "
                f"named {function.__name__!r}; put @functools.wraps(…) on that wrapper, or give the task a name="
            )
    return None
