"""Puts the seeds of one experiment together, and names each group by what sets it apart."""

import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.analysis.runs import StoredRun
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
    runs: list[StoredRun]
    place: int = 0  # in an order that the user has asked for

    @property
    def title(self) -> str:
        return f"{self.label} on {self.env_name}"

    @cached_property
    def distinct_runs(self) -> list[StoredRun]:
        """One run for each seed: of those that did not fail, the latest that came furthest."""
        runs = [run for run in self.runs if run.status != "failed"]
        ranked = sorted(runs, key=lambda run: (run.steps, run.manifest.get("started", "")))
        by_seed = {run.config.get("seed", run.folder): run for run in ranked}
        return [run for run in runs if run in by_seed.values()]


def group_runs(runs: Sequence[StoredRun], same_code: bool = False) -> list[Group]:
    """Return the groups, sorted. ``same_code`` says that edits to the user's code do not matter."""
    families = _name_families([run for run in runs if not (run.config or run.label)])
    # A suite's run that never started has no run.json, so another seed's stands in for it.
    started = {(run.env_name, run.cell.get("variant")): run for run in runs if run.manifest}
    tasks = _versions(runs, lambda run: run.env_name, lambda run: {} if same_code else run.env_code)
    keys, methods, weights = {}, {}, _replaced_weights(runs)
    for run in runs:
        name = run.label or run.cell.get("variant") or families.get(run.folder, "")
        like = run if run.manifest else started.get((run.env_name, run.cell.get("variant")), run)
        methods[run] = _method(run, like) if run.config else {}
        if like in weights:
            methods[run]["init_from"] = f"{methods[run]['init_from']} ({weights[like]})"
        task = f"{run.env_name} ({tasks[run]})" if run in tasks else run.env_name
        keys[run] = (task, name, json.dumps(methods[run], sort_keys=True))
    versions = _versions(runs, keys.__getitem__, lambda run: {} if same_code else run.code)
    groups: dict[tuple[Hashable, ...], Group] = {}
    for run, (task, name, method) in keys.items():
        settings = methods[run] | ({"code": versions[run]} if run in versions else {})
        key = (task, name, method, versions.get(run))
        groups.setdefault(key, Group(task, name, settings, [])).runs.append(run)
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
    return sorted(groups.values(), key=lambda group: natural(f"{group.env_name}\0{group.label}"))


def labels_in_order(groups: Sequence[Group]) -> list[str]:
    ordered = sorted(groups, key=lambda group: (group.place, natural(group.label)))
    return list(dict.fromkeys(group.label for group in ordered))


def natural(text: str) -> list[Any]:
    """Return a sort key that puts 2 before 10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _method(run: StoredRun, started: StoredRun) -> dict[str, Any]:
    """Return all that decides what a run learns: its settings, and what a script added to them."""
    settings = learning_settings(run.config, started.unused_settings)
    if callbacks := [name for each in started.processes for name in each["callbacks"]]:
        settings["callback"] = list(dict.fromkeys(callbacks))
    return settings | {
        "ranks": started.manifest.get("ranks", 1),
        "own_loop": started.manifest.get("driven_by_script", False),
    }


def _replaced_weights(runs: Sequence[StoredRun]) -> dict[StoredRun, str]:
    """Name a run's first weights with a digest, where its ``--init-from`` path has held several."""
    by_path: dict[tuple[str, str], dict[StoredRun, str]] = defaultdict(dict)
    for run in runs:
        if digest := run.manifest.get("init_from_sha256"):
            by_path[run.env_name, run.manifest["config"]["init_from"]][run] = digest[:6]
    mixed = [digests for digests in by_path.values() if len(set(digests.values())) > 1]
    return {run: digest for digests in mixed for run, digest in digests.items()}


def _versions(
    runs: Sequence[StoredRun],
    kind_of: Callable[[StoredRun], Hashable],
    code_of: Callable[[StoredRun], dict[str, str]],
) -> dict[StoredRun, str]:
    """Name the version of each run's code with a digest, where runs of its kind have several.

    Two runs share a version unless a fingerprint that both have differs.
    """
    known: dict[Hashable, list[dict[str, str]]] = defaultdict(list)
    found = {}
    for run in runs:
        code, versions = code_of(run), known[kind_of(run)]
        alike = [each for each in versions if each | code == code | each]
        versions += [] if alike else [code]
        found[run] = (alike or [code])[0]
        found[run] |= code  # in place, so the version gains the fingerprints that it lacked
    if any(len(versions) > 1 for versions in known.values()):
        warn(
            "Runs whose code, or the data that it names, differs are kept apart, each with a "
            "digest. If that cannot change their results, add --same-code."
        )
    return {
        run: hashlib.sha256(repr(sorted(code.items())).encode()).hexdigest()[:6]
        for run, code in found.items()
        if len(known[kind_of(run)]) > 1
    }


def _origin(run: StoredRun) -> str | None:
    return "suite" if run.cell else None if run.config else "Monitor files"


def _differing(groups: list[Group]) -> list[str]:
    """Return the settings that differ between the groups of one environment."""
    values = defaultdict(set)
    for group in groups:
        for name, value in group.settings.items():
            values[name, group.env_name].add(json.dumps(value, sort_keys=True))
    return list(dict.fromkeys(name for (name, _), seen in values.items() if len(seen) > 1))


def _add_settings_to_labels(name: str, groups: list[Group]) -> None:
    """Extend the labels of groups of one name by the settings that tell them apart."""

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


def _name_families(runs: list[StoredRun]) -> dict[Path, str]:
    """Name other programs' runs by their paths, without the seed and the environment."""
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
