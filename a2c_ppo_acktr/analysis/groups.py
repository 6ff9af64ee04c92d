"""Puts the seeds of one experiment together, and names each group by what sets it apart."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.analysis.runs import Run
from a2c_ppo_acktr.analysis.settings import (
    algorithm_names,
    learning_settings,
    show_setting,
    with_keywords_apart,
)
from a2c_ppo_acktr.core.errors import warn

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
    place: int = 0  # in an order that the user has asked for

    @property
    def title(self) -> str:
        return f"{self.label} on {self.env_name}"


def group_runs(runs: Sequence[Run]) -> list[Group]:
    families = _name_families([run for run in runs if not (run.config or run.label)])
    groups: dict[tuple[str, str, str], Group] = {}
    # A suite's run that never started does not say what its algorithm leaves unread.
    unused = {
        (run.env_name, run.trial["variant"]): run.unused_settings
        for run in runs
        if run.manifest and "variant" in run.trial
    }
    for run in runs:
        fellows = unused.get((run.env_name, run.trial.get("variant")), run.unused_settings)
        own = run.unused_settings if run.manifest else fellows
        settings = learning_settings(run.config, own) if run.config else {}
        if run.config:
            settings["ranks"] = run.manifest.get("ranks", 1)
        name = run.label or run.trial.get("variant") or families.get(run.folder, "")
        key = (run.env_name, name, json.dumps(settings, sort_keys=True))
        groups.setdefault(key, Group(run.env_name, name, settings, [])).runs.append(run)
    by_name = defaultdict(list)
    apart = with_keywords_apart([group.settings for group in groups.values()])
    for group, settings in zip(groups.values(), apart, strict=True):
        group.settings = settings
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
        _notice_edited_code(group)
    return sorted(groups.values(), key=lambda group: natural(f"{group.env_name}\0{group.label}"))


def labels_in_order(groups: Sequence[Group]) -> list[str]:
    ordered = sorted(groups, key=lambda group: (group.place, natural(group.label)))
    return list(dict.fromkeys(group.label for group in ordered))


def natural(text: str) -> list[Any]:
    """A sort key that puts 2 before 10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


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
    algorithms = algorithm_names({group.settings["algo"] for group in groups if group.settings})
    for group in groups:
        parts = [name] if name else []
        if group.settings and (not name or "algo" in differing):
            parts.append(algorithms[group.settings["algo"]])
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


def _notice_edited_code(group: Group) -> None:
    versions = {each for run in group.runs for each in run.manifest.get("code", {}).items()}
    if edited := sorted(name for name, n in Counter(name for name, _ in versions).items() if n > 1):
        warn(
            f"{group.title} pools runs of different versions of {', '.join(edited)}. To keep "
            "folders apart, name them with --labels."
        )
