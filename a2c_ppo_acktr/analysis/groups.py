"""Puts the seeds of one experiment together, and names each group by what sets it apart."""

import dataclasses
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.analysis.runs import Run
from a2c_ppo_acktr.config.algorithms import TRAITS, Traits
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.sections import SECTIONS
from a2c_ppo_acktr.core.errors import warn

_SECTIONS = {part.__doc__: {field.name for field in dataclasses.fields(part)} for part in SECTIONS}
# What decides only where a run happens, what it writes, or how it rounds.
_NEUTRAL = {
    *(_SECTIONS["Machine"] - {"precision"}),
    *_SECTIONS["Output"],
    *("env_name", "seed", "use_linear_lr_decay"),
}
DEFAULTS = json.loads(json.dumps(dataclasses.asdict(Config())))  # for runs older than a setting
_MOST_IN_A_LABEL = 3
_SEED = re.compile(r"[-_ .]?seed[-_= ]?\d+", re.IGNORECASE)
_NUMBER_AT_THE_END = re.compile(
    r"(?:^|(?<!\de)[-_ ])(?:(?:run|s|trial|rep)[-_= ]?)?\d+$", re.IGNORECASE
)


@dataclass
class Group:
    """Runs that differ only in their seeds. A label means the same in every environment."""

    env_name: str
    label: str
    settings: dict[str, Any]  # those that differ between the groups of some environment
    runs: list[Run]

    @property
    def title(self) -> str:
        return f"{self.label} on {self.env_name}"


def learning_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that can change what is learned, the algorithm first."""
    settings = {"algo": None} | DEFAULTS | dict(config)
    unused = _NEUTRAL | {name for traits in TRAITS.values() for name in traits.own_settings}
    unused -= TRAITS.get(settings["algo"], Traits).own_settings
    for used, names in (
        (settings["gail"], _SECTIONS["GAIL"] - {"gail"}),
        (settings["use_gae"], {"gae_lambda"}),
    ):
        unused |= set() if used else names
    return {name: value for name, value in settings.items() if name not in unused}


def group_runs(runs: Sequence[Run]) -> list[Group]:
    families = _name_families([run for run in runs if not (run.config or run.label)])
    groups: dict[tuple[str, str, str], Group] = {}
    for run in runs:
        settings = learning_settings(run.config) if run.config else {}
        if run.config:
            settings["ranks"] = run.manifest.get("ranks", 1)
        name = run.label or run.trial.get("variant") or families.get(run.folder, "")
        key = (run.env_name, name, json.dumps(settings, sort_keys=True))
        groups.setdefault(key, Group(run.env_name, name, settings, [])).runs.append(run)
    by_name = defaultdict(list)
    for group in groups.values():
        by_name[group.label].append(group)
    for name, namesakes in by_name.items():
        _add_settings_to_labels(name, namesakes)
    differing = _differing(list(groups.values()))
    titles = Counter(group.title for group in groups.values())
    taken = {group.label for group in groups.values() if titles[group.title] > 1}
    for group in groups.values():
        if group.label in taken and (origin := _origin(group.runs[0])):
            group.label += f", {origin}"
        group.settings = {
            name: group.settings[name] for name in differing if name in group.settings
        }
        _notice_repeated_seeds(group)
    return sorted(groups.values(), key=lambda group: natural(f"{group.env_name}\0{group.label}"))


def natural(text: str) -> list[Any]:
    """A sort key that puts 2 before 10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def show_setting(name: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value)) or ("all" if name == "train_groups" else "none")
    elif isinstance(value, float):
        value = f"{value:.12g}"
    elif not isinstance(value, str):
        value = "auto" if value is None else json.dumps(value, ensure_ascii=False)
    return f"{name}={value}"


def _origin(run: Run) -> str | None:
    return "suite" if run.trial else None if run.config else "Monitor files"


def _differing(groups: list[Group]) -> list[str]:
    """Within an environment: a setting that only follows the task is part of one method."""
    values = defaultdict(set)
    for group in groups:
        for name, value in group.settings.items():
            values[name, group.env_name].add(json.dumps(value, sort_keys=True))
    return list(dict.fromkeys(name for (name, _), seen in values.items() if len(seen) > 1))


def _add_settings_to_labels(name: str, groups: list[Group]) -> None:
    def kinds(names: list[str]) -> int:
        return len({repr([g.env_name, *map(g.settings.get, names)]) for g in groups})

    differing = _differing(groups)
    # The name of the algorithm stands for whatever comes with it.
    shown = [setting for setting in differing if kinds(["algo", setting]) > kinds(["algo"])]
    if len(shown) > _MOST_IN_A_LABEL:
        shown = [
            setting
            for index, setting in enumerate(shown)
            if kinds(["algo", *shown[: index + 1]]) > kinds(["algo", *shown[:index]])
        ]
    if hidden := [setting for setting in differing if setting not in ("algo", *shown)]:
        warn(f"Beside what their labels say, the groups differ in {', '.join(hidden)}.")
    for group in groups:
        parts = [name] if name else []
        if group.settings and (not name or "algo" in differing):
            parts.append(str(group.settings["algo"]).upper())
        parts += [show_setting(key, group.settings[key]) for key in shown if key in group.settings]
        group.label = ", ".join(parts)


def _name_families(runs: list[Run]) -> dict[Path, str]:
    """Other people's runs have only their paths to go by, less the seed and the environment."""
    paths = []
    for run in runs:
        *parents, last = Path(os.path.abspath(run.folder)).parts  # noqa: PTH100 (keeps links)
        last = last if _SEED.search(last) else _NUMBER_AT_THE_END.sub("", last)
        paths.append([_SEED.sub("", part) for part in (*parents, last)])
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
    envs = {run.env_name for run in runs}
    above = _without(envs, paths[0][:shared])[-1:] if paths else []
    return {
        run.folder: "/".join(_without({run.env_name}, path[shared:]) or above) or "runs"
        for run, path in zip(runs, paths, strict=True)
    }


def _without(env_names: set[str], parts: list[str]) -> list[str]:
    tasks = "|".join(re.escape(re.sub(r"-v\d+$", "", name)) for name in sorted(env_names))
    task = re.compile(rf"(?<![a-z0-9])(?:{tasks})(?:-v\d+)?(?![a-z0-9])", re.IGNORECASE)
    return [rest for part in parts if (rest := task.sub("", part).strip("-_ ./"))]


def _notice_repeated_seeds(group: Group) -> None:
    seeds = Counter(run.config["seed"] for run in group.runs if "seed" in run.config)
    if repeated := [str(seed) for seed, count in seeds.items() if count > 1]:
        warn(
            f"{group.title} has seed {', '.join(repeated)} more than once, which makes its "
            "interval too narrow. To keep folders apart, name them with --labels."
        )
