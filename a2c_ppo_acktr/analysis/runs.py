"""Finds runs: our folders, the cells of a suite, and folders of other people's Monitor files."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from a2c_ppo_acktr.analysis.csv_reader import CsvTable, read_table, unescaped
from a2c_ppo_acktr.analysis.monitors import Episodes, read_monitors
from a2c_ppo_acktr.config.sections import MULTI_AGENT_BACKENDS, RECENT_EPISODES
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.core.secrets import hide_secrets
from a2c_ppo_acktr.migrations import migrate
from a2c_ppo_acktr.state.digests import OUR_CODE

CELL = "cell.json"
EVALUATION = "evaluation.json"
INFO = "info/"
_MONITOR = "monitor.csv"
_MADE_ABSOLUTE = ("init_from", "group_policy")  # paths, which a run spells otherwise than a suite


@dataclass(eq=False)
class StoredRun:
    """A run as its folder holds it. A JSON file that it lacks is an empty dictionary."""

    folder: Path
    monitors: list[Path]
    manifest: dict[str, Any]
    cell: dict[str, Any]
    summary: dict[str, Any]
    label: str | None = None

    @cached_property
    def config(self) -> dict[str, Any]:
        """The run's settings, or nothing for another program's run.

        A suite's automatic settings stay automatic, so that a run that never started has the
        settings of the other seeds.
        """
        ran, asked = self.manifest.get("config", {}), self.cell.get("config")
        if not asked:
            return dict(ran)
        ran = {name: value for name, value in ran.items() if name not in _MADE_ABSOLUTE}
        return {name: None if v is None else ran.get(name, v) for name, v in asked.items()}

    @property
    def unused_settings(self) -> list[str]:
        return list(self.manifest.get("unused_settings", ()))

    @cached_property
    def episodes(self) -> Episodes:
        return read_monitors(self.monitors)

    @cached_property
    def progress(self) -> CsvTable:
        paths = sorted(self.folder.glob("progress.[cC][sS][vV]"))
        if not paths:
            return CsvTable(self.folder / "progress.csv", [])
        table = read_table(paths[-1], growing=not self.summary)
        table.names = [unescaped(name) for name in table.names]
        return table

    @property
    def columns(self) -> list[str]:
        """The columns of ``progress.csv``, and the Monitor files' infos as ``info/KEY``."""
        return list(dict.fromkeys([*self.progress.names, *self.episodes.infos]))

    @cached_property
    def env_name(self) -> str:
        named = self.manifest.get("env_id") or self.config.get("env_name")
        return str(named or self.episodes.env_name or "unknown")

    @property
    def processes(self) -> list[dict[str, Any]]:
        """What ``run.json`` says of the first process, and of each resume."""
        return [self.manifest, *self.manifest["resumes"]] if self.manifest else []

    @property
    def code(self) -> dict[str, str]:
        """The fingerprints of the user's code. One that a resume changed has both digests."""
        digests = defaultdict(set)
        for name, digest in (pair for each in self.processes for pair in each["code"].items()):
            digests[name].add(digest)
        return {name: str(sorted(each)) for name, each in digests.items() if name != OUR_CODE}

    @property
    def env_code(self) -> dict[str, str]:
        """The fingerprints of a closure that built the environment, and of what it captured."""
        found, code = self.manifest.get("env_code", {}), self.code
        return {name: digest for name, digest in found.items() if name in code}

    @property
    def status(self) -> str | None:
        """How the run ended, or ``unfinished``; None for another program's run."""
        if self.cell.get("error"):
            return "failed"
        return self.summary.get("status", "unfinished") if self.config else None

    @property
    def error(self) -> str | None:
        return self.cell.get("error") or self.summary.get("error")

    @cached_property
    def steps(self) -> int:
        return int(self.summary.get("env_steps") or self.episodes.lengths.sum())

    @cached_property
    def evaluation(self) -> dict[str, Any]:
        """A suite's final evaluation, if it was of the weights that the run has now."""
        found = read_json(self.folder / EVALUATION, missing_ok=True)
        weights = self.summary.get("weights_sha256")
        return found if weights and found.get("weights_sha256") == weights else {}

    @property
    def scored_group(self) -> str | None:
        """Among many agents, the group whose return is logged as the run's."""
        if self.config.get("env_backend") not in MULTI_AGENT_BACKENDS:
            return None
        learning = [name for name in self.progress.names if name.endswith("/value_loss")]
        named = [*(self.config.get("train_groups") or ()), *learning, None][0]
        return named and named.removesuffix("/value_loss")

    def score(self, metric: str) -> float | None:
        """Return the run's score by one of its ``metrics``, or None if it has no value of it."""
        if metric == "training":
            values, count = self.episodes.returns, RECENT_EPISODES
        elif metric == "evaluation":
            return self.evaluation.get("mean_return")
        elif (name := self.column_for(metric)) is None:
            return (
                self.evaluation.get(metric.replace("evaluation/", INFO, 1))
                if is_final(metric)
                else None
            )
        elif name.startswith(INFO) and name in self.episodes.infos:
            values, count = self.episodes.infos[name], RECENT_EPISODES
        else:
            values, count = self.progress.numbers(name), 1
        values = values[np.isfinite(values)][-count:]
        return float(values.mean()) if len(values) else None

    def column_for(self, metric: str) -> str | None:
        """Return the column that a metric names. An info may be named by its bare key."""
        if metric in self.progress.names:
            return metric
        return next((name for name in (metric, INFO + metric) if name in self.columns), None)

    @property
    def metrics(self) -> list[str]:
        """The names that ``score`` knows."""
        infos = [name.removeprefix(INFO) for name in self.columns if name.startswith(INFO)]
        final = [
            key.replace(INFO, "evaluation/", 1) for key in self.evaluation if key.startswith(INFO)
        ]
        return ["training", "evaluation", *self.columns, *infos, *final]


