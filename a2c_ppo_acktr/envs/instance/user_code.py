"""Finds the user's code behind an environment, the data that it names, and what it draws from."""

import dis
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import EnumType
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator

from a2c_ppo_acktr.core.fingerprints import code_fingerprint, helper_fingerprints, is_installed
from a2c_ppo_acktr.envs.instance.opaque import name_of
from a2c_ppo_acktr.envs.instance.streams import NUMPY, RANDOM, RANDOM_CLASS, TORCH
from a2c_ppo_acktr.envs.instance.table import BOOKKEEPING, Table

# The tests play environments of each of these, and restore them.
_STOCK = frozenset(
    {"gymnasium", "gym", "ale_py", "minigrid", "popgym", "minatar", "shimmy", "dm_control"}
    | {"pybullet_envs_gymnasium", "pettingzoo", "mpe2", "a2c_ppo_acktr", "builtins"}
)
_SCRIPTS = ("__main__", "__mp_main__")
_KEYWORD = "the argument "
_WRAPPED = ("__func__", "fget", "fset", "func", "__wrapped__")


def is_stock(module: str) -> bool:
    return _package(module) in _STOCK


class UserCode:
    """Every copy of the environment in a process shares what ``table`` describes."""

    def __init__(self, builders: Iterable[Any], kwargs: Mapping[str, Any]) -> None:
        """``builders`` are the entry point, the wrappers, and the classes of what they made."""
        builders = list(builders)
        self.definitions: dict[int, Any] = {}  # classes and functions
        self.sources: set[str] = set()
        self._data: dict[str, Any] = {}
        self._late_imports: set[str] = set()  # inside functions, so maybe not yet made
        self._packages = {_package(_home(each)) for each in builders} - _STOCK
        self._packages -= sys.stdlib_module_names
        for each in builders:
            self._visit(name_of(each) or "the factory", each)
        for name, value in kwargs.items():
            self._visit(_KEYWORD + name, value)
        known = -1
        while known != len(self._data):  # data may hold more code, which names more data
            known, self.table = len(self._data), Table(dict(sorted(self._data.items())))
            self.follow(self.table)

    def follow(self, table: Table) -> None:
        """Take in the functions in a table, and the classes of its objects."""
        values = table.values.values()
        found = (each if isinstance(each, FunctionType | type) else type(each) for each in values)
        for each in dict.fromkeys(found):
            self._visit("", each)

    def fingerprints(self) -> dict[str, str]:
        """By a name for messages. The arguments are left to the run's settings."""
        found = {n: d for n, d in self.table.digests().items() if not n.startswith(_KEYWORD)}
        for each in self.definitions.values():
            is_script = each.__module__ in _SCRIPTS
            name = f"the code of {each.__qualname__ if is_script else each.__module__}"
            if is_script or name not in found:
                found[name] = found.get(name, "") + code_fingerprint(each)
        late = helper_fingerprints(self._late_imports)
        return {f"the code of {name}": digest for name, digest in late.items()} | found

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, type | FunctionType):
            self._note_source(value)
            if id(value) not in self.definitions and self._is_own(_home(value)):
                self.definitions[id(value)] = value
                if isinstance(value, type):
                    self._class(value)
                else:  # one from a table has no name, and what it captured is in that table
                    self._function(value, with_captured=bool(name))
        elif isinstance(value, partial):
            parts = [("func", value.func), *enumerate(value.args), *value.keywords.items()]
            for key, part in parts:
                self._visit(f"{name}.{key}", part)
        elif isinstance(value, EnvSpec):
            self._spec(value)
        elif isinstance(value, MethodType) and self._is_own(_home(value.__func__)):
            self._visit(name, value.__func__)
            self._visit(name, value.__self__)
        elif hasattr(type(value), "__get__") or isinstance(value, ModuleType | MethodType):
            self._note_source(value)
            for part in _WRAPPED:
                if isinstance(inner := getattr(value, part, None), FunctionType):
                    self._visit(name, inner)
        elif isinstance(value, type(len)):
            self._note_source(value)
        else:
            while self._data.setdefault(name, value) is not value:
                name += "'"

    def _spec(self, spec: EnvSpec) -> None:
        entry_point: Any = spec.entry_point
        if isinstance(entry_point, str) and not is_stock(entry_point.partition(":")[0]):
            with suppress(Exception):  # building it will say what is wrong
                entry_point = load_env_creator(entry_point)
        self._packages |= {_package(_home(entry_point))} - _STOCK - sys.stdlib_module_names
        self._visit(spec.id, entry_point)
        self._visit(f"the time limit of {spec.id}", spec.max_episode_steps)
        for key, value in spec.kwargs.items():
            self._visit(f"{key} of {spec.id}", value)

    def _class(self, kind: type) -> None:
        for base in kind.__bases__:
            self._visit("", base)
        for name, value in sorted(vars(kind).items()):
            is_private = name.startswith(("__", "_abc_")) or name in BOOKKEEPING | {"metadata"}
            if isinstance(value, FunctionType) or not (is_private or isinstance(kind, EnumType)):
                self._visit(f"{kind.__name__}.{name}", value)

    def _function(self, function: Any, with_captured: bool) -> None:
        title, code = function.__qualname__, function.__code__
        if with_captured:
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # not yet assigned
                    self._visit(f"{name} of {title}", cell.cell_contents)
            for value in (
                *(function.__defaults__ or ()),
                *(function.__kwdefaults__ or {}).values(),
            ):
                self._visit(f"a default of {title}", value)
        for first, *rest in _names(code):
            if first == "import":
                self._note_source(ModuleType(rest[0]))
                self._late_imports.add(rest[0])
            elif first in function.__globals__:
                self._global(function.__globals__, first, rest)

    def _global(self, namespace: dict[str, Any], name: str, attributes: list[str]) -> None:
        value = namespace[name]
        while attributes and isinstance(value, ModuleType):
            namespace, (name, *attributes) = vars(value), attributes
            value = getattr(value, name, None)
        module = str(namespace.get("__name__"))
        if self._is_own(module) or callable(value) or isinstance(value, ModuleType):
            self._visit(name if module in _SCRIPTS else f"{module}.{name}", value)

    def _note_source(self, value: Any) -> None:
        home, is_class = _home(value), isinstance(value, type)
        if _package(home) == "torch":
            self.sources.add(TORCH)
        elif home == "random" and is_class:
            self.sources.add(RANDOM_CLASS)
        elif home == "random":
            self.sources |= {RANDOM, RANDOM_CLASS} if isinstance(value, ModuleType) else {RANDOM}
        elif home.startswith("numpy.random") and not is_class and name_of(value) != "default_rng":
            self.sources.add(NUMPY)

    def _is_own(self, module: str) -> bool:
        package = _package(module)
        return package not in _STOCK and (package in self._packages or not _is_installed(package))


def _home(value: Any) -> str:
    while isinstance(value, partial):
        value = value.func
    if isinstance(value, ModuleType):
        return value.__name__
    owner = None if isinstance(value, type) else getattr(value, "__self__", None)
    return str(getattr(value, "__module__", None) or type(owner).__module__)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_installed(package: str) -> bool:
    if package in _SCRIPTS:
        return False
    module = sys.modules.get(package)
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    return is_installed(package, file)


@cache
def _names(code: CodeType) -> list[list[str]]:
    """Each global that the code names, with the attributes that follow; or ``import``, a name."""
    return list(_chains(code))


def _chains(code: CodeType) -> Iterator[list[str]]:
    chain: list[str] = []
    for step in dis.get_instructions(code):
        if chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            if chain:
                yield chain
            chain = [step.argval] if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL") else []
            if step.opname == "IMPORT_NAME":
                yield ["import", step.argval]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)
