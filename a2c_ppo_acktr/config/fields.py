"""Declares settings, and turns what a flag, a file or a caller gave into a checked value."""

import dataclasses
import json
import math
import numbers
import operator
import os
from decimal import Decimal, InvalidOperation
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.plugins import Reference

_T = TypeVar("_T")

_LARGEST_INTEGER = 2**63 - 1
_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


def setting(
    default: Any,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    objects: bool = False,
    **bounds: float,
) -> Any:
    """Declare a field. Bounds are named ``at_least``, ``above``, ``at_most`` and ``below``.

    With ``objects``, Python callers may give a class for its name, or any value in a dictionary.
    """
    metadata = {"help": help, "aliases": aliases, "bounds": bounds, "objects": objects}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def names_of(section: Any) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(section))


def resolved(value: _T | None) -> _T:
    """Return an automatic setting that has been resolved against the environment."""
    assert value is not None, "the configuration has not been resolved"
    return value


def value_type(field: dataclasses.Field[Any]) -> tuple[Any, bool]:
    """Return a field's type without ``None``, and whether ``None`` is allowed."""
    if get_origin(field.type) in (Union, UnionType):
        return next(kind for kind in get_args(field.type) if kind is not NoneType), True
    return field.type, False


def checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """Convert a value, which may still be text, to the field's type and check its range."""
    kind, optional = value_type(field)
    if optional and (value is None or (kind is not str and value == "auto")):
        return None
    if field.name == "engine" and value == "fused":
        raise UsageError(
            "--engine fused no longer exists. Leave the flag out, or give --engine compiled, "
            "which replaces it."
        )
    try:
        return _convert(kind, value, field.metadata["bounds"], field.metadata["objects"])
    except _Expected as expected:
        raise UsageError(f"{flag(field.name)} must be {expected}, not {value!r}.") from None


def check_fields(settings: Any) -> None:
    """Replace each field of a frozen dataclass with its checked value."""
    for field in dataclasses.fields(settings):
        object.__setattr__(settings, field.name, checked(field, getattr(settings, field.name)))


def positive_integer(text: str) -> int:
    try:
        return int(_convert(int, text, {"at_least": 1}))
    except _Expected as expected:
        raise UsageError(f"must be {expected}, not {text!r}") from None


class _Expected(Exception):
    """Carries a description of what the value should have been."""


def _convert(kind: Any, value: Any, bounds: dict[str, float], objects: bool = False) -> Any:
    origin = get_origin(kind)
    if origin is Literal:
        if value not in get_args(kind):
            raise _Expected("one of " + ", ".join(get_args(kind)))
        return value
    if origin is tuple:
        items = _items(value)
        return tuple(_convert(get_args(kind)[0], item, bounds, objects) for item in items)
    if origin is dict:
        if objects and isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {k: _json_object({k: v})[k] if is_json(v) else v for k, v in value.items()}
        return _json_object(value)
    if objects and callable(value):
        return Reference.to(value)
    if kind is bool:
        if not isinstance(value, bool):
            raise _Expected("true or false")
        return value
    if kind is str:
        if not isinstance(value, str | os.PathLike):
            raise _Expected("text")
        return os.fspath(value)
    number = _number(value, whole=kind is int)
    if not all(_BOUNDS[name](number, limit) for name, limit in bounds.items()):
        limits = (f"{name.replace('_', ' ')} {limit:g}" for name, limit in bounds.items())
        raise _Expected(" and ".join(limits))
    return number


def _items(value: Any) -> list[Any]:
    items = []
    for item in value if isinstance(value, list | tuple) else [value]:
        is_list = isinstance(item, str) and not isinstance(item, Reference) and "{" not in item
        items += [part for part in item.split(",") if part] if is_list else [item]
    return items


def _number(value: Any, whole: bool) -> int | float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise _Expected("a number")
    try:
        exact = Decimal(str(value))  # reads 1e6 and 1_000_000, and keeps large seeds exact
    except InvalidOperation:
        raise _Expected("a number") from None
    if not exact.is_finite() or not math.isfinite(float(exact)):
        raise _Expected("a finite number")
    if not whole:
        return float(exact)
    if exact != exact.to_integral_value():
        raise _Expected("a whole number")
    if abs(exact) > _LARGEST_INTEGER:
        raise _Expected("smaller than 2**63")
    return int(exact)


def is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def _json_object(value: Any) -> dict[str, Any]:
    expected = _Expected("""a JSON object, such as '{"gravity": 9.8}'""")
    try:
        # The round trip refuses what run.json could not hold.
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError):
        raise expected from None
    if not isinstance(parsed, dict):
        raise expected
    return parsed
