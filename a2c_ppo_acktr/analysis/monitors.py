"""Monitor files, as baselines, upstream, Stable-Baselines3 and this package write them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from a2c_ppo_acktr.analysis.csv_reader import (
    DELIMITERS,
    Table,
    parse_table,
    read_lines,
    split_header,
    split_line,
)
from a2c_ppo_acktr.core.errors import UsageError, warn

_COLUMNS = ("r", "l", "t")
_MOST_TITLE_LINES = 20
_GLUED_ROW = re.compile(rf"(.*[{DELIMITERS}][rlt])([-+]?\d[^{DELIMITERS}]*[{DELIMITERS}][-+]?\d.*)")


class Episodes(NamedTuple):
    """In the order in which they ended. ``seconds`` count from ``started``."""

    returns: np.ndarray
    lengths: np.ndarray
    seconds: np.ndarray
    env_name: str | None = None
    started: float | None = None


def read_monitors(paths: Sequence[Path]) -> Episodes:
    """Merge the files of one run by the clock."""
    files = [read_monitor(path) for path in paths]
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
    order = np.argsort(times, kind="stable") if len(files) > 1 else slice(None)
    return Episodes(returns[order], lengths[order], times[order], next(iter(names), None), start)


def read_monitor(path: Path) -> Episodes:
    lines = read_lines(path)
    about, header = _find_header(path, lines)
    env_name = None if about.get("env_id") in (None, "", "None") else str(about["env_id"])
    started = about["t_start"] if isinstance(about.get("t_start"), int | float) else None
    if header is None:
        return Episodes(np.empty(0), np.empty(0), np.empty(0), env_name, started)
    glued = _GLUED_ROW.fullmatch(lines[header])
    if glued:
        lines[header : header + 1] = glued.groups()
    table, cut = parse_table(path, lines, header)
    table.names = [name.lower() for name in table.names]
    table.line_numbers = [number - bool(glued) for number in table.line_numbers]
    if lines[-1].strip() and table.rows and not cut and _ends_within_a_row(table):
        cut = True
        del table.rows[-1]
    if cut:
        warn(f"{path}: the last line is cut short, and was left out.")
    return Episodes(*_in_order(path, *_checked_columns(table)), env_name, started)


def _find_header(path: Path, lines: list[str]) -> tuple[dict[str, Any], int | None]:
    """Return what the ``#{json}`` line says, and the index of the line that names the columns."""
    about: dict[str, Any] = {}
    filled = (index for index, line in enumerate(lines) if line.strip())
    waiting = True  # so far it could be a file whose writer has only just begun
    for index, _ in zip(filled, range(_MOST_TITLE_LINES), strict=False):
        if re.match(r'[\s"]*#\s*\{', lines[index]):
            about, lines[index] = _read_comment(lines[index])
        line = lines[index]
        glued = _GLUED_ROW.fullmatch(line)
        names = [name.lower() for name in split_header(glued[1] if glued else line)[0]]
        if set(_COLUMNS) <= set(names):
            if any(re.fullmatch(r"[-+]?[\d.,]+", name) for name in names):
                raise UsageError(
                    f"{path}, line {index + 1}: the first row is joined to the names of the "
                    "columns, and where they end is unclear. Put a line break between them."
                )
            return about, index
        waiting &= not line or (index == len(lines) - 1 and "r,l,t".startswith(line.strip("# ")))
    if waiting:
        return about, None
    raise UsageError(
        f"{path} is not a Monitor file: no line near its top names the columns r, l and t "
        "(return, length and time). Add that line, or move the file away."
    )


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
    last = table.names[-1]
    if last not in _COLUMNS:
        return False
    if not table.texts(last)[-1]:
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


def _in_order(
    path: Path, returns: np.ndarray, lengths: np.ndarray, seconds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if 10 * np.count_nonzero(np.diff(seconds) < 0) > len(seconds):
        warn(f"{path}: the rows are not in the order of their times, and were sorted by them.")
        order = np.argsort(seconds, kind="stable")
        return returns[order], lengths[order], seconds[order]
    # A writer that appends to an old file starts its clock again.
    earlier = np.cumsum(np.where(seconds[1:] < seconds[:-1] / 2, seconds[:-1], 0))
    return returns, lengths, seconds + np.concatenate([[0], earlier])[: len(seconds)]
