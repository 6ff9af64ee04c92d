"""Reads CSV files as programs, editors and spreadsheets leave them, even while they grow."""

import csv
import io
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.files import read_text

DELIMITERS = ",;\t|"
_PLAIN = str.maketrans({"\N{MINUS SIGN}": "-"} | dict.fromkeys("\xa0\u202f\u2009\u2019"))
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}})+") for mark in ".,"}
_WORDS = {"": "nan", "True": "1", "False": "0", "TRUE": "1", "FALSE": "0"}
_QUOTED = rf'(?<![^{DELIMITERS}\n])"(?:[^"]|"")*+"'
_HEADER = re.compile(rf"(?:{_QUOTED}|.)*+")  # a quoted name may hold a line break
_FORMULA = re.compile(r"'[\s']*[-=+@\t\n]")


@dataclass
class Table:
    """The rows stay text until they are asked for, and are split only if they must be."""

    path: Path
    names: list[str]
    delimiter: str = ","
    body: str = ""
    first_line: int = 1  # the number of the body's first line in the file

    def texts(self, name: str) -> list[str]:
        index = self._index(name)
        return [row[index].strip() for _, row in self._rows]

    def numbers(self, *names: str) -> list[np.ndarray]:
        """An empty cell is NaN. The columns settle together what the decimal mark is."""
        if self._matrix is not None:
            return [self._matrix[:, self._index(name)] for name in names]
        columns = [[_WORDS.get(cell, cell) for cell in self.texts(name)] for name in names]
        try:
            return [np.array(cells, float) for cells in columns]
        except ValueError:
            columns = [
                [re.sub("[ ']", "", c.translate(_PLAIN)) for c in cells] for cells in columns
            ]
        mark = self._decimal_mark(columns)
        return [
            np.array([self._number(cell, mark, name, row) for row, cell in enumerate(cells)], float)
            for name, cells in zip(names, columns, strict=True)
        ]

    def numeric_columns(self, *beside: str) -> dict[str, np.ndarray]:
        """All but those of text, and but the ones ``beside`` which they are read."""
        columns = {}
        for name in filter(None, self.names):
            with suppress(UsageError):
                if name not in beside:
                    columns[name] = self.numbers(*beside, name)[-1]
        return columns

    def last_row(self) -> tuple[list[str], int]:
        """Its cells, if there is one, and where it starts in the body."""
        end = len(self.body)
        while end > 0:
            start = self.body.rfind("\n", 0, end) + 1
            if self._is_row(self.body[start:end]):
                return split_line(self.body[start:end], self.delimiter), start
            end = start - 1
        return [], 0

    def without_last_row(self) -> "Table":
        body = self.body[: self.last_row()[1]]
        return Table(self.path, self.names, self.delimiter, body, self.first_line)

    @property
    def ends_short(self) -> bool:
        return 0 < len(self.last_row()[0]) < len(self.names)

    def fault(self, row: int, problem: str) -> UsageError:
        return UsageError(f"{self.path}, line {self._rows[row][0]}: {problem}")

    def _index(self, name: str) -> int:
        if self.names.count(name) > 1:
            raise UsageError(f"{self.path} has two columns named {name!r}. Rename one.")
        return self.names.index(name)

    def _is_row(self, line: str) -> bool:
        return bool(line.strip(f' \t"{self.delimiter}')) and not line.startswith("# ")  # not #N/A

    @cached_property
    def _matrix(self) -> np.ndarray | None:
        """Numbers and commas alone, as programs write them, need no Python object per cell."""
        if self.delimiter != "," or not self.last_row()[0]:
            return None
        data = self.body.encode().replace(b"True", b"1").replace(b"False", b"0")
        data = data.replace(b",,", b",nan,").replace(b",,", b",nan,").replace(b",\n", b",nan\n")
        try:
            matrix = np.loadtxt(io.BytesIO(data), delimiter=",", comments=None, ndmin=2)
        except ValueError:
            return None
        return matrix if matrix.shape[1] == len(self.names) else None

    @cached_property
    def _rows(self) -> list[tuple[int, list[str]]]:
        lines, width = enumerate(self.body.split("\n"), self.first_line), len(self.names)
        rows = [(n, split_line(line, self.delimiter)) for n, line in lines if self._is_row(line)]
        for number, row in rows:
            if len(row) < width or "".join(row[width:]).strip():
                raise UsageError(
                    f"{self.path}, line {number}: {len(row)} cells, where the header has {width}. "
                    "Mend or remove the line."
                )
        return rows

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


def split_line(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line]


def split_header(line: str) -> tuple[list[str], str]:
    delimiter = max(DELIMITERS, key=re.sub(r'"[^"]*"?', "", line).count)
    names = [name.strip() for name in split_line(line, delimiter)]
    while names and not names[-1]:
        names.pop()
    return names, delimiter


def as_logged(name: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking a name for a formula."""
    return name[1:] if _FORMULA.match(name) else name


def table_from(path: Path, text: str, start: int) -> Table:
    """``start`` is where the header begins in the file's text."""
    header = _HEADER.match(text, start)
    assert header is not None
    first_line = text.count("\n", 0, header.end()) + 2
    return Table(path, *split_header(header[0]), text[header.end() + 1 :], first_line)


def read_table(path: Path, growing: bool = False) -> Table:
    """For a file that starts with its header. ``growing`` leaves out an unended last line."""
    text = read_text(path)
    text = text[: text.rfind("\n") + 1] if growing else text
    filled = re.search(r"(?m)^.*\S", text)
    table = table_from(path, text, filled.start()) if filled else Table(path, [])
    return table.without_last_row() if table.ends_short else table