def is_final(metric: str) -> bool:
    """Return whether a metric comes from a suite's final evaluation."""
    return metric.partition("/")[0] == "evaluation"


def find_runs(paths: Sequence[str | Path], labels: Sequence[str] | None = None) -> list[StoredRun]:
    """Return every run in or under these folders, once. ``labels`` names each path's runs."""
    if labels is not None and len(labels) != len(paths):
        raise UsageError(
            f"--labels has {len(labels)} names for {len(paths)} folders. Give one each."
        )
    runs: dict[Path, StoredRun] = {}
    for index, given in enumerate(paths):
        path = Path(given).expanduser()
        if not path.exists():
            raise UsageError(f"There is no folder {path}.")
        if path.is_file():  # one Monitor file, under any name
            found = [StoredRun(path.parent, [path], {}, {}, {})]
        else:
            found = list(_runs_under(path))
        if not found:
            raise UsageError(
                f"There is no run in {path}. Looked in it, and in every folder under it, for "
                f"run.json and for Monitor files (*{_MONITOR})."
            )
        for run in found:
            run.label = labels[index] if labels else None
            first = runs.setdefault(run.folder.resolve(), run)
            if not first.config:  # the files of a folder are one run, however they are named
                files = {file.resolve(): file for file in (*first.monitors, *run.monitors)}
                first.monitors = sorted(files.values())
    return list(runs.values())


def read_run(folder: Path) -> StoredRun | None:
    manifest = read_json(folder / "run.json", missing_ok=True)
    is_ours = "format_version" in manifest  # other tools write a run.json too
    manifest = migrate(manifest, "run", folder / "run.json") if is_ours else {}
    cell = read_json(folder / CELL, missing_ok=True)
    cell = migrate(cell, "cell", folder / CELL) if cell else {}
    for record in filter(None, (manifest, cell)):
        record["config"] = hide_secrets(record["config"])
    if manifest or cell:
        monitors = [path for path in _monitors_in(folder) if path.name[0].isdigit()]
        return StoredRun(
            folder, monitors, manifest, cell, read_json(folder / "summary.json", missing_ok=True)
        )
    monitors = _monitors_in(folder)
    return StoredRun(folder, monitors, {}, {}, {}) if monitors else None


def _monitors_in(folder: Path) -> list[Path]:
    """Return the Monitor files, without the hidden ones that editors and macOS leave."""
    found = (path for path in folder.glob("[!.~]*") if path.name.lower().endswith(_MONITOR))
    return sorted(found)


def _runs_under(root: Path) -> Iterator[StoredRun]:
    def skip(error: OSError) -> None:
        warn(f"Cannot look in {error.filename}: {error.strerror}.")

    seen: set[Path] = set()  # links may form a loop
    for name, children, _ in os.walk(root, onerror=skip, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:
            children.clear()
            continue
        seen.add(folder.resolve())
        children[:] = sorted(child for child in children if not child.startswith("."))
        run = read_run(folder)
        if run and folder != root and _holds_upstreams_evaluation(run):
            warn(f"Left out {folder}: it holds the evaluation episodes of another run.")
        elif run and "imported_from" not in run.manifest:
            yield run


def _holds_upstreams_evaluation(run: StoredRun) -> bool:
    """Return whether this is the folder that upstream names by adding ``_eval`` to its own."""
    name = run.folder.name
    trained = run.folder.parent / name.removesuffix("_eval")
    return not run.config and name.endswith("_eval") and bool(_monitors_in(trained))
