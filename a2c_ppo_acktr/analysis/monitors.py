"""Monitor files, as baselines, upstream, Stable-Baselines3 and this package write them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from a2c_ppo_acktr.analysis.csv_reader import (
    DELIMITERS,
    CsvTable,
    find_table,
    has_names,
    read_log,
    unescaped,
)
from a2c_ppo_acktr.core.errors import UsageError, warn

_COLUMNS = ("r", "l", "t")
_COMMENT = re.compile(rf'(?m)^[ "]*# *(\{{(?:.*\}}|.*))[ "{DELIMITERS}]*')
# Some versions of baselines wrote no line break after the names.
_JOINED_ROW = re.compile(r"(?m)^r,l,t(?=[-+]?\d)")
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?")


class Episodes(NamedTuple):
    """A run's episodes, in the order in which they ended. ``seconds`` count from ``started``."""

    returns: np.ndarray
    lengths: np.ndarray
    seconds: np.ndarray
    infos: Mapping[str, np.ndarray]  # by the column in progress.csv; NaN where an episode had none
    env_name: str | None = None
    started: float | None = None

    def taken(self, rows: np.ndarray | slice) -> "Episodes":
        """Return these episodes, in this order."""
        infos = {name: values[rows] for name, values in self.infos.items()}
        columns = (self.returns[rows], self.lengths[rows], self.seconds[rows])
        return Episodes(*columns, infos, self.env_name, self.started)


def read_monitors(paths: Sequence[Path]) -> Episodes:
    """Read the Monitor files of one run, and merge their episodes by time."""
    files = [read_monitor(path) for path in paths]
    if len(files) == 1:
        return files[0]
    names = {file.env_name: path for file, path in zip(files, paths, strict=True) if file.env_name}
    if len(names) > 1:
        listed = ", ".join(f"{path} ({name})" for name, path in names.items())
        raise UsageError(
            f"A folder is one run, but these are of different environments: {listed}. "
            "Give each run its own folder."
        )
    start = min((file.started for file in files if file.started), default=0.0)
    seconds = [file.seconds + ((file.started or start) - start) for file in files]
    columns = [[file.returns for file in files], [file.lengths for file in files], seconds]
    returns, lengths, times = (np.concatenate([[], *column]) for column in columns)
    infos = stacked([file.infos for file in files], [len(file.returns) for file in files])
    merged = Episodes(returns, lengths, times, infos, next(iter(names), None), start)
    return merged.taken(np.argsort(times, kind="stable"))


def stacked(
    parts: Sequence[Mapping[str, np.ndarray]], sizes: Sequence[int]
) -> dict[str, np.ndarray]:
    """Join tables end to end, with NaN where one lacks a column."""
    return {
        name: np.concatenate(
            [
                part[name] if name in part else np.full(size, np.nan)
                for part, size in zip(parts, sizes, strict=True)
            ]
        )
        for name in dict.fromkeys(name for part in parts for name in part)
    }


def read_monitor(path: Path) -> Episodes:
    about, table = read_monitor_table(path)
    env_name = None if about.get("env_id") in (None, "", "None") else str(about["env_id"])
    started = about["t_start"] if isinstance(about.get("t_start"), int | float) else None
    columns = {name: table.numbers(name) for name in _COLUMNS}
    further = table.numeric_columns().items()
    infos = {f"info/{unescaped(name)}": values for name, values in further if name not in _COLUMNS}
    episodes = Episodes(columns["r"], columns["l"], columns["t"], infos, env_name, started)
    ends_within_a_time = not table.is_cut and _ends_within_a_time(table)
    if ends_within_a_time:
        episodes = episodes.taken(slice(-1))
    if ends_within_a_time or table.is_cut:
        warn(f"{path}: the last line is cut short, and was left out.")
    _require_numbers(table, episodes)
    return _in_order(path, episodes)


