"""A CSV file that grows rows and columns, and that a resume cuts back."""

import csv
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

from a2c_ppo_acktr.analysis.csv_reader import CsvTable, escaped, read_table, unescaped
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.runs.files import write_atomically, writing


class GrowingCsv:
    """A log that is open for appending. Of an earlier file, the rows that ``_kept`` names stay."""

    leading: ClassVar[tuple[str, ...]]  # the first columns, which no row lacks
    digits: ClassVar[str]
    comment = ""  # a whole line above the names

    def __init__(self, path: Path, names: Iterable[str], resuming: bool) -> None:
        self._path = path
        self._pending: list[str] = []
        self._places: dict[str, int] = {}  # the column of each name that has been logged
        before = self._bytes()
        if before:
            table = self._read()
            self._names, lines = self._in_our_form(table)
            data = self._encoded(lines[row] for row in self._kept(table))
        else:
            if resuming:
                warn(f"{path} is missing or empty, so it lacks what came before the checkpoint.")
            self._names = list(dict.fromkeys(map(_column_name, names)))
            data = self._encoded([])
        if not before.startswith(data):
            self._keep_copy(before)
            write_atomically(path, data)
        self._open(len(data))

    def _kept(self, table: CsvTable) -> Iterable[int]:
        """Return the numbers of the rows from before the checkpoint, in the order of time."""
        raise NotImplementedError

    def _read(self) -> CsvTable:
        """Read the file, however another program has saved it."""
        return read_table(self._path, self.leading)

    def _cells(self, values: Mapping[str, float], first: int = 0) -> list[str]:
        """Return a row from column ``first`` on. A new name adds a column."""
        if not values.keys() <= self._places.keys():
            self._add_columns(values)
        cells, places = [""] * len(self._names), self._places
        for name, value in values.items():
            cells[places[name]] = str(value) if type(value) is int else format(value, self.digits)
        return cells[first:]

    def _add_columns(self, names: Iterable[str]) -> None:
        """Widen the file if it lacks a name. It is replaced whole, so a crash does no harm."""
        columns = {name: _column_name(name) for name in (*self._places, *names)}
        if not set(columns.values()) <= set(self._names):
            self.close()
            before = self._bytes()
            self._names, lines = self._in_our_form(self._read())
            if before != self._encoded(lines):
                self._keep_copy(before)
            new = [name for name in dict.fromkeys(columns.values()) if name not in self._names]
            self._names += new
            data = self._encoded(line + "," * len(new) for line in lines)
            write_atomically(self._path, data)
            self._open(len(data))
        self._places = {name: self._names.index(column) for name, column in columns.items()}

    def _in_our_form(self, table: CsvTable) -> tuple[list[str], list[str]]:
        """Return the names, and each row as a line. Columns that someone added stay."""
        if not set(self.leading) <= set(table.names):
            raise UsageError(
                f"{table.path} lacks the columns {', '.join(self.leading)}, so the run cannot go "
                "on with it. Restore the file, or move it away."
            )
        first = [table.names.index(name) for name in self.leading]
        order = first + [index for index in range(len(table.names)) if index not in first]
        rows = ([cells[index] for index in order] for _, cells in table.rows())
        return [table.names[index] for index in order], _lines(rows)

    def _encoded(self, lines: Iterable[str]) -> bytes:
        text = self.comment + "\n".join([*_lines([self._names]), *lines, ""])
        return text.encode(errors="backslashreplace")

    def _bytes(self) -> bytes:
        with writing(self._path):
            return self._path.read_bytes() if self._path.exists() else b""

    def _keep_copy(self, edited: bytes) -> None:
        if edited:
            path = self._path
            copies = (path.with_name(f"{path.name}.edited-{n}") for n in itertools.count(1))
            copy = next(each for each in copies if not os.path.lexists(each))
            write_atomically(copy, edited)
            warn(f"{path} was saved by another program. It is rewritten, and kept as {copy.name}.")

    def _open(self, size: int) -> None:
        with writing(self._path):
            self._file = self._path.open("ab", buffering=0)
            self._file.truncate(size)

    def rows(self) -> list[dict[str, float]]:
        """Return the numbers of each row in the file, by their names."""
        self.flush()
        columns = self._read().numeric_columns()
        return [
            {unescaped(name): n for name, n in zip(columns, row, strict=True) if not math.isnan(n)}
            for row in zip(*(column.tolist() for column in columns.values()), strict=True)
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


def _column_name(name: str) -> str:
    """Return a metric's name as the header holds it: on one line, and never as a formula."""
    return escaped(" ".join(name.split()) or "_")


def _lines(rows: Iterable[Sequence[str]]) -> list[str]:
    """Return each row as CSV, without its line break."""
    lines: list[str] = []
    sink = SimpleNamespace(write=lambda line: lines.append(line.removesuffix("\r\n")))
    csv.writer(sink).writerows(rows)
    return lines
