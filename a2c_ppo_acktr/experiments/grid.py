"""The trials of a suite, one for each run: what its file asks for, and what their folders hold."""

import hashlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.analysis.runs import EVALUATION, TRIAL, Run, read_run
from a2c_ppo_acktr.analysis.settings import DEFAULTS, learning_settings, show_setting
from a2c_ppo_acktr.config.schema import Config, stored_settings
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.fingerprints import helper_fingerprints
from a2c_ppo_acktr.experiments.suite_file import Settings, SuiteFile, naming, read_suite_file
from a2c_ppo_acktr.migrations import FORMAT_VERSION
from a2c_ppo_acktr.runs.files import set_aside, write_json
from a2c_ppo_acktr.runs.folder import RunFolder, file_name

OUTPUT = "output.log"
# They do not split a report's groups, but a run with other values is not the one asked for.
_ALSO_COMPARED = (
    *("env_name", "seed", "use_linear_lr_decay", "device", "cuda", "engine"),
    *("num_threads", "num_lanes", "cuda_deterministic", "cuda_graphs"),
    *("log_info", "eval_env_kwargs"),
)
_LONGEST_NAME = 255  # bytes, on most file systems


@dataclass(frozen=True)
class Trial:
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
    trials: list[Trial]
    evaluation_episodes: int | None


def read_suite(path: Path, out: Path) -> Suite:
    """Read a suite. Its runs come seed by seed, so even a part of it tries every variant."""
    file = read_suite_file(path, out)
    if file.search is not None:
        warn(f"{path}: [search] is for `a2c-ppo tune`, and has no effect here.")
    with naming(path):
        trials = trials_of(file, file.variants or [("", {})], file.seeds, out)
    return Suite(out, trials, file.evaluation_episodes)


def trials_of(
    file: SuiteFile, variants: list[tuple[str, Settings]], seeds: list[Any], out: Path
) -> list[Trial]:
    trials = []
    for seed in seeds:
        for env_name in file.environments:
            for name, own in variants:
                with naming(", ".join(filter(None, [env_name, name]))):
                    config = file.config(env_name, own, seed)
                variant = name or config.algo_name
                folder = out / folder_name(env_name) / folder_name(variant)
                folder /= f"seed-{config.seed}"
                trials.append(
                    Trial(variant, config, folder, _code_of(config), file.has_former_defaults)
                )
    _require_own_folders(trials)
    return trials


def _code_of(config: Config) -> dict[str, str]:
    named = [config.env_name, config.algo, config.network, config.encoder]
    named += [*config.wrapper, *config.reward_transform, *config.callback]
    if str(Path.cwd()) not in sys.path:  # where the runs will look for them
        sys.path.append(str(Path.cwd()))
    return helper_fingerprints(each.partition(":")[0] for each in named if each and ":" in each)


def folder_name(name: str) -> str:
    safe = (file_name(name.replace(", ", "_")).strip(".") or "_").encode()
    if len(safe) > _LONGEST_NAME:
        safe = safe[:100] + b"-" + hashlib.sha256(safe).hexdigest()[:8].encode()
    return safe.decode(errors="ignore")


def _require_own_folders(trials: list[Trial]) -> None:
    owners: dict[str, Trial] = {}
    for trial in trials:
        other = owners.setdefault(str(trial.folder).casefold(), trial)
        if other is not trial:
            if str(other) == str(trial):
                raise UsageError(f"{trial} is listed twice. Keep one.")
            raise UsageError(f"{other} and {trial} would share {trial.folder}. Rename one.")


def differences(trial: Trial) -> list[str]:
    """Return how the settings of the run in the folder, if there is one, differ from these."""
    run = read_run(trial.folder)
    if run is None:
        return []
    if not run.trial:
        return ["no suite started the run that is there"]
    now, ran = _compared(as_asked(trial.config)), learning_settings(run.config)
    if trial.config.init_from:  # which fills in settings that were not given
        ran = {name: value for name, value in ran.items() if name in trial.config.given}
    # The second finds a run that was extended or replaced by hand.
    for before in (_compared(run.trial["config"]), now | ran):
        if changed := [name for name in now if name in before and before[name] != now[name]]:
            return [
                f"{show_setting(name, before[name])} is now {show_setting(name, now[name])}"
                for name in changed
            ]
    return []


def edits(trial: Trial) -> list[str]:
    """Return which of the user's modules have changed since the run in the folder began."""
    run = read_run(trial.folder)
    before = run.trial["code"] if run and run.trial else {}
    changed = (name for name, digest in trial.code.items() if before.get(name, digest) != digest)
    return [f"the code of {name} has changed" for name in changed]


def accept_edits(trial: Trial) -> None:
    """Record the present code as the run's own, since the edits do not change its result."""
    if edits(trial) and (run := read_run(trial.folder)):
        write_json(trial.folder / TRIAL, run.trial | {"code": trial.code})


def is_done(trial: Trial, evaluation_episodes: int | None) -> bool:
    run = read_run(trial.folder)
    if run is None or run.status != "finished" or edits(trial):
        return False
    return evaluation_episodes is None or is_evaluated(run, trial, evaluation_episodes)


def is_evaluated(run: Run, trial: Trial, episodes: int) -> bool:
    found = run.evaluation
    how = (len(found.get("returns", ())), found.get("deterministic"), found.get("max_steps"))
    return how == (episodes, trial.config.eval_deterministic, trial.config.eval_max_steps)


def record(trial: Trial, error: str | None = None) -> None:
    """Write ``cell.json``, which describes even a run that dies before it writes anything.

    A run of other code is moved away first, so that no run is trained by two versions.
    """
    if edits(trial):
        set_aside(trial.folder, "was begun before your code changed")
    facts: dict[str, Any] = {"variant": trial.variant, "config": as_asked(trial.config)}
    facts |= {"code": trial.code, "error": error}
    facts |= {"has_former_defaults": True} if trial.has_former_defaults else {}
    write_json(trial.folder / TRIAL, {"format_version": FORMAT_VERSION} | facts)


def clear(trial: Trial) -> None:
    folder = RunFolder(trial.folder)
    with folder.locked():
        folder.remove_run()
        for name in (EVALUATION, OUTPUT, TRIAL):
            (trial.folder / name).unlink(missing_ok=True)


def as_asked(config: Config) -> dict[str, Any]:
    """Return the settings as JSON, with null for those that the run will choose itself."""
    return dict(json.loads(json.dumps(stored_settings(config) | dict.fromkeys(config.automatic))))


def _compared(config: dict[str, Any]) -> dict[str, Any]:
    return learning_settings(config) | {name: (DEFAULTS | config)[name] for name in _ALSO_COMPARED}
