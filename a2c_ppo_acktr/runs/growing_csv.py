"""A CSV file that grows rows and columns, and that a resume cuts back."""

import csv
import io
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from a2c_ppo_acktr.analysis.csv_reader import Table, read_table
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.runs.files import write_atomically, writing

_FORMULA = re.compile(r"[\s']*[-=+@\t\r]")
_AS_WRITTEN = re.compile(r'(#\{.*\}\n)?((?:[^"\r\n]|"[^"]*")*)\n([-+.,0-9einfa\n]*)')


def as_text(name: str) -> str:
    """A name may be the user's, and a spreadsheet must not take it for a formula."""
    return f"'{name}" if _FORMULA.match(name) else name


def number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


class Contents(NamedTuple):
    comment: str  # a whole line above the names, or nothing
    names: list[str]  # as the file spells them
    rows: list[str]  # without line breaks

    def encoded(self) -> bytes:
        text = self.comment + "\n".join([_joined(self.names), *self.rows, ""])
        return text.encode(errors="backslashreplace")


class GrowingCsv:
    leading: ClassVar[tuple[str, ...]]  # the first columns, which no row lacks
    digits: ClassVar[str]

    def __init__(self, path: Path, empty: Contents, resuming: bool) -> None:
        self._path, self._empty = path, empty
        self._pending: list[str] = []
        with writing(path):
            data = path.read_bytes() if path.exists() else b""
        if resuming and not data:
            warn(f"{path} is missing or empty, so it will lack what came before the checkpoint.")
        found = self._read(data)
        self._store(found._replace(rows=self._cut(found.rows) if data else []), data)

    def _cut(self, rows: list[str]) -> list[str]:
        """Return those from before the checkpoint, in order."""
        raise NotImplementedError

    def _read_table(self) -> tuple[str, Table | None]:
        """Read the comment and the cells, however another program has saved them."""
        return "", read_table(self._path)

    def _cells(self, values: Mapping[str, float], first: int = 0) -> list[str]:
        """A row from column ``first`` on. A new name adds a column; a missing one is empty."""
        if not values.keys() <= self._places.keys():
            self._add_columns(values)
        cells, places = [""] * len(self._names), self._places
        for name, value in values.items():
            cells[places[name]] = str(value) if type(value) is int else format(value, self.digits)
        return cells[first:]

    def _add_columns(self, names: Iterable[str]) -> None:
        """The file is replaced whole, so a crash leaves it either narrow or wide."""
        self.flush()
        with writing(self._path):
            data = self._path.read_bytes()
        comment, old, rows = self._read(data)
        if new := [text for text in map(as_text, names) if text not in old]:
            rows = [row + "," * len(new) for row in rows]
        self._file.close()
        self._store(Contents(comment, old + new, rows), data, widening=True)

    def _read(self, data: bytes) -> Contents:
        contents = self._as_written(data) if data else self._empty
        self._saved_again = False
        if contents is None:
            comment, table = self._read_table()
            contents = _in_our_dialect(comment, table, self.leading) if table else self._empty
            self._saved_again = contents.encoded() != data
        return contents

    def _as_written(self, data: bytes) -> Contents | None:
        """The quick way, for a file that only this class has written."""
        found = _AS_WRITTEN.fullmatch(data.rstrip(b"\0").decode(errors="replace"))
        if not found or bool(found[1]) != bool(self._empty.comment) or "\ufffd" in found[2]:
            return None
        names, rows = next(csv.reader([found[2]]), []), found[3].split("\n")
        if rows[-1].count(",") < len(names) - 1:  # nothing, or a row that a crash cut short
            rows.pop()
        if tuple(names[: len(self.leading)]) != self.leading:
            return None
        whole = all(row.count(",") == len(names) - 1 for row in rows)
        return Contents(found[1] or "", names, rows) if whole else None

    def _store(self, contents: Contents, before: bytes, widening: bool = False) -> None:
        path, data = self._path, contents.encoded()
        only_cut = before.startswith(data)
        if self._saved_again or (before and not only_cut and not widening):
            copies = (path.with_name(f"{path.name}.edited-{n}") for n in itertools.count(1))
            copy = next(each for each in copies if not os.path.lexists(each))
            write_atomically(copy, before)
            warn(f"{path} was saved by another program. It is rewritten, and kept as {copy.name}.")
        if not only_cut:
            write_atomically(path, data)
        with writing(path):
            self._file = path.open("ab", buffering=0)
            self._file.truncate(len(data))
        self._names = contents.names
        self._places = {_unescaped(name): index for index, name in enumerate(contents.names)}

    def rows(self) -> list[dict[str, float]]:
        """The numbers in the file."""
        self.flush()
        with writing(self._path):
            _, names, rows = self._read(self._path.read_bytes())
        names = [_unescaped(name) for name in names]
        return [
            {name: number(cell) for name, cell in zip(names, cells, strict=True) if cell}
            for cells in csv.reader(rows)
        ]

    def flush(self) -> None:
        if self._pending:
            data = "".join(self._pending).encode()
            self._pending.clear()
            with writing(self._path):
                while data:
                    data = data[self._file.write(data) :]

    def sync(self) -> None:
        """Make what has been flushed outlast a power cut. Safe from another thread."""
        with writing(self._path), self._path.open("ab") as file:  # ``_file`` may be replaced
            os.fsync(file.fileno())

    def close(self) -> None:
        if not self._file.closed:
            with self._file:
                self.flush()


def _unescaped(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _joined(cells: Sequence[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(cells)  # its own line ending, so that both CR and LF are quoted
    return line.getvalue().removesuffix("\r\n")


def _in_our_dialect(comment: str, table: Table, leading: tuple[str, ...]) -> Contents:
    """Commas and decimal points. Columns that someone added stay, those of text too."""
    if missing := [name for name in leading if name not in table.names]:
        raise UsageError(
            f"{table.path} has no column {missing[0]!r}, so a resume cannot cut it back. "
            "Restore the file, or move it away."
        )
    table.numbers(*leading)  # names the line of a cell that is not a number
    names = [*leading, *(name for name in table.names if name not in leading)]
    columns = []
    for name in names:
        cells = table.texts(name)
        try:
            values = table.numbers(*leading, name)[-1].tolist()
        except UsageError:
            columns.append(cells)
            continue
        columns.append(
            [
                cell if not cell or number(cell) == value else f"{value:.15g}"
                for cell, value in zip(cells, values, strict=True)
            ]
        )
    return Contents(comment, names, [_joined(row) for row in zip(*columns, strict=True)])
