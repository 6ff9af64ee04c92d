"""Stored runs as plain columns, for the user's own analysis."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from a2c_ppo_acktr.analysis.groups import group_runs
from a2c_ppo_acktr.analysis.monitors import stacked
from a2c_ppo_acktr.analysis.runs import StoredRun, find_runs


class Results(NamedTuple):
    """Three tables, each a dictionary of equally long columns, as ``pandas.DataFrame`` takes.

    All begin with ``run`` (the folder), ``label`` (the group, as in ``report``), ``env_name`` and
    ``seed``. A number that was not logged is NaN, and a setting that a run lacks is None.
    """

    settings: dict[str, list[Any]]  # a row per run, with its status and steps
    episodes: dict[str, np.ndarray]  # env_steps, return, length, seconds and each info/KEY
    progress: dict[str, np.ndarray]  # the rows of progress.csv


def load_results(folder: str | os.PathLike[str]) -> Results:
    """Read a run, or every run under a folder. Neither torch nor the runs' own code is imported."""
    labelled = [
        (g.label, run) for g in group_runs(find_runs([os.fspath(folder)])) for run in g.runs
    ]
    runs = [run for _, run in labelled]
    keys = [
        {
            "run": str(run.folder),
            "label": label,
            "env_name": run.env_name,
            "seed": run.config.get("seed"),
        }
        for label, run in labelled
    ]
    rows = [
        key
        | {"status": run.status, "env_steps": run.steps}
        | run.manifest.get("config", run.config)
        for key, run in zip(keys, runs, strict=True)
    ]
    names = dict.fromkeys(name for row in rows for name in row)
    return Results(
        {name: [row.get(name) for row in rows] for name in names},
        _joined(keys, [_episodes(run) for run in runs]),
        _joined(keys, [run.progress.numeric_columns() for run in runs]),
    )


def _episodes(run: StoredRun) -> dict[str, np.ndarray]:
    episodes = run.episodes
    lengths = episodes.lengths.astype(np.int64)
    own = {"env_steps": lengths.cumsum(), "return": episodes.returns, "length": lengths}
    return own | {"seconds": episodes.seconds} | dict(episodes.infos)


def _joined(
    keys: Sequence[Mapping[str, Any]], tables: Sequence[Mapping[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    sizes = [max(map(len, table.values()), default=0) for table in tables]
    # As objects, a name is shared by its rows, and not copied into each.
    columns = {
        name: np.array([key[name] for key in keys], None if name == "seed" else object).repeat(
            sizes
        )
        for name in keys[0]
    }
    logged = stacked(tables, sizes).items()
    return columns | {f"logged/{name}" if name in columns else name: c for name, c in logged}
