"""Reads a suite's TOML file, and lays its tables of settings over each other."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.analysis.runs import CELL
from a2c_ppo_acktr.analysis.settings import DEFAULTS, show_setting
from a2c_ppo_acktr.config.fields import positive_integer
from a2c_ppo_acktr.config.files import load_config, read_toml
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, naming
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.core.secrets import hide_secrets
from a2c_ppo_acktr.migrations import migrate
from a2c_ppo_acktr.migrations.v1_settings import former_defaults

Settings = dict[str, Any]
SEARCH = "[search]"
KEYWORD_SETTINGS = [name for name, default in DEFAULTS.items() if isinstance(default, dict)]
_EPISODES = "final_evaluation_episodes"
_KEYS = ("environments", "seeds", _EPISODES, "settings", "overrides", "variants", "grid", "search")
_RESERVED = {
    "env_name": "List it in environments",
    "seed": "List it in seeds",
    "log_dir": "Use --out",
    "resume": "Runs are always resumed",
    "overwrite": "Use --overwrite",
    "file": "Put that file's settings here",
}
# The thread count changes the rounding, so it must not follow the number of jobs.
_DEFAULTS: Settings = {"save_dir": "", "num_threads": 1}


@dataclass(frozen=True)
class SuiteFile:
    environments: list[str]
    seeds: list[Any]
    settings: Settings
    overrides: dict[str, Settings]
    variants: list[tuple[str, Settings]]  # by name; none without [variants] or [grid]
    evaluation_episodes: int | None
    search: Settings | None
    has_former_defaults: bool = False  # its folder was begun by the release before this one

    def layered(self, env_name: str | None, own: Settings) -> Settings:
        """Lay the overrides, and then ``own``, over the suite's settings.

        A table replaces a whole setting, and a key such as ``algo_kwargs.decay`` one keyword.
        """
        merged: Settings = {}
        for layer in (self.settings, self.overrides.get(env_name or "", {}), own):
            merged = {k: v for k, v in merged.items() if k.partition(".")[0] not in layer} | layer
        if self.has_former_defaults:
            merged = former_defaults(merged) | merged
        plain = {key: value for key, value in merged.items() if "." not in key}
        if plain != merged:
            below = load_config(**plain)  # a preset may have keywords too
            for key, value in merged.items():
                name, _, keyword = key.partition(".")
                if keyword:
                    so_far = plain.get(name) if isinstance(plain.get(name), dict) else None
                    plain[name] = (so_far or getattr(below, name)) | {keyword: value}
        return plain

    def config(self, env_name: str, own: Settings, seed: Any) -> Config:
        return load_config(**_DEFAULTS | self.layered(env_name, own), env_name=env_name, seed=seed)


def read_suite_file(path: Path, out: Path) -> SuiteFile:
    """Read the file of a suite or a search whose runs go into ``out``."""
    if not path.expanduser().is_file():
        raise UsageError(f"There is no suite file {path}.")
    data = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    with naming(path):
        if unknown := next((key for key in data if key not in _KEYS), None):
            hint = did_you_mean(unknown, _KEYS) or " A setting of the runs goes under [settings]."
            raise UsageError(f"unknown key {unknown!r}.{hint}")
        json.dumps(data, default=_refuse_date)
        environments = _list(data, "environments", '["CartPole-v1"]')
        if not all(isinstance(name, str) for name in environments):
            raise UsageError('environments must be names, such as ["CartPole-v1"].')
        settings = settings_in(data.get("settings", {}), "[settings]")
        overrides = _tables(data, "overrides")
        if stray := next((name for name in overrides if name not in environments), None):
            hint = did_you_mean(stray, environments)
            raise UsageError(f"[overrides] has {stray!r}, which is not in environments.{hint}")
        seeds, variants = _list(data, "seeds", "[1, 2, 3]"), list(_variants(data))
        search = settings_in(data["search"], SEARCH, by_keyword=True) if "search" in data else None
        episodes = _evaluation_episodes(data)
    is_former = _has_former_defaults(out)
    return SuiteFile(
        environments, seeds, settings, overrides, variants, episodes, search, is_former
    )


def _has_former_defaults(out: Path) -> bool:
    records = (path for top in (out, out / "trials") for path in top.glob(f"*/*/seed-*/{CELL}"))
    first = min(records, default=None)
    return first is not None and migrate(read_json(first), "cell", first).get(
        "has_former_defaults", False
    )


def _refuse_date(value: object) -> None:
    raise UsageError(f"no setting takes a date or a time. Put {value} in quotes.")


def _variants(data: Settings) -> Iterator[tuple[str, Settings]]:
    """Yield the name and settings of each of [variants] with each combination of [grid]."""
    grid = settings_in(data.get("grid", {}), "[grid]", by_keyword=True)
    choices = [_list(grid, key, "[1, 2]", "[grid] ") for key in grid]
    for name, own in (_tables(data, "variants") or {"": {}}).items():
        if both := own.keys() & grid.keys():
            raise UsageError(f"[variants.{name}] and [grid] both set {min(both)}. Keep one.")
        for values in itertools.product(*choices):
            point = dict(zip(grid, values, strict=True))
            parts = [name, *itertools.starmap(show_setting, point.items())]
            if name or point or data.get("variants"):
                yield ", ".join(filter(None, parts)), own | point


def _list(data: Settings, key: str, example: str, where: str = "") -> list[Any]:
    values = data.get(key)
    if not isinstance(values, list) or not values:
        above = "" if where else ", above the first [table]"
        raise UsageError(f"{where}{key} must be a list, such as {key} = {example}{above}.")
    return values


def _tables(data: Settings, key: str) -> dict[str, Settings]:
    if not isinstance(tables := data.get(key, {}), dict):
        raise UsageError(f'{key} must be tables, each headed like [{key}."NAME"].')
    return {name: settings_in(table, f"[{key}.{name}]") for name, table in tables.items()}


def settings_in(table: Any, where: str, by_keyword: bool = False) -> Settings:
    """Check a table of settings. With ``by_keyword``, an inner table becomes its dotted keys."""
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table of settings, under a line of its own.")
    settings: Settings = {}
    for key, value in table.items():
        head, dot, keyword = key.partition(".")
        name = head.replace("-", "_")
        if name in _RESERVED:
            raise UsageError(f"{where} cannot set {name}. {_RESERVED[name]}.")
        if name in _KEYS:
            raise UsageError(f"{where} has {name}, which goes above the first [table].")
        if dot and not (keyword and name in KEYWORD_SETTINGS):
            hint = did_you_mean(name, KEYWORD_SETTINGS)
            raise UsageError(f"{where} has {key!r}, but {name} takes no keywords.{hint}")
        entries = {name + dot + keyword: value}
        if isinstance(value, dict) and name not in KEYWORD_SETTINGS and where != SEARCH:
            raise UsageError(f"{where} has a table {key!r}. Put a name with a dot in quotes.")
        is_spread = by_keyword and name in KEYWORD_SETTINGS and not dot and isinstance(value, dict)
        if is_spread and not (where == SEARCH and "choices" in value):
            entries = {f"{name}.{inner}": each for inner, each in value.items()}
        for twice in entries.keys() & settings.keys():
            raise UsageError(f"{where} sets {twice} twice. Keep one.")
        if by_keyword and hide_secrets(entries) != entries:
            raise UsageError(
                f"{where} has a secret in {name}, and its values name folders and rows. Put the "
                "secret under [settings], [overrides] or [variants]."
            )
        settings |= entries
    return settings


def _evaluation_episodes(data: Settings) -> int | None:
    try:
        return positive_integer(data[_EPISODES]) if _EPISODES in data else None
    except UsageError as error:
        raise UsageError(f"{_EPISODES} {error}.") from None
