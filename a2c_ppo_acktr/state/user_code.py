"""Finds the user's code behind some classes and functions, the data that it names, and the global
generators that it draws from. Its fingerprint tells whether any of that has been edited.
"""

import dis
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import EnumType
from functools import cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator, registry

from a2c_ppo_acktr.state import kinds
from a2c_ppo_acktr.state.digests import digest_text
from a2c_ppo_acktr.state.generators import NUMPY, RANDOM, RANDOM_CLASS, TORCH
from a2c_ppo_acktr.state.table import Rules, Table

# The tests play environments of each of these, and restore them.
_STOCK = frozenset(
    {"gymnasium", "gym", "ale_py", "minigrid", "popgym", "minatar", "shimmy", "dm_control"}
    | {"pybullet_envs_gymnasium", "pettingzoo", "mpe2", "a2c_ppo_acktr", "builtins"}
)
KEYWORD, CODE = "the argument ", "the code of "  # how the names of fingerprints start
_WRAPPED = ("__func__", "fget", "fset", "func", "__wrapped__")


def is_stock(module: str) -> bool:
    return module.partition(".")[0] in _STOCK


class UserCode:
    """``builders`` are classes, functions or ids of environments; ``kwargs`` are arguments."""

    def __init__(self, builders: Iterable[Any], kwargs: Mapping[str, Any] | None = None) -> None:
        builders = list(builders)
        self.definitions: dict[int, Any] = {}  # the user's classes and functions
        self.named: dict[int, Any] = {}  # those, and the ones of libraries that they name
        self.sources: set[str] = set()  # the global generators
        self._data: dict[str, Any] = {}  # globals, class attributes and captured values
        self._places: dict[str, tuple[Any, str]] = {}  # the holder and the name of each of those
        self._late_imports: set[str] = set()  # inside functions, so maybe not yet made
        self._packages = {_package(each) for each in builders} - _STOCK - sys.stdlib_module_names
        for each in builders:
            if isinstance(each, str):
                self._visit_id(each)
            else:
                self._visit(getattr(each, "__qualname__", "the factory"), each)
        for name, value in (kwargs or {}).items():
            self._visit(KEYWORD + name, value)
        known = -1
        while known != len(self._data):  # data may hold more code, which names more data
            known, self.table = len(self._data), self._describe_data()
            self.follow(self.table)
        self._digests = _digests(self.table)

    def follow(self, table: Table) -> None:
        """Take in the functions in a table, and the classes of its objects."""
        functions = [each for each in table.objects.values() if type(each) is FunctionType]
        for each in (*table.code.values(), *functions):
            self._visit("", each)

    def read_data(self) -> dict[str, Any]:
        """Return the data as it is now, by name. The code may have bound other values."""
        now = {name: _namespace(at).get(key) for name, (at, key) in self._places.items()}
        return dict(sorted((self._data | now).items()))

    def write_data(self, data: Mapping[str, Any]) -> None:
        """Bind each name to the given value, where it has another."""
        now = self.read_data()
        for name, (holder, key) in self._places.items():
            if name in data and data[name] is not now[name]:
                (dict.__setitem__ if isinstance(holder, dict) else setattr)(holder, key, data[name])

    def changed_data(self) -> list[str]:
        """Return the names of the data that has changed since this object was made."""
        now = _digests(self._describe_data()) if self._data else {}
        return [name for name, digest in now.items() if self._digests.get(name) != digest]

    def shared_objects(self) -> dict[str, Any]:
        """Return every object in the data by its path, and the memory under its arrays."""
        objects = self.table.objects
        bases = {
            f"{path}.base": base
            for path, each in objects.items()
            if isinstance(each, (np.ndarray, kinds.loaded("torch", "Tensor")))
            and (base := each.base if isinstance(each, np.ndarray) else each._base) is not None
        }
        return bases | objects

    def unread(self) -> dict[str, str]:
        """Return what the data holds that cannot be read, by its path."""
        gaps = self.table.gaps.items()
        return {path.partition(".")[2]: node[1] for path, node in gaps if node[0] != "opaque"}

    def fingerprints(self) -> dict[str, str]:
        """Return digests of the code and of its data, by names that suit a message.

        Comments, docstrings and layout do not count.
        """
        by_module: dict[str, list[str]] = {}
        for each in self.definitions.values():
            body = _code_digest(each.__code__) if type(each) is FunctionType else each.__bases__
            names = body if isinstance(body, str) else [base.__qualname__ for base in body]
            by_module.setdefault(kinds.module_of(each), []).append(f"{each.__qualname__} {names}")
        for name, digest in module_fingerprints(self._late_imports).items():
            by_module.setdefault(name, []).append(digest)
        found = {CODE + n: digest_text(repr(sorted(set(x)))) for n, x in by_module.items()}
        return found | self._digests

    def _describe_data(self) -> Table:
        root = shared()
        vars(root).update(self.read_data())
        return Table([root], Rules(is_shared=True, are_layers=True))

    def _visit(self, name: str, value: Any, place: tuple[Any, str] | None = None) -> None:
        if isinstance(value, type | FunctionType):
            self._note_library(value)
            if id(value) not in self.definitions and self._is_own(_package(value)):
                self.definitions[id(value)] = value
                if isinstance(value, type):
                    self._visit_class(value)
                else:  # one from a table has no name, and what it captured is in that table
                    self._visit_function(value, with_captured=bool(name))
        elif isinstance(value, partial):
            parts = [("func", value.func), *enumerate(value.args), *value.keywords.items()]
            for key, part in parts:
                self._visit(f"{name}.{key}", part)
        elif isinstance(value, EnvSpec):
            self._visit_spec(value)
        elif isinstance(value, MethodType) and self._is_own(_package(value.__func__)):
            self._visit(name, value.__func__)
            self._visit(name, value.__self__)
        elif hasattr(type(value), "__get__") or isinstance(value, ModuleType | MethodType):
            self._note_library(value)
            for part in _WRAPPED:
                if isinstance(inner := getattr(value, part, None), FunctionType):
                    self._visit(name, inner)
        elif isinstance(value, type(len)) or not name:
            self._note_library(value)
        else:
            while self._data.setdefault(name, value) is not value:
                name += "'"
            if place:
                self._places[name] = place
            self._visit_id(value)

    def _visit_id(self, text: Any) -> None:
        """A text may be the id under which the user has registered an environment."""
        spec = registry.get(text.rpartition(":")[2]) if isinstance(text, str) else None
        if spec and id(spec) not in self.named:
            entry_point = spec.entry_point
            if not is_stock(
                entry_point.partition(":")[0]
                if isinstance(entry_point, str)
                else _package(entry_point)
            ):
                self._visit_spec(spec)

    def _visit_spec(self, spec: EnvSpec) -> None:
        entry_point: Any = spec.entry_point
        self.named[id(spec)] = EnvSpec
        if isinstance(entry_point, str) and not is_stock(entry_point.partition(":")[0]):
            with suppress(Exception):  # building it will say what is wrong
                entry_point = load_env_creator(entry_point)
        self._packages |= {_package(entry_point)} - _STOCK - sys.stdlib_module_names
        self._visit(spec.id, entry_point)
        self._visit(f"the time limit of {spec.id}", spec.max_episode_steps)
        for key, value in spec.kwargs.items():
            self._visit(f"{key} of {spec.id}", value)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__bases__:
            self._visit("", base)
        for name, value in sorted(vars(kind).items()):
            is_private = name.startswith(("__", "_abc_")) or name in ("spec", "metadata")
            if isinstance(value, FunctionType) or not (is_private or isinstance(kind, EnumType)):
                self._visit(f"{kind.__name__}.{name}", value, (kind, name))

    def _visit_function(self, function: Any, with_captured: bool) -> None:
        title, code = function.__qualname__, function.__code__
        if with_captured:
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # not yet assigned
                    self._visit(f"{name} of {title}", cell.cell_contents, (cell, "cell_contents"))
            defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
            for value in defaults:
                self._visit(f"a default of {title}", value)
        for first, *rest in _names(code):
            if first == "import":
                self._note_library(ModuleType(rest[0]))
                self._late_imports.add(rest[0])
            elif first == "const":
                self._visit_id(rest[0])
            elif first in function.__globals__:
                self._visit_global(function.__globals__, first, rest)

    def _visit_global(self, namespace: dict[str, Any], name: str, attributes: list[str]) -> None:
        value = namespace[name]
        while attributes and isinstance(value, ModuleType):
            namespace, (name, *attributes) = vars(value), attributes
            value = getattr(value, name, None)
        module = str(namespace.get("__name__"))
        if self._is_own(module.partition(".")[0]) or callable(value) or kinds.is_code(value):
            title = name if module in ("__main__", "__mp_main__") else f"{module}.{name}"
            self._visit(title, value, (namespace, name))

    def _note_library(self, value: Any) -> None:
        home, is_class = _home(value), isinstance(value, type)
        if kinds.is_code(value):
            self.named[id(value)] = value
        if home.partition(".")[0] == "torch":
            self.sources.add(TORCH)
        elif home == "random" and is_class:
            self.sources.add(RANDOM_CLASS)
        elif home == "random":
            self.sources |= {RANDOM, RANDOM_CLASS} if isinstance(value, ModuleType) else {RANDOM}
        elif home.startswith("numpy.random") and not is_class:
            self.sources |= set() if kinds.code_name(value) == "default_rng" else {NUMPY}

    def _is_own(self, package: str) -> bool:
        return package not in _STOCK and (
            package in self._packages or not kinds.is_installed(package)
        )


