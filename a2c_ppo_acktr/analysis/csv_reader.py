"""Reads tables of numbers from CSV files, as programs and spreadsheets save them."""

import csv
import re
import unicodedata
from array import array
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from pathlib import Path

import numpy as np

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.files import read_text

DELIMITERS = ",;\t|"
_LINE = re.compile(r".*\n|.+")
_QUOTED_OR_FOREIGN = re.compile(r'["\x80-\uffff]')
_MOST_TITLE_LINES = 40
_WORDS = {"": "nan", "True": "1", "False": "0", "TRUE": "1", "FALSE": "0"}
# A number as a spreadsheet writes it, by its decimal mark: 1,234.5 or 1.234,5 or 1 234,5.
_NUMBERS = {
    mark: re.compile(rf"[-+]?([1-9]\d?\d?([{other} '\u2019]\d{{3}})+|\d+)([{mark}]\d+)?([eE]\S+)?")
    for mark, other in (".,", ",.")
}
_FORMULA = re.compile(r"[\s']*[-=+@\t\r]")


@dataclass
class CsvTable:
    """A file's column names, and where its rows begin. They are parsed when they are asked for."""

    path: Path
    names: list[str]
    delimiter: str = ","
    text: str = ""
    start: int = 0  # of the rows, in the text
    is_cut: bool = False  # whether a last row was found to lack cells, and was left out

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number and cells. Numbers are spelled as Python spells them."""
        if not (mark := self._decimal_mark):
            return self._rows_as_saved()
        return ((line, [_respelled(c, mark) for c in row]) for line, row in self._rows_as_saved())

    def texts(self, name: str) -> list[str]:
        index = self._index(name)
        return [cells[index].strip() for _, cells in self._rows_as_saved()]

    def numbers(self, name: str) -> np.ndarray:
        """Return a column, with NaN for each empty cell. A cell of text is refused."""
        matrix, first_texts = self._matrix
        if (row := first_texts.get(index := self._index(name))) is not None:
            raise self.fault(
                row,
                f"{name} is {self.texts(name)[row]!r}, which is not a number, or not written like "
                "the others. Write numbers like 1234.5 throughout.",
            )
        return matrix[:, index]

    def numeric_columns(self) -> dict[str, np.ndarray]:
        """Return every named column that has no cell of text."""
        matrix, first_texts = self._matrix
        columns = enumerate(self.names)
        return {name: matrix[:, i] for i, name in columns if name and i not in first_texts}

    def fault(self, row: int, problem: str) -> UsageError:
        """Return an error that names the file, and the line of this row."""
        line, _ = next(islice(self._rows_as_saved(), row, None))
        return UsageError(f"{self.path}, line {line}: {problem}")

    def _index(self, name: str) -> int:
        if self.names.count(name) > 1:
            raise UsageError(f"{self.path} has two columns named {name!r}. Rename one.")
        return self.names.index(name)

    def _rows_as_saved(self) -> Iterator[tuple[int, list[str]]]:
        width, lines_above = len(self.names), self.text.count("\n", 0, self.start)
        lines = (found[0] for found in _LINE.finditer(self.text, self.start))
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        rows = (row for row in reader if any(map(str.strip, row)) and row[0][:2] != "# ")
        try:
            for cells in rows:
                line = lines_above + reader.line_num
                if len(cells) >= width and not "".join(cells[width:]).strip():
                    yield line, cells[:width]
                elif len(cells) < width and next(rows, None) is None:
                    self.is_cut = True
                else:
                    raise UsageError(
                        f"{self.path}, line {line}: {len(cells)} cells, where the header has "
                        f"{width}. Mend or remove the line."
                    )
        except csv.Error as error:
            line = lines_above + reader.line_num
            raise UsageError(f"{self.path}, line {line}: {error}. Mend its quotes.") from None

    @cached_property
    def _decimal_mark(self) -> str | None:
        """Return the mark of the first number that can be read in only one way, unlike 1,234."""
        if self.delimiter == "," and not _QUOTED_OR_FOREIGN.search(self.text, self.start):
            return None  # as programs write it, so nothing needs to be spelled again
        for _, cells in self._rows_as_saved():
            for cell in map(_plain, cells):
                if len(marks := [m for m in _NUMBERS if _NUMBERS[m].fullmatch(cell)]) == 1:
                    return marks[0]
        return None

    @cached_property
    def _matrix(self) -> tuple[np.ndarray, dict[int, int]]:
        """Return the cells as ``[rows, columns]``, and for each column its first row of text."""
        values, first_texts, width = array("d"), dict[int, int](), len(self.names)
        for _, cells in self.rows():
            for cell in cells:
                try:
                    values.append(float(_WORDS.get(cell, cell)))
                except ValueError:
                    first_texts.setdefault(len(values) % width, len(values) // width)
                    values.append(np.nan)
        return np.asarray(values).reshape(-1, width or 1), first_texts


def read_table(path: Path, needed: Collection[str] = (), growing: bool = False) -> CsvTable:
    """Read from the first row that has the ``needed`` names. Without one, it has no columns.

    In a file that is ``growing``, a last line without a line break is left out.
    """
    text = read_log(path)
    text = text[: text.rfind("\n") + 1] if growing else text
    return find_table(path, text, lambda cells: has_names(cells, needed)) or CsvTable(path, [])


def read_log(path: Path) -> str:
    """Read a file that may end in the zeros that a power cut leaves."""
    return read_text(path).rstrip("\0\x1a")


def find_table(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> CsvTable | None:
    """Return the table under the first row that ``is_header`` accepts, with any delimiter."""
    lines = list(islice(_LINE.finditer(text), _MOST_TITLE_LINES))
    for first, delimiter in product(range(len(lines)), DELIMITERS):
        rest = (line[0] for line in lines[first:])  # a quoted name may hold a line break
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            if is_header(names := [name.strip() for name in next(reader)]):
                while not names[-1]:
                    names.pop()
                return CsvTable(
                    path, names, delimiter, text, lines[first + reader.line_num - 1].end()
                )
    return None


def has_names(cells: list[str], needed: Collection[str]) -> bool:
    """Return whether a row has two cells or more, and these names among them in any case."""
    return sum(map(bool, cells)) > 1 and set(needed) <= set(map(str.lower, cells))


def escaped(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescaped(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")


def _respelled(cell: str, mark: str) -> str:
    if not _NUMBERS[mark].fullmatch(plain := _plain(cell)):
        return cell.strip()
    return re.sub(rf"[^-+\deE{mark}]", "", plain).replace(mark, ".")
