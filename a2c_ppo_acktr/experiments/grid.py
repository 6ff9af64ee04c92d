"""Lays a suite out as cells, and compares each with the run that its folder holds."""

import hashlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.analysis.runs import CELL, StoredRun, read_run
from a2c_ppo_acktr.analysis.settings import DEFAULTS, learning_settings, show_setting
from a2c_ppo_acktr.config.schema import Config, stored_settings
from a2c_ppo_acktr.core.errors import UsageError, naming, warn
from a2c_ppo_acktr.experiments.suite_file import Settings, SuiteFile, read_suite_file
from a2c_ppo_acktr.migrations import FORMAT_VERSION
from a2c_ppo_acktr.runs.files import set_aside, write_json
from a2c_ppo_acktr.runs.folder import RunFolder, file_name
from a2c_ppo_acktr.state.user_code import module_fingerprints

OUTPUT = "output.log"
# They do not split a report's groups, but a run with other values is not the one asked for.
_ALSO_COMPARED = (
    *("env_name", "seed", "use_linear_lr_decay", "device", "cuda", "engine"),
    *("num_threads", "num_lanes", "cuda_deterministic", "cuda_graphs"),
    *("log_info", "eval_env_kwargs"),
)
_LONGEST_NAME = 255  # bytes, on most file systems


@dataclass(frozen=True)
class Cell:
    """One run of a suite or a search: an environment, a variant and a seed."""

    variant: str
    config: Config
    folder: Path
    code: dict[str, str]  # a fingerprint of each of the user's modules that it would run
    has_former_defaults: bool = False

    def __str__(self) -> str:
        return f"{self.config.env_name}, {self.variant}, seed {self.config.seed}"


@dataclass(frozen=True)
class Suite:
    out: Path
    cells: list[Cell]
    evaluation_episodes: int | None


def read_suite(path: Path, out: Path) -> Suite:
    """Read a suite. Its runs come seed by seed, so even a part of it tries every variant."""
    file = read_suite_file(path, out)
    if file.search is not None:
        warn(f"{path}: [search] is for `a2c-ppo tune`, and has no effect here.")
    with naming(path):
        cells = cells_of(file, file.variants or [("", {})], file.seeds, out)
    return Suite(out, cells, file.evaluation_episodes)


def cells_of(
    file: SuiteFile, variants: list[tuple[str, Settings]], seeds: list[Any], out: Path
) -> list[Cell]:
    cells = []
    for seed in seeds:
        for env_name in file.environments:
            for name, own in variants:
                with naming(", ".join(filter(None, [env_name, name]))):
                    config = file.config(env_name, own, seed)
                variant = name or config.algo_name
                folder = out / folder_name(env_name) / folder_name(variant)
                folder /= f"seed-{config.seed}"
                cells.append(
                    Cell(variant, config, folder, _code_of(config), file.has_former_defaults)
                )
    _require_own_folders(cells)
    return cells


def _code_of(config: Config) -> dict[str, str]:
    named = [config.env_name, config.algo, config.network, config.encoder]
    named += [*config.wrapper, *config.reward_transform, *config.callback]
    if str(Path.cwd()) not in sys.path:  # where the runs will look for them
        sys.path.append(str(Path.cwd()))
    return module_fingerprints(each.partition(":")[0] for each in named if each and ":" in each)


def folder_name(name: str) -> str:
    safe = (file_name(name.replace(", ", "_")).strip(".") or "_").encode()
    if len(safe) > _LONGEST_NAME:
        safe = safe[:100] + b"-" + hashlib.sha256(safe).hexdigest()[:8].encode()
    return safe.decode(errors="ignore")


def _require_own_folders(cells: list[Cell]) -> None:
    owners: dict[str, Cell] = {}
    for cell in cells:
        other = owners.setdefault(str(cell.folder).casefold(), cell)
        if other is not cell:
            if str(other) == str(cell):
                raise UsageError(f"{cell} is listed twice. Keep one.")
            raise UsageError(f"{other} and {cell} would share {cell.folder}. Rename one.")


def differences(cell: Cell) -> list[str]:
    """Return how the settings of the run in the folder, if there is one, differ from these."""
    run = read_run(cell.folder)
    if run is None:
        return []
    if not run.cell:
        return ["no suite started the run that is there"]
    now, ran = _compared(as_asked(cell.config)), learning_settings(run.config)
    if cell.config.init_from:  # which fills in settings that were not given
        ran = {name: value for name, value in ran.items() if name in cell.config.given}
    # The second finds a run that was extended or replaced by hand.
    for before in (_compared(run.cell["config"]), now | ran):
        if changed := [name for name in now if name in before and before[name] != now[name]]:
            return [
                f"{show_setting(name, before[name])} is now {show_setting(name, now[name])}"
                for name in changed
            ]
    return []


def edits(cell: Cell) -> list[str]:
    """Return which of the user's modules have changed since the run in the folder began."""
    run = read_run(cell.folder)
    before = run.cell["code"] if run and run.cell else {}
    changed = (name for name, digest in cell.code.items() if before.get(name, digest) != digest)
    return [f"the code of {name} has changed" for name in changed]


def accept_edits(cell: Cell) -> None:
    """Record the present code as the run's own, since the edits do not change its result."""
    if edits(cell) and (run := read_run(cell.folder)):
        write_json(cell.folder / CELL, run.cell | {"code": cell.code})


def is_done(cell: Cell, evaluation_episodes: int | None) -> bool:
    run = read_run(cell.folder)
    if run is None or run.status != "finished" or edits(cell):
        return False
    return evaluation_episodes is None or is_evaluated(run, cell, evaluation_episodes)


def is_evaluated(run: StoredRun, cell: Cell, episodes: int) -> bool:
    found = run.evaluation
    how = (len(found.get("returns", ())), found.get("deterministic"), found.get("max_steps"))
    return how == (episodes, cell.config.eval_deterministic, cell.config.eval_max_steps)


def record(cell: Cell, error: str | None = None) -> None:
    """Write ``cell.json``, which describes even a run that dies before it writes anything.

    A run of other code is moved away first, so that no run is trained by two versions.
    """
    if edits(cell):
        set_aside(cell.folder, "was begun before your code changed")
    facts: dict[str, Any] = {"variant": cell.variant, "config": as_asked(cell.config)}
    facts |= {"code": cell.code, "error": error}
    facts |= {"has_former_defaults": True} if cell.has_former_defaults else {}
    write_json(cell.folder / CELL, {"format_version": FORMAT_VERSION} | facts)


def clear(cell: Cell) -> None:
    folder = RunFolder(cell.folder)
    with folder.locked():
        folder.remove_run()
        for name in (OUTPUT, CELL) if (cell.folder / CELL).exists() else ():  # or not a suite's
            (cell.folder / name).unlink(missing_ok=True)


def as_asked(config: Config) -> dict[str, Any]:
    """Return the settings as JSON, with null for those that the run will choose itself."""
    return dict(json.loads(json.dumps(stored_settings(config) | dict.fromkeys(config.automatic))))


def _compared(config: dict[str, Any]) -> dict[str, Any]:
    return learning_settings(config) | {name: (DEFAULTS | config)[name] for name in _ALSO_COMPARED}
