"""Finds an environment's entry in a settings file of RL Baselines3 Zoo, and reads its values."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from a2c_ppo_acktr.config.fields import checked
from a2c_ppo_acktr.config.schema import FIELDS
from a2c_ppo_acktr.config.typos import refuse_typos
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, warn
from a2c_ppo_acktr.core.files import read_text

_ORDERED_DICT = "tag:yaml.org,2002:python/object/apply:collections.OrderedDict"


class _Loader(yaml.SafeLoader):
    """Reads plain YAML, and the ``config.yml`` of ordered pairs that Zoo saves beside a model."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key, of which PyYAML would keep the last value."""
        node, seen = super().compose_mapping_node(anchor), []
        for key, _ in node.value:
            if key.value in seen and key.value != "<<":
                problem = f"{key.value} is given twice. Keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.append(key.value)
        return node


_Loader.add_constructor(
    _ORDERED_DICT, lambda loader, node: dict(*loader.construct_sequence(node, deep=True))
)


class Keys:
    """A mapping whose keys are taken one by one, so that whatever is left can be named."""

    def __init__(self, values: Any, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise UsageError(f"{prefix[:-1] or 'it'} must hold keys and values, not {values!r}.")
        self._left, self._prefix = dict(values), prefix
        self._inner: list[Keys] = []
        self._refused: list[str] = []

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def take(self, key: str, default: Any = None) -> Any:
        value = self._left.pop(key, None)
        return default if value is None else value

    def setting(self, key: str, name: str, default: Any = None) -> Any:
        """Take a value that must suit our setting ``name``."""
        return self.checked(key, name, self.take(key, default))

    def checked(self, key: str, name: str, value: Any) -> Any:
        try:
            return checked(FIELDS[name], value)
        except UsageError as error:
            raise UsageError(f"{self._prefix}{key} {str(error).partition(' ')[2]}") from None

    def switch(self, key: str, default: bool) -> bool:
        value = self.take(key, default)
        if value not in (True, False):
            raise UsageError(f"{self._prefix}{key} must be true or false, not {value!r}.")
        return bool(value)

    def inner(self, key: str, values: Any = None) -> "Keys":
        """Take a nested mapping, which Zoo also lets one write as Python."""
        values = self.take(key, {}) if values is None else values
        if isinstance(values, str):
            values = _parse(values, self._prefix + key)
        self._inner.append(Keys(values, f"{self._prefix}{key}."))
        return self._inner[-1]

    def only(self, key: str, ours: Any, instead: str) -> None:
        """Take a key of which we can honour just one value."""
        value = self.take(key, ours)
        if str(value) != str(ours) and _number(value) != ours:
            self.refuse(key, value, instead)

    def refuse(self, key: str, value: Any, instead: str) -> None:
        self._refused.append(f"{self._prefix}{key}={value!s:.100}: {instead}")

    def unhonoured(self) -> list[str]:
        left = [f"{self._prefix}{key}: there is no such setting here" for key in self._left]
        return [*self._refused, *left, *(line for k in self._inner for line in k.unhonoured())]


def is_atari(env_id: str) -> bool:
    return bool(re.search(r"^ALE/|NoFrameskip", env_id))


def read_entry(path: Path, env_name: str) -> tuple[str, Any]:
    """Return the entry's name and content. As in Zoo: its own, or ``atari``, or ``default``."""
    text = read_text(path)
    refuse_typos(path, text)
    try:
        entries = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise UsageError(
            f"--from-zoo: {path}{where} is not plain YAML: {getattr(error, 'problem', error)}."
        ) from None
    if not isinstance(entries, dict) or not entries:
        raise UsageError(f"--from-zoo: {path} has no entries. Give a file such as Zoo's ppo.yml.")
    if "n_timesteps" in entries:
        return "its entry", entries
    env_id = env_name.rpartition(":")[2]
    for name in (env_name, env_id, *["atari"] * is_atari(env_id)):
        if name in entries:
            return name, entries[name]
    names = [str(name) for name in entries if name != "default"]
    hint = did_you_mean(env_id, names)
    if "default" not in entries:
        some = ", ".join(names[:8]) + ", ..." * (len(names) > 8)
        raise UsageError(f"--from-zoo: {path} has no entry {env_id}.{hint or f' It has {some}.'}")
    advice = f"{hint} To use one of those, copy it under this name." if hint else ""
    warn(f"{path} has no entry {env_id}, so its default entry applies.{advice}")
    return "default", entries["default"]


def _number(value: Any) -> float | None:
    """Return a value as a number, if it is one. YAML reads 1e-8 as text."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _parse(source: str, key: str) -> Any:
    """Read a Python expression of plain values, which Zoo would ``eval``. A name becomes text."""

    def mapping(pairs: list[tuple[str, ast.expr]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"{key} has {repeated[0]} twice. Keep one.")
        return {name: value(node) for name, node in pairs}

    def value(node: ast.expr | None) -> Any:
        match node:
            case ast.Call(ast.Name("dict"), [], keywords) if all(k.arg for k in keywords):
                return mapping([(str(each.arg), each.value) for each in keywords])
            case ast.Dict(keys, values):
                return mapping([(str(value(k)), v) for k, v in zip(keys, values, strict=True)])
            case ast.List(items) | ast.Tuple(items):
                return list(map(value, items))
            case ast.Constant(constant):
                return constant
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", ast.unparse(node)):
                return ast.unparse(node)
        raise UsageError(
            f"{key} is parsed and never run, so it cannot hold "
            f"{ast.unparse(node) if node else '**':.100}. Write the value out."
        )

    try:
        return value(ast.parse(source.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise UsageError(
            f"{key} is not a Python expression: {getattr(error, 'msg', '')}."
        ) from None
