"""Arguments and results to JSON and back, guided by a function's annotations.

Invariant: arguments that `encode` accepts come out of `decode` equal to what went in.
"""

import inspect
import math
import typing
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from pathlib import PurePath
from types import CoroutineType
from typing import Any

import msgspec
from msgspec import UNSET

from .errors import InvalidArguments, InvalidOption

MAX_BYTES = 16 * 1024 * 1024
MAX_NESTING = 100


def _from_custom(value: object) -> str:
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form; pass a dataclass, a plain value or an id")


def _to_custom(kind: type, value: object) -> Any:
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return kind(value)  # type: ignore[arg-type]
    raise TypeError(f"{getattr(kind, '__name__', kind)} has no JSON form; use a dataclass or a plain type")


_encode = msgspec.json.Encoder(enc_hook=_from_custom).encode
_encode_into = msgspec.json.Encoder(enc_hook=_from_custom).encode_into
_to_builtins = partial(msgspec.to_builtins, enc_hook=_from_custom)
_decode = msgspec.json.Decoder().decode
_astuple = msgspec.structs.astuple
_REFUSALS = (TypeError, ValueError, OverflowError, msgspec.MsgspecError)
_Parameter = inspect.Parameter


def to_json(value: object, what: str, outer_levels: int = 0) -> str:
    """Encode within the limits of size and nesting."""
    try:
        # Unlike encode(), which then crashes the process, this raises MemoryError when its buffer cannot grow.
        _encode_into(value, data := bytearray())
        size, levels = len(data), MAX_NESTING + outer_levels
        if size > MAX_BYTES:
            raise ValueError(f"{size:,} bytes of JSON is over the limit of 16 MiB; pass a path or key instead")
        # Searching is far quicker than counting, and a long text often holds no bracket.
        if size > 2 * levels and sum([data.count(mark, 0, data.rfind(mark) + 1) for mark in b"[{"]) > levels:
            _check_nesting(_decode(data), levels)
    except MemoryError:
        raise InvalidArguments(f"{what}: its JSON does not fit in memory; the limit is 16 MiB") from None
    except RecursionError:
        raise InvalidArguments(f"{what}: nested deeper than the limit of {MAX_NESTING}") from None
    except _REFUSALS as error:
        raise InvalidArguments(f"{what}: {error}") from None
    return data.decode()


def _check_nesting(value: object, levels: int) -> None:
    layer = [value]
    for _ in range(levels + 1):
        containers = [item for item in layer if type(item) in (list, dict)]
        if not containers:
            return
        layer = [x for item in containers for x in (item.values() if isinstance(item, dict) else item)]  # type: ignore[attr-defined]
    raise RecursionError


def _has_nan(value: object) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    if isinstance(value, dict):
        return any(map(_has_nan, value.values()))
    return isinstance(value, list | tuple) and any(map(_has_nan, value))


def _hints(function: Callable[..., Any], task: str) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(function, include_extras=True)
    except Exception as error:
        raise InvalidOption(
            f"{task}: its annotations cannot be resolved ({error}); walq reads them at run time, "
            "so import those names at the top of the module, outside TYPE_CHECKING"
        ) from error
    return {name: Any if hint is object else hint for name, hint in hints.items()}


def _same(sent: Any, back: Any) -> bool:
    """Equality, but for Python's rule that a time in a repeated DST hour equals none of another zone."""
    if sent == back:
        return True
    if isinstance(sent, datetime):
        return isinstance(back, datetime) and sent.isoformat() == back.isoformat()
    if type(sent) is not type(back):
        return False
    if names := getattr(sent, "__struct_fields__", None) or getattr(sent, "__dataclass_fields__", None):
        return all(_same(getattr(sent, name, None), getattr(back, name, None)) for name in names)
    if isinstance(sent, dict):
        return sent.keys() == back.keys() and all(_same(value, back[key]) for key, value in sent.items())
    return isinstance(sent, list | tuple) and len(sent) == len(back) and all(map(_same, sent, back))


def _unequal(task: str, name: str, sent: object, back: object) -> InvalidArguments:
    return InvalidArguments(
        f"{task}: argument {name!r} would not come back equal: {sent!r:.80} would arrive as {back!r:.80}; "
        "pass a value of the parameter's type, or annotate the parameter with this value's type"
    )


def encode_untyped(task: str, arguments: Mapping[str, Any]) -> str:
    """Arguments for a task whose code is not at hand, in the JSON form that its annotations will read."""
    text = to_json(arguments, f"{task}: arguments", outer_levels=1)
    if "null" in text and _has_nan(_to_builtins(arguments)):
        raise InvalidArguments(f"{task}: NaN and infinity have no JSON form")
    return text


