"""Reads CSV files as programs, editors and spreadsheets leave them, even while they grow."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.files import read_text

DELIMITERS = ",;\t|"
_PLAIN = str.maketrans({"\N{MINUS SIGN}": "-"} | dict.fromkeys("\xa0\u202f\u2009\u2019"))
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}})+") for mark in ".,"}


@dataclass
class Table:
    path: Path
    names: list[str]
    rows: list[list[str]]
    line_numbers: list[int]
    delimiter: str

    def texts(self, name: str) -> list[str]:
        if self.names.count(name) > 1:
            raise UsageError(f"{self.path} has two columns named {name!r}. Rename one.")
        index = self.names.index(name)
        return [row[index].strip() for row in self.rows]

    def numbers(self, *names: str) -> list[np.ndarray]:
        """An empty cell is NaN. The columns settle together what the decimal mark is."""
        columns = [self.texts(name) for name in names]
        try:
            return [np.array([cell or "nan" for cell in cells], float) for cells in columns]
        except ValueError:
            columns = [
                [re.sub("[ ']", "", c.translate(_PLAIN)) for c in cells] for cells in columns
            ]
        mark = self._decimal_mark(columns)
        return [
            np.array([self._number(cell, mark, name, row) for row, cell in enumerate(cells)], float)
            for name, cells in zip(names, columns, strict=True)
        ]

    def fault(self, row: int, problem: str) -> UsageError:
        return UsageError(f"{self.path}, line {self.line_numbers[row]}: {problem}")

    def _decimal_mark(self, columns: list[list[str]]) -> str | None:
        """The mark of the first cell that can be read only one way: 1,234 can be read in two."""
        for cells in zip(*columns, strict=True):
            for cell in cells:
                marks = re.findall("[.,]", cell)
                if marks and not _GROUPED[marks[-1]].fullmatch(cell):
                    return str(marks[-1])
        return "," if self.delimiter == ";" else None

    def _number(self, cell: str, mark: str | None, name: str, row: int) -> float:
        whole, _, fraction = cell.partition(mark or ".")
        thousands = "." if mark == "," else ","
        if mark and _GROUPED[thousands].fullmatch(whole):
            whole = whole.replace(thousands, "")
        try:
            if thousands in whole:
                raise ValueError
            return float(f"{whole}.{fraction}" if fraction else whole or "nan")
        except ValueError:
            raise self.fault(
                row,
                f"{name} is {cell!r}, which is not a number, or not written like the others. "
                "Write numbers like 1234.5 throughout.",
            ) from None


def read_lines(path: Path) -> list[str]:
    """The last item is what follows the last line break: empty, unless a line may be cut."""
    return read_text(path).split("\n")


def split_line(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line]


def split_header(line: str) -> tuple[list[str], str]:
    delimiter = max(DELIMITERS, key=line.count)
    names = [name.strip() for name in split_line(line, delimiter)]
    while names and not names[-1]:
        names.pop()
    return names, delimiter


def parse_table(path: Path, lines: Sequence[str], header: int) -> tuple[Table, bool]:
    """Read from ``lines[header]`` on. Also says whether a last row was too short, and left out."""
    names, delimiter = split_header(lines[header])
    table = Table(path, names, [], [], delimiter)
    for number, line in enumerate(lines[header + 1 :], header + 2):
        if line.strip(f' \t"{delimiter}') and not line.startswith("# "):  # not #N/A
            table.rows.append(split_line(line, delimiter))
            table.line_numbers.append(number)
    cut = bool(table.rows) and len(table.rows[-1]) < len(names)
    if cut:
        del table.rows[-1]
    for index, row in enumerate(table.rows):
        if len(row) != len(names) and (len(row) < len(names) or "".join(row[len(names) :]).strip()):
            raise table.fault(
                index,
                f"{len(row)} cells, where the header has {len(names)}. Mend or remove the line.",
            )
    return table, cut


def read_table(path: Path, growing: bool = False) -> Table:
    """For a file that starts with its header. ``growing`` leaves out an unended last line."""
    lines = read_lines(path)
    lines = lines[:-1] if growing else lines
    header = next((index for index, line in enumerate(lines) if line.strip()), None)
    return Table(path, [], [], [], ",") if header is None else parse_table(path, lines, header)[0]
