"""The trials of a suite, one for each run: what its file asks for, and what their folders hold."""

import dataclasses
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.analysis.groups import DEFAULTS, learning_settings, show_setting
from a2c_ppo_acktr.analysis.runs import EVALUATION, TRIAL, Run, read_run
from a2c_ppo_acktr.config.fields import positive_integer
from a2c_ppo_acktr.config.files import load_config, read_toml
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean
from a2c_ppo_acktr.runs.files import write_json
from a2c_ppo_acktr.runs.folder import RunFolder, file_name

_Settings = dict[str, Any]
_EPISODES = "final_evaluation_episodes"
_KEYS = ("environments", "seeds", _EPISODES, "settings", "overrides", "variants", "grid")
_RESERVED = {
    "env_name": "List it in environments",
    "seed": "List it in seeds",
    "log_dir": "Use --out",
    "resume": "Runs are always resumed",
    "overwrite": "Use --overwrite",
    "file": "Put that file's settings here",
}
# The thread count changes the rounding, so it must not follow the number of jobs.
_DEFAULTS = {"save_dir": "", "num_threads": 1}
OUTPUT = "output.log"
# They do not split a report's groups, but a run with other values is not the one asked for.
_ALSO_COMPARED = (
    *("env_name", "seed", "use_linear_lr_decay", "device", "cuda", "engine"),
    *("num_threads", "num_lanes", "cuda_deterministic", "cuda_graphs"),
)


@dataclass(frozen=True)
class Trial:
    variant: str
    config: Config
    folder: Path

    def __str__(self) -> str:
        return f"{self.config.env_name}, {self.variant}, seed {self.config.seed}"


@dataclass(frozen=True)
class Suite:
    out: Path
    trials: list[Trial]
    evaluation_episodes: int | None


def read_suite(path: Path, out: Path) -> Suite:
    """The trials come seed by seed, so that a suite that is cut short has tried everything."""
    if not path.expanduser().is_file():
        raise UsageError(f"There is no suite file {path}.")
    data = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    try:
        if unknown := next((key for key in data if key not in _KEYS), None):
            hint = did_you_mean(unknown, _KEYS) or " A setting of the runs goes under [settings]."
            raise UsageError(f"unknown key {unknown!r}.{hint}")
        trials = list(_trials(data, out))
        _require_own_folders(trials)
        return Suite(out, trials, _evaluation_episodes(data))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _trials(data: _Settings, out: Path) -> Iterator[Trial]:
    environments = _list(data, "environments", '["CartPole-v1"]')
    if not all(isinstance(name, str) for name in environments):
        raise UsageError('environments must be names, such as ["CartPole-v1"].')
    common = _DEFAULTS | _settings(data.get("settings", {}), "[settings]")
    overrides = _tables(data, "overrides")
    if stray := next((name for name in overrides if name not in environments), None):
        hint = did_you_mean(stray, environments)
        raise UsageError(f"[overrides] has {stray!r}, which is not in environments.{hint}")
    seeds, variants = _list(data, "seeds", "[1, 2, 3]"), list(_variants(data))
    for seed, env_name, (name, own) in itertools.product(seeds, environments, variants):
        settings = common | overrides.get(env_name, {}) | own
        try:
            config = load_config(**settings, env_name=env_name, seed=seed)
        except UsageError as error:
            raise UsageError(f"{', '.join(filter(None, [env_name, name]))}: {error}") from None
        variant = name or config.algo.upper()
        folder = out / _folder_name(env_name) / _folder_name(variant) / f"seed-{config.seed}"
        yield Trial(variant, config, folder)


def _variants(data: _Settings) -> Iterator[tuple[str, _Settings]]:
    """Each of [variants] with each combination of [grid]."""
    grid = _settings(data.get("grid", {}), "[grid]")
    choices = [_list(grid, key, "[1, 2]", "[grid] ") for key in grid]
    for name, own in (_tables(data, "variants") or {"": {}}).items():
        if both := own.keys() & grid.keys():
            raise UsageError(f"[variants.{name}] and [grid] both set {min(both)}. Keep one.")
        for values in itertools.product(*choices):
            point = dict(zip(grid, values, strict=True))
            try:
                parts = [name, *itertools.starmap(show_setting, point.items())]
            except TypeError:
                raise UsageError("[grid] cannot hold a date or a time.") from None
            yield ", ".join(filter(None, parts)), own | point