def read_monitor_table(path: Path) -> tuple[dict[str, Any], CsvTable]:
    """Return what the ``#{json}`` line says, and the table under it."""
    text, about = read_log(path), {}
    if comment := _COMMENT.search(text):
        about, text = _read_comment(comment[1]), text[: comment.start()] + text[comment.end() :]
    text = _JOINED_ROW.sub("r,l,t\n", text, count=1)
    if table := find_table(path, text, lambda cells: has_names(cells, _COLUMNS)):
        if sum(bool(_NUMBER.fullmatch(name)) for name in table.names) > 1:
            line = text.count("\n", 0, table.start)
            raise UsageError(
                f"{path}, line {line}: the first row is joined to the names of the columns, and "
                "where they end is unclear. Put a line break between them."
            )
        if not set(_COLUMNS) <= set(table.names):
            table.names = [n.lower() if n.lower() in _COLUMNS else n for n in table.names]
        return about, table
    if "r,l,t".startswith(text.strip("# \n")):  # it has only just been opened
        return about, CsvTable(path, list(_COLUMNS))
    return about, _without_names(path, text)


def _without_names(path: Path, text: str) -> CsvTable:
    """Read a file with no header, as Stable-Baselines3 writes when it appends to a new file."""

    def is_episode(cells: list[str]) -> bool:
        return len(cells) >= 3 and all(map(_NUMBER.fullmatch, cells[:3]))

    first = find_table(path, text.lstrip().partition("\n")[0], is_episode)
    if first is None:
        raise UsageError(
            f"{path} is not a Monitor file: no line near its top names the columns r, l and t "
            "(return, length and time). Add that line, or move the file away."
        )
    warn(f"{path}: no line names the columns. Taking the first three for return, length and time.")
    names = [*_COLUMNS, *(f"column {n}" for n in range(4, len(first.names) + 1))]
    return CsvTable(path, names, first.delimiter, text)


def _read_comment(comment: str) -> dict[str, Any]:
    """Read the JSON, or its two keys where a spreadsheet has cut it into cells."""
    with suppress(ValueError):
        return dict(json.loads(comment))
    about: dict[str, Any] = {}
    if found := re.search(r"t_start\W+(\d+(?:[.,]\d+)?(?:[eE]\+?\d+)?)", comment):
        about["t_start"] = float(found[1].replace(",", "."))
    if found := re.search(r'env_id"*\s*:\s*(?:null|"*([^"}]+))', comment):
        about["env_id"] = found[1]
    return about


def _ends_within_a_time(table: CsvTable) -> bool:
    """Return whether the last row stops in its time, which is then empty or too early."""
    times = table.numbers("t")
    if not len(times) or table.text.endswith("\n") or table.names[-1] != "t":
        return False
    return bool(np.isnan(times[-1]) or (len(times) > 1 and times[-1] < times[-2] >= times[0]))


def _require_numbers(table: CsvTable, episodes: Episodes) -> None:
    for name, values in zip(_COLUMNS, episodes[:3], strict=True):
        wrong, kind = ~np.isfinite(values), "a finite number"
        if name == "l":
            wrong, kind = wrong | (values < 0) | (values != np.floor(values)), "a count of steps"
        if wrong.any():
            row = int(wrong.argmax())
            cell = table.texts(name)[row]
            raise table.fault(row, f"{name} is {cell!r}, not {kind}. Mend or remove the line.")


def _in_order(path: Path, episodes: Episodes) -> Episodes:
    seconds = episodes.seconds
    if 10 * np.count_nonzero(seconds[1:] < seconds[:-1]) > len(seconds):
        warn(f"{path}: the rows are not in the order of their times, and were sorted by them.")
        return episodes.taken(np.argsort(seconds, kind="stable"))
    # A writer that appends to an old file starts its clock again.
    restarts = seconds[1:] < seconds[:-1] / 2
    if restarts.any():
        seconds = seconds + np.concatenate([[0], np.cumsum(restarts * seconds[:-1])])
    return episodes._replace(seconds=seconds)
