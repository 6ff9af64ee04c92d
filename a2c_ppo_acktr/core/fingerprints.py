"""Digests of the user's code and data, by which a resume can tell that they have changed."""

import ast
import dis
import hashlib
import inspect
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

_NOT_THE_USERS = ("a2c_ppo_acktr", "torch", "gymnasium", "abc", "builtins", "typing")


def code_fingerprint(target: Any, with_globals: bool = False) -> str:
    """Of the modules that define a class and its bases, or a function; without their comments.

    In a script or a notebook only the definition counts, since the rest says how it is run;
    ``with_globals``, so do the constants, functions and classes that it names.
    """
    while isinstance(target, partial):
        target = target.func
    if not hasattr(target, "__qualname__"):
        target = type(target)
    pieces: list[str] = []
    seen: set[Any] | None = set() if with_globals else None
    for each in getattr(target, "__mro__", [target]):
        module = str(each.__module__)
        if module in ("__main__", "__mp_main__") or not _has_source(module):
            pieces += (
                _bytecode(each, seen) if module.partition(".")[0] not in _NOT_THE_USERS else ()
            )
        elif module.partition(".")[0] not in _NOT_THE_USERS:
            pieces.append(ast.dump(ast.parse(inspect.getsource(sys.modules[module]))))
    return _digest("\n".join(pieces).encode())


def helper_fingerprints(modules: Iterable[str]) -> dict[str, str]:
    """Of these modules and all that they import, as far as those are the user's own files."""
    found: dict[str, str] = {}
    waiting, seen = list(modules), set[str]()
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            if own := _own_module(name):
                found[name] = _digest(ast.dump(own[0]).encode())
                waiting += _imports(*own)
    return found


def package_fingerprint(*folders: str) -> str:
    """Of this package's own source, which a user may edit."""
    root = Path(__file__).parents[1]
    files = (file for folder in folders for file in sorted((root / folder).rglob("*.py")))
    return _digest(b"".join(map(Path.read_bytes, files)))


def is_installed(package: str, file: str) -> bool:
    return f"-packages{os.sep}" in file or package in sys.stdlib_module_names


def _own_module(name: str) -> tuple[ast.Module, str] | None:
    """Its syntax tree and its package. Nothing is imported, and a script counts for nothing."""
    top, *inner = name.split(".")
    if top in (*_NOT_THE_USERS, "__main__", "__mp_main__", ""):
        return None
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
    for part in inner:
        places = list((spec and spec.submodule_search_locations) or ())
        spec = PathFinder.find_spec(part, places) if places else None
    if not (spec and spec.origin and spec.origin.endswith(".py")) or is_installed(top, spec.origin):
        return None
    is_package = spec.submodule_search_locations is not None
    with suppress(OSError, SyntaxError):  # an import of it will say so
        tree = ast.parse(Path(spec.origin).read_bytes())
        return tree, name if is_package else name.rpartition(".")[0]
    return None


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative one, outside any package
                yield (base := resolve_name("." * node.level + (node.module or ""), package))
                yield from (f"{base}.{each.name}" for each in node.names)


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


def _bytecode(value: Any, seen: set[Any] | None) -> Iterator[str]:
    value = getattr(value, "__func__", getattr(value, "fget", value))
    if seen is not None and (isinstance(value, type) or inspect.isfunction(value)):
        if value in seen:
            return
        seen.add(value)
    if isinstance(value, type):
        for name, member in sorted(vars(value).items()):
            if name not in ("__doc__", "__module__", "__firstlineno__") and not isinstance(
                member, type
            ):
                yield from _bytecode(member, seen)
    elif inspect.isfunction(value):
        for part in (value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).values()):
            yield from _bytecode(part, seen)
        for name in () if seen is None else _globals_read(value.__code__):
            used = value.__globals__.get(name)
            is_defined_here = callable(used) and getattr(used, "__module__", "") == value.__module__
            if is_defined_here or (name.isupper() and not callable(used)):
                yield from _bytecode(used, seen)
    elif isinstance(value, CodeType):
        yield value.co_code.hex() + " ".join(value.co_names)
        yield from _bytecode(value.co_consts, seen)
    elif isinstance(value, tuple):
        for item in value:
            yield from _bytecode(item, seen)
    elif isinstance(value, int | float | str):
        yield repr(value)


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _globals_read(inner) if isinstance(inner, CodeType) else ()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
