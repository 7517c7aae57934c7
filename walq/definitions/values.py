"""Which values and types have a JSON form, beyond what msgspec knows, and whether a value survived the trip."""

import math
import numbers
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, MappingView, Sequence, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any

from msgspec import UNSET
from msgspec import inspect as kinds

# Each gets the base class from here, because a library that fakes the time replaces this module's names.
_TO_BASE: dict[type, Callable[[Any, Any], object]] = {
    str: lambda base, value: base.__str__(value),
    float: lambda base, value: base(value),
    bytes: lambda base, value: base(memoryview(value)),
    Decimal: lambda base, value: base(value),
    datetime: lambda base, value: base.combine(value.date(), value.timetz()),
    date: lambda base, value: base(value.year, value.month, value.day),
    time: lambda base, value: base(value.hour, value.minute, value.second, value.microsecond, value.tzinfo),
    timedelta: lambda base, value: base(seconds=value.total_seconds()),
    PurePath: lambda _, value: str(value),
    numbers.Integral: lambda _, value: operator.index(value),
    Mapping: lambda _, value: dict(value),
}
_LISTS: Any = (Sequence, Set, MappingView)
_TEXTS = (str, bytes, bytearray, memoryview)
_ANY = kinds.AnyType()


def to_plain(value: Any) -> object:
    """msgspec's `enc_hook`: a value of a subclass or a look-alike, as the type that it stands for."""
    for base, convert in _TO_BASE.items():
        if isinstance(value, base):
            return convert(base, value)
    if isinstance(value, _LISTS):
        return list(value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.bool_ | numpy.float16 | numpy.float32):
        return value.item()
    raise TypeError(f"a {type(value).__name__} has no JSON form; pass a dataclass, a plain value or an id")


def _is_path(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, PurePath)


def from_plain(kind: Any, value: object) -> Any:
    """msgspec's `dec_hook`."""
    if kind is object:
        return value
    if _is_path(kind):
        return kind(value)
    raise TypeError(f"{getattr(kind, '__name__', kind)} has no JSON form; use a dataclass or a plain type")


def schema_of(kind: type) -> dict[str, Any]:
    """msgspec's `schema_hook`, which takes an empty schema for none."""
    return {"title": "any value"} if kind is object else {"type": "string"}


def has_nan(value: object) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    if isinstance(value, dict):
        return any(map(has_nan, value.values()))
    return isinstance(value, list | tuple) and any(map(has_nan, value))


def _choices(kind: kinds.Type) -> list[kinds.Type]:
    if isinstance(kind, kinds.Metadata):
        return _choices(kind.type)
    if isinstance(kind, kinds.UnionType):
        return [choice for member in kind.types for choice in _choices(member)]
    return [kind]


def without_json_form(hint: Any) -> str | None:
    """The name of a type in an annotation that keeps its values from being stored. Raises TypeError or NameError."""
    seen: set[int] = set()

    def search(outer: kinds.Type) -> Iterator[str]:
        for kind in _choices(outer):
            if id(kind) in seen:
                continue
            seen.add(id(kind))
            if isinstance(kind, kinds.CustomType) and kind.cls is not object and not _is_path(kind.cls):
                yield getattr(kind.cls, "__name__", str(kind.cls))
            elif isinstance(kind, kinds.DictType):
                if isinstance(kind.key_type, kinds.CollectionType | kinds.TupleType) or hasattr(
                    kind.key_type, "fields"
                ):
                    yield "a dict with such keys"
                yield from search(kind.key_type)
                yield from search(kind.value_type)
            elif isinstance(kind, kinds.CollectionType):
                yield from search(kind.item_type)
            else:
                required = [field.type for field in getattr(kind, "fields", ()) if field.required]
                for part in getattr(kind, "item_types", required):
                    yield from search(part)

    return next(search(kinds.type_info(hint)), None)


def _member(outer: kinds.Type, key: object) -> kinds.Type:
    """The annotated type of a container's item, by its index or key, or of a field, by its name."""
    for kind in _choices(outer):
        if isinstance(kind, kinds.DictType):
            return kind.value_type
        if isinstance(key, int) and isinstance(kind, kinds.CollectionType):
            return kind.item_type
        if isinstance(key, int) and isinstance(kind, kinds.TupleType) and key < len(kind.item_types):
            return kind.item_types[key]
        for index, field in enumerate(getattr(kind, "fields", ())):
            if key in (index, field.name):
                return field.type  # type: ignore[no-any-return]
    return _ANY


def _field_names(value: object) -> Collection[str]:
    attributes = [attribute.name for attribute in getattr(value, "__attrs_attrs__", ())]
    return getattr(value, "__struct_fields__", None) or getattr(value, "__dataclass_fields__", None) or attributes


def same(sent: Any, back: Any, kind: kinds.Type) -> bool:
    """Equality, but a value may have become the class or the kind of sequence that its annotation asks for."""
    if sent == back:
        return True
    if isinstance(sent, datetime):  # By Python's rule, a time in a repeated DST hour equals none of another zone.
        return isinstance(back, datetime) and sent.isoformat() == back.isoformat()
    if names := _field_names(sent):
        return isinstance(sent, type(back)) and all(
            same(getattr(sent, name, UNSET), getattr(back, name, UNSET), _member(kind, name)) for name in names
        )
    if isinstance(sent, Mapping):
        alike = isinstance(back, dict) and sent.keys() == back.keys()
        return alike and all(same(value, back[key], _member(kind, key)) for key, value in sent.items())
    if not isinstance(sent, _LISTS) or isinstance(sent, _TEXTS) or not isinstance(back, list | tuple):
        return False
    if not isinstance(sent, type(back)) and isinstance(kind, kinds.AnyType | kinds.CustomType):
        return False
    items = list(sent)
    return len(items) == len(back) and (
        items == list(back) or all(same(item, back[index], _member(kind, index)) for index, item in enumerate(items))
    )