class shared:
    """Has the data as its attributes, so that one table describes it all."""


def _digests(table: Table) -> dict[str, str]:
    """Return a digest of each attribute of the table's one root, with the rows that it led to."""
    rows, found = list(table.rows.values()), {}
    for name, node in json.loads(rows[0])[2].items():
        found[name] = digest_text(repr((node, rows[table.spans.get(f".{name}", slice(0))])))
    return found


def _namespace(holder: Any) -> Mapping[str, Any]:
    if isinstance(holder, CellType):
        return {"cell_contents": holder.cell_contents}
    return holder if isinstance(holder, dict) else vars(holder)


def _home(value: Any) -> str:
    while isinstance(value, partial):
        value = value.func
    if isinstance(value, ModuleType):
        return value.__name__
    owner = None if isinstance(value, type) else getattr(value, "__self__", None)
    return kinds.module_of(value if getattr(value, "__module__", None) else type(owner))


def _package(value: Any) -> str:
    return _home(value).partition(".")[0]


def module_fingerprints(names: Iterable[str]) -> dict[str, str]:
    """Return digests of the user's files among these modules and all that they import.

    They are compiled but not run.
    """
    found, waiting = dict[str, str](), list(dict.fromkeys(names))
    for name in waiting:
        top, *inner = name.split(".")
        with suppress(OSError, SyntaxError, ValueError, ImportError):  # an import will say so
            spec: Any = None if is_stock(top) or top in sys.stdlib_module_names else find_spec(top)
            for part in inner:
                places = list(getattr(spec, "submodule_search_locations", None) or ())
                spec = PathFinder.find_spec(part, places)
            if spec and str(spec.origin).endswith(".py") and "-packages" not in spec.origin:
                code = compile(Path(spec.origin).read_bytes(), spec.origin, "exec")
                found[name] = _code_digest(code)
                imports = [chain[1] for chain in _names(code) if chain[0] == "import"]
                parents = [name.rsplit(".", up)[0] for up in range(len(inner) + 1)]
                imports += [f"{at}.{each.lstrip('.')}" for at in parents for each in imports]
                waiting += [each for each in dict.fromkeys(imports) if each not in waiting]
    return found


@cache
def _steps(code: CodeType) -> list[tuple[str, Any]]:
    """Return the instructions of a function, followed by those of the functions within it."""
    steps = (
        step for each in (code, *kinds.inner_code(code)) for step in dis.get_instructions(each)
    )
    return [(x.opname, x.argval) for x in steps if x.opname not in ("EXTENDED_ARG", "NOP")]


def _code_digest(code: CodeType) -> str:
    def text(value: Any) -> Any:
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return value.co_name if isinstance(value, CodeType) else value

    return digest_text(repr([(name, text(value)) for name, value in _steps(code)]))


def _names(code: CodeType) -> Iterator[list[str]]:
    """Yield each global with the attributes that follow it, each import, and each text."""
    chain, module = list[str](), ""
    for name, value in _steps(code):
        if chain and name in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(value)
            continue
        if chain:
            yield chain
        chain = [value] if name in ("LOAD_GLOBAL", "STORE_GLOBAL") else []
        if name == "IMPORT_NAME":
            yield ["import", module := value]
        elif name == "IMPORT_FROM":
            yield ["import", f"{module}.{value}"]
        elif name == "LOAD_CONST" and isinstance(value, str):
            yield ["const", value]
