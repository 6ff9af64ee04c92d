"""Turns runs into the lines of a figure. Nothing is drawn where a run has no data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from a2c_ppo_acktr.analysis import bootstrap
from a2c_ppo_acktr.analysis.curve import trailing_mean
from a2c_ppo_acktr.analysis.groups import Group
from a2c_ppo_acktr.analysis.runs import INFO, StoredRun
from a2c_ppo_acktr.analysis.scores import SIMILAR_LENGTH
from a2c_ppo_acktr.config.sections import RECENT_EPISODES
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, warn

_OF_EPISODES = ("return", "length")  # like infos, from the Monitor files
# Our name for each axis, then those of Stable-Baselines3's and baselines' loggers.
_AXIS_COLUMNS = {
    "steps": ("env_steps", "time/total_timesteps", "misc/total_timesteps", "total_timesteps"),
    "episodes": ("episodes", "time/episodes"),
    "time": ("wall_seconds", "time/time_elapsed", "misc/time_elapsed", "time_elapsed"),
}
_POINTS = 400


class Points(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Curve(NamedTuple):
    """A group's mean and band where every run has data, and each run's own line beyond that."""

    mean: Points
    band: np.ndarray | None
    rest: list[Points]
    runs: int


def expand_columns(groups: Sequence[Group], wanted: Sequence[str]) -> list[str]:
    """Return the columns that ``--y`` names.

    ``survivors`` stands for ``predator/survivors``, ``prey/survivors`` and so on. An info's bare
    key stands for its columns, unless a column has that very name.
    """
    headers = [list(_OF_EPISODES)]
    if not set(wanted) <= set(_OF_EPISODES):
        headers += [run.columns for group in groups for run in group.runs]
    known = dict.fromkeys(name for header in headers for name in header)
    columns = []
    for name in wanted:
        found: list[str] = []
        for header in headers:
            of_groups = [key for key in header if key.endswith(f"/{name}")]
            if name in header:
                of_groups = [key for key in of_groups if not key.startswith((INFO, "eval/"))]
            found += of_groups or [key for key in header if key == name]
        if not found:
            hint = did_you_mean(name, known) or f" There are {', '.join(known)}."
            raise UsageError(f"--y: no run has a column {name!r} in its logs.{hint}")
        columns += found
    return list(dict.fromkeys(columns))


def group_curve(group: Group, x: str, y: str, window: int | None) -> Curve | None:
    runs = group.distinct_runs
    lines = [line for run in runs if len((line := _run_line(run, x, y, window)).x)]
    is_of_a_side = "/" in y.removeprefix(INFO)  # another game has other sides
    if len(lines) < len(runs) and (lines or not is_of_a_side):
        warn(f"{group.title}: {len(runs) - len(lines)} of {len(runs)} run(s) have no {y} to draw.")
    if not lines:
        return None
    start, end = max(line.x[0] for line in lines), min(line.x[-1] for line in lines)
    longest = max(line.x[-1] for line in lines)
    grid = _grid(lines, start, end)
    values = np.array([np.interp(grid, *line) for line in lines])
    rest = []
    if end < SIMILAR_LENGTH * longest or start > end:
        warn(
            f"{group.title}: the runs differ in length ({x}: {end:,.0f} to {longest:,.0f}). The "
            "mean ends with the shortest, and thin lines show the others from there."
        )
        for line in lines:
            beyond = _grid([line], max(line.x[0], end) if start <= end else line.x[0], line.x[-1])
            if start > end or line.x[-1] > end:
                rest.append(Points(beyond, np.interp(beyond, *line)))
    return Curve(Points(grid, values.mean(0)), bootstrap.band(values), rest, len(lines))


def _run_line(run: StoredRun, x: str, y: str, window: int | None) -> Points:
    if y in _OF_EPISODES or (y.startswith(INFO) and y in run.episodes.infos):
        episodes = run.episodes
        values = {"return": episodes.returns, "length": episodes.lengths, **episodes.infos}[y]
        if x == "time":
            positions = np.maximum.accumulate(episodes.seconds)
        else:
            positions = np.cumsum(episodes.lengths if x == "steps" else np.ones(len(values)))
        known = np.isfinite(values)
        return Points(positions[known], trailing_mean(values[known], window or RECENT_EPISODES))
    table = run.progress
    if y not in table.names:
        return Points(np.empty(0), np.empty(0))
    axis = next((name for name in _AXIS_COLUMNS[x] if name in table.names), None)
    if axis is None:
        raise UsageError(f"{table.path} has no column {_AXIS_COLUMNS[x][0]} for --x {x}.")
    positions, values = table.numbers(axis), table.numbers(y)
    known = np.isfinite(positions) & np.isfinite(values)
    return Points(positions[known], trailing_mean(values[known], window or 1))


def _grid(lines: Sequence[Points], start: float, end: float) -> np.ndarray:
    """Return where to draw: at the runs' own points if they are few, or else at even steps."""
    if start > end:
        return np.empty(0)
    inside = (np.unique(line.x[(start <= line.x) & (line.x <= end)]) for line in lines)
    own = np.unique(np.concatenate([[start], *(each[: _POINTS + 1] for each in inside)]))
    return own if len(own) <= _POINTS else np.linspace(start, end, _POINTS)
