"""Digests of the user's code and data, by which a resume can tell that they have changed."""

import ast
import hashlib
import inspect
import io
import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

import cloudpickle

_NOT_THE_USERS = ("a2c_ppo_acktr", "torch", "gymnasium", "abc", "builtins", "typing")


def code_fingerprint(target: Any) -> str:
    """Of the modules that define a class and its bases, or a function; without their comments.

    In a script or a notebook only the definition counts, since the rest says how it is run.
    """
    while isinstance(target, partial):
        target = target.func
    if not hasattr(target, "__qualname__"):
        target = type(target)
    pieces: list[str] = []
    for each in getattr(target, "__mro__", [target]):
        module = str(each.__module__)
        if module in ("__main__", "__mp_main__") or not _has_source(module):
            pieces += _bytecode(each) if module.partition(".")[0] not in _NOT_THE_USERS else ()
        elif module.partition(".")[0] not in _NOT_THE_USERS:
            pieces.append(ast.dump(ast.parse(inspect.getsource(sys.modules[module]))))
    return _digest("\n".join(pieces).encode())


def data_fingerprint(value: Any) -> str | None:
    """None for what cannot be pickled."""
    file = io.BytesIO()
    pickler = cloudpickle.Pickler(file)
    pickler.fast = True  # or the bytes would depend on which equal objects are the same one
    try:
        pickler.dump(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
    except Exception:
        return None
    return _digest(file.getvalue())


def _has_source(module: str) -> bool:
    try:
        return bool(inspect.getsource(sys.modules[module]))
    except (KeyError, OSError, TypeError):
        return False


def _bytecode(value: Any) -> Iterator[str]:
    value = getattr(value, "__func__", getattr(value, "fget", value))
    if isinstance(value, type):
        for name, member in sorted(vars(value).items()):
            if name not in ("__doc__", "__module__", "__firstlineno__") and not isinstance(
                member, type
            ):
                yield from _bytecode(member)
    elif inspect.isfunction(value):
        for part in (value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).values()):
            yield from _bytecode(part)
    elif isinstance(value, CodeType):
        yield value.co_code.hex() + " ".join(value.co_names)
        yield from _bytecode(value.co_consts)
    elif isinstance(value, tuple):
        for item in value:
            yield from _bytecode(item)
    elif isinstance(value, int | float | str):
        yield repr(value)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