class Codec:
    """The JSON form of one function's arguments and result.

    For a batch task the function takes a list, and each job's arguments are one `item` of it.
    """

    def __init__(self, task: str, function: Callable[..., Any], batch: bool = False) -> None:
        self._task, self._what = task, f"{task}: arguments"
        hints = _hints(function, task)
        parameters = list(inspect.signature(function).parameters.values())
        if batch:
            (item,) = typing.get_args(hints.get(parameters[0].name)) or (Any,)
            parameters, hints = [_Parameter("item", _Parameter.POSITIONAL_OR_KEYWORD)], {"item": item}
        self._signature = inspect.Signature(parameters)
        self._plain = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self._extra = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        named = [p for p in parameters if p.name != self._extra]
        self.names = tuple(p.name for p in named)
        self.defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self._all_required = self._plain and not self.defaults

        # An omitted argument stays UNSET and out of the JSON, so the deployed default applies.
        struct_fields: list[Any] = []
        for p in named:
            hint = hints.get(p.name, Any)
            if p.name == self._rest:
                struct_fields.append((p.name, tuple[hint, ...], UNSET))  # type: ignore[valid-type]
            else:
                struct_fields.append((p.name, hint) if p.default is p.empty else (p.name, hint, UNSET))
        try:
            self._struct = msgspec.defstruct(
                "Arguments", struct_fields, kw_only=not self._plain, forbid_unknown_fields=not self._extra
            )
            self._read = msgspec.json.Decoder(self._struct, dec_hook=_to_custom).decode
            self._read_extra = msgspec.json.Decoder(hints.get(self._extra or "", Any)).decode
            self._result_hint = hints.get("return", Any)
            self._read_result = msgspec.json.Decoder(self._result_hint, dec_hook=_to_custom).decode
        except (TypeError, NameError) as error:
            raise InvalidOption(f"{task}: its annotations have no JSON form: {error}") from error

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        try:
            sent = self._struct(*args, **kwargs) if self._plain else self._by_name(args, kwargs)
        except TypeError as error:
            raise InvalidArguments(f"{self._task}{self._signature}: {error}") from None
        text = to_json(sent, self._what, 1)
        try:
            back = self._read(text) if self._plain else self.arguments(text)
        except msgspec.MsgspecError as error:
            problem = "NaN and infinity have no JSON form" if _has_nan(_to_builtins(sent)) else error
            raise InvalidArguments(f"{self._what}: {problem}") from None
        if back != sent:
            returned = self.arguments(text)
            for name, value in self._by_name(args, kwargs).items():
                if not _same(value, returned.get(name)):
                    raise _unequal(self._task, name, value, returned.get(name))
        return text

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(self._signature.bind(*args, **kwargs).arguments)
        extra = named.pop(self._extra, {}) if self._extra else {}
        if clash := extra.keys() & set(self.names):
            raise TypeError(f"the keyword {clash.pop()!r} is also the name of a parameter")
        return named | extra

    def arguments(self, text: str) -> dict[str, Any]:
        """Stored arguments by name, as their annotated types. Raises msgspec's errors."""
        values = zip(self.names, _astuple(self._read(text)), strict=True)
        named = {name: value for name, value in values if value is not UNSET}
        if self._extra:
            for name, raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items():
                if name not in named:
                    named[name] = self._read_extra(raw)
        return named

    def decode(self, text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Stored arguments, ready for the call."""
        try:
            if self._all_required:
                return _astuple(self._read(text)), {}
            named = self.arguments(text)
        except msgspec.MsgspecError as error:
            raise InvalidArguments(f"{self._what} do not fit its signature: {error}") from None
        if self._plain:
            return (), named
        args: list[Any] = []
        for name, p in self._signature.parameters.items():
            if p.kind is p.VAR_POSITIONAL:
                args += named.pop(name, ())
            elif p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
                args.append(named.pop(name, p.default))
        return tuple(args), named

    def encode_result(self, value: object) -> str:
        if isinstance(value, CoroutineType):
            value.close()
            raise InvalidArguments("the handler returned a coroutine, so it never ran; make its wrapper an async def")
        text = to_json(value, "the result cannot be stored")
        if "null" in text and _has_nan(_to_builtins(value)):
            raise InvalidArguments("the result cannot be stored: NaN and infinity have no JSON form")
        if self._result_hint is not Any:
            self.decode_result(text)
        return text

    def decode_result(self, text: str) -> Any:
        try:
            return self._read_result(text)
        except msgspec.MsgspecError as error:
            raise InvalidArguments(f"the result does not fit the return annotation: {error}") from None

    def schema(self) -> dict[str, Any]:
        """The arguments' JSON Schema, for those who enqueue without the code."""
        return msgspec.json.schema(self._struct, schema_hook=lambda _: {"type": "string"})

    def json_defaults(self) -> dict[str, Any]:
        """The defaults that have a JSON form, for templates."""
        found = {}
        for name, value in self.defaults.items():
            try:
                found[name] = _decode(_encode(value))
            except _REFUSALS:
                continue
        return found
