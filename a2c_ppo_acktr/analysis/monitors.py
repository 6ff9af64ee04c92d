"""Monitor files, as baselines, upstream, Stable-Baselines3 and this package write them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from a2c_ppo_acktr.analysis.csv_reader import (
    DELIMITERS,
    Table,
    as_logged,
    split_header,
    split_line,
    table_from,
)
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.files import read_text

_COLUMNS = ("r", "l", "t")
_MOST_TITLE_LINES = 20
_GLUED_ROW = re.compile(rf"(.*[{DELIMITERS}][rlt])([-+]?\d[^{DELIMITERS}]*[{DELIMITERS}][-+]?\d.*)")
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?")


class Episodes(NamedTuple):
    """In the order in which they ended. ``seconds`` count from ``started``."""

    returns: np.ndarray
    lengths: np.ndarray
    seconds: np.ndarray
    infos: Mapping[str, np.ndarray]  # by the column in progress.csv; NaN where an episode had none
    env_name: str | None = None
    started: float | None = None

    def taken(self, order: np.ndarray) -> "Episodes":
        infos = {name: values[order] for name, values in self.infos.items()}
        return Episodes(
            self.returns[order],
            self.lengths[order],
            self.seconds[order],
            infos,
            self.env_name,
            self.started,
        )


def read_monitors(paths: Sequence[Path]) -> Episodes:
    """Merge the files of one run by the clock."""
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
    table = table or Table(path, list(_COLUMNS))
    returns, lengths, seconds = _checked_columns(table)
    further = table.numeric_columns(*_COLUMNS).items()
    infos = {f"info/{as_logged(name)}": values for name, values in further}
    return _in_order(path, Episodes(returns, lengths, seconds, infos, env_name, started))


def read_monitor_table(path: Path) -> tuple[dict[str, Any], Table | None]:
    """What the ``#{json}`` line says, and all the cells, less a last row that is cut short."""
    about, table = _find_table(path, read_text(path))
    if table is None:
        return about, None
    if not set(_COLUMNS) <= set(table.names):
        table.names = [name.lower() if name.lower() in _COLUMNS else name for name in table.names]
    if table.ends_short or _ends_within_a_row(table):
        warn(f"{path}: the last line is cut short, and was left out.")
        table = table.without_last_row()
    return about, table


def _find_table(path: Path, text: str) -> tuple[dict[str, Any], Table | None]:
    about: dict[str, Any] = {}
    starts = []  # of the lines that are neither the JSON nor the names of the columns
    for found in islice(re.finditer(r"(?m)^.*\S.*", text), _MOST_TITLE_LINES):
        line = found[0]
        if re.match(r'[\s"]*#\s*\{', line):
            about, line = _read_comment(line)
        glued = _GLUED_ROW.fullmatch(line)
        names, delimiter = split_header(glued[1] if glued else line)
        if set(_COLUMNS) <= {name.lower() for name in names}:
            number = text.count("\n", 0, found.start()) + 1
            if len(names) > 4 and sum(bool(_NUMBER.fullmatch(name)) for name in names) > 1:
                raise UsageError(
                    f"{path}, line {number}: the first row is joined to the names of the "
                    "columns, and where they end is unclear. Put a line break between them."
                )
            if line == found[0] and not glued:
                return about, table_from(path, text, found.start())
            body = (glued[2] if glued else "") + text[found.end() :]
            return about, Table(path, names, delimiter, body, number)
        is_unwritten = found.end() == len(text) and "r,l,t".startswith(line.strip("# "))
        if line and not is_unwritten:
            starts.append(text.find(line, found.start()))
    return about, _without_names(path, text, starts[0]) if starts else None


def _without_names(path: Path, text: str, start: int) -> Table:
    """Stable-Baselines3 writes no header when it is told to append to a new file."""
    line = text[start:].partition("\n")[0]
    delimiter = next((each for each in DELIMITERS[1:] if each in line), ",")
    cells = split_line(line, delimiter)
    if (
        start < 0
        or len(cells) < 3
        or not all(_NUMBER.fullmatch(cell.strip()) for cell in cells[:3])
    ):
        raise UsageError(
            f"{path} is not a Monitor file: no line near its top names the columns r, l and t "
            "(return, length and time). Add that line, or move the file away."
        )
    warn(f"{path}: no line names the columns. Taking the first three for return, length and time.")
    names = [*_COLUMNS, *(f"column {n}" for n in range(4, len(cells) + 1))]
    return Table(path, names, delimiter, text[start:], text.count("\n", 0, start) + 1)


def _read_comment(line: str) -> tuple[dict[str, Any], str]:
    """Return the JSON and what is glued after it. A spreadsheet cuts the JSON into cells."""
    spellings = [line, *(",".join(split_line(line, delimiter)) for delimiter in DELIMITERS)]
    for text in spellings:
        with suppress(ValueError):
            about, end = json.JSONDecoder().raw_decode(text, text.index("{"))
            return about, text[end:].strip(f" {DELIMITERS}")
    about = {}
    if found := re.search(r"t_start\W+(\d+(?:[.,]\d+)?(?:[eE]\+?\d+)?)", line):
        about["t_start"] = float(found[1].replace(",", "."))
    if found := re.search(r'env_id"*\s*:\s*(?:null|"*([^"}]+))', line):
        about["env_id"] = found[1]
    return about, line.rpartition("}")[2].strip(f' "{DELIMITERS}') if "}" in line else ""


def _ends_within_a_row(table: Table) -> bool:
    """For a last row with all its cells and no line break. A cut time is an earlier one."""
    cells, start = table.last_row()
    if not cells or "\n" in table.body[start:] or table.names[-1] not in _COLUMNS:
        return False
    if not cells[len(table.names) - 1].strip():
        return True
    times = table.numbers(*_COLUMNS)[2]
    return len(times) > 1 and times[0] <= times[-2] and bool(times[-1] < times[-2])


def _checked_columns(table: Table) -> list[np.ndarray]:
    columns = table.numbers(*_COLUMNS)
    for name, values in zip(_COLUMNS, columns, strict=True):
        wrong, kind = ~np.isfinite(values), "a finite number"
        if name == "l":
            wrong, kind = wrong | (values < 0) | (values != np.floor(values)), "a count of steps"
        if wrong.any():
            row = int(wrong.argmax())
            cell = table.texts(name)[row]
            raise table.fault(row, f"{name} is {cell!r}, not {kind}. Mend or remove the line.")
    return columns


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