def _list(data: _Settings, key: str, example: str, where: str = "") -> list[Any]:
    values = data.get(key)
    if not isinstance(values, list) or not values:
        above = "" if where else ", above the first [table]"
        raise UsageError(f"{where}{key} must be a list, such as {key} = {example}{above}.")
    return values


def _tables(data: _Settings, key: str) -> dict[str, _Settings]:
    if not isinstance(tables := data.get(key, {}), dict):
        raise UsageError(f'{key} must be tables, each headed like [{key}."NAME"].')
    return {name: _settings(table, f"[{key}.{name}]") for name, table in tables.items()}


def _settings(table: Any, where: str) -> _Settings:
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table of settings, under a line of its own.")
    settings: _Settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in _RESERVED:
            raise UsageError(f"{where} cannot set {name}. {_RESERVED[name]}.")
        if name in _KEYS:
            raise UsageError(f"{where} has {name}, which goes above the first [table].")
        if isinstance(value, dict) and name != "env_kwargs":
            raise UsageError(f"{where} has a table {key!r}. Put a name with a dot in quotes.")
        if name in settings:
            raise UsageError(f"{where} sets {name} twice. Keep one.")
        settings[name] = value
    return settings


def _evaluation_episodes(data: _Settings) -> int | None:
    try:
        return positive_integer(data[_EPISODES]) if _EPISODES in data else None
    except UsageError as error:
        raise UsageError(f"{_EPISODES} {error}.") from None


def _folder_name(name: str) -> str:
    return file_name(name.replace(", ", "_")).strip(".") or "_"


def _require_own_folders(trials: list[Trial]) -> None:
    owners: dict[str, Trial] = {}
    for trial in trials:
        other = owners.setdefault(str(trial.folder).casefold(), trial)
        if other is not trial:
            if str(other) == str(trial):
                raise UsageError(f"{trial} is listed twice. Keep one.")
            raise UsageError(f"{other} and {trial} would share {trial.folder}. Rename one.")


def differences(trial: Trial) -> list[str]:
    """Empty if the folder is free, or holds this very trial."""
    run = read_run(trial.folder)
    if run is None:
        return []
    if not run.trial:
        return ["no suite started the run that is there"]
    asked = _as_json(trial)
    now = _compared(asked)
    # The second finds a run that was extended or replaced by hand.
    for before in (_compared(run.trial["config"]), now | learning_settings(run.config)):
        if changed := [name for name in now if name in before and before[name] != now[name]]:
            return [
                f"{show_setting(name, before[name])} is now {show_setting(name, now[name])}"
                for name in changed
            ]
    return []


def is_done(trial: Trial, evaluation_episodes: int | None) -> bool:
    run = read_run(trial.folder)
    if run is None or run.status != "finished":
        return False
    return evaluation_episodes is None or is_evaluated(run, trial, evaluation_episodes)


def is_evaluated(run: Run, trial: Trial, episodes: int) -> bool:
    found = run.evaluation
    how = (len(found.get("returns", ())), found.get("deterministic"), found.get("max_steps"))
    return how == (episodes, trial.config.eval_deterministic, trial.config.eval_max_steps)


def record(trial: Trial, error: str | None = None) -> None:
    """Also for a run that died before it could write anything."""
    facts = {"variant": trial.variant, "config": _as_json(trial), "error": error}
    write_json(trial.folder / TRIAL, facts)


def clear(trial: Trial) -> None:
    folder = RunFolder(trial.folder)
    with folder.locked():
        folder.remove_run()
        for name in (EVALUATION, OUTPUT, TRIAL):
            (trial.folder / name).unlink(missing_ok=True)


def _as_json(trial: Trial) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dataclasses.asdict(trial.config))))


def _compared(config: dict[str, Any]) -> dict[str, Any]:
    return learning_settings(config) | {name: (DEFAULTS | config)[name] for name in _ALSO_COMPARED}
