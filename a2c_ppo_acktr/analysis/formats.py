"""Writes a report for a terminal, Markdown, LaTeX, CSV or JSON. Names stay plain text in all."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len

from a2c_ppo_acktr.analysis.csv_reader import escaped
from a2c_ppo_acktr.analysis.report import Column, Report, Row, Section

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # or \\ takes them for its own
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
)
_BEYOND_PDFLATEX = r"[^\0-\u017f\u2010-\u2026]"


class _Markup(NamedTuple):
    text: Callable[[str], str]
    number: str = "{}"
    best: str = "*{}"
    thousands: str = ","
    plus_minus: str = "+/-"


def render(report: Report, style: str) -> str:
    """Return a report as text in this style. CSV and JSON hold the first table, and no notes."""
    if style == "json":
        return json.dumps(report.sections[0].rows, indent=2) + "\n"
    if style == "csv":
        return to_csv(report.sections[0].rows)
    table, note = {
        "text": (_text, lambda text: f"Note: {one_line(text)}"),
        "markdown": (_markdown, lambda text: f"- {_markdown_text(text)}"),
        "latex": (_latex, lambda text: f"% {one_line(text)}"),
    }[style]
    blocks, notes = list(map(table, report.sections)), list(report.notes)
    if style == "text" and any(row.get("best") for s in report.sections for row in s.rows):
        notes.insert(0, "* marks the best of each row.")
    if style == "latex" and re.search(_BEYOND_PDFLATEX, "".join(blocks)):
        notes.append(
            "pdflatex lacks some of these letters. Use XeLaTeX or LuaLaTeX, with a font for them."
        )
    blocks.append("\n".join(map(note, notes)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_csv(rows: Sequence[Row]) -> str:
    def cell(value: Any) -> Any:
        return escaped(value) if isinstance(value, str) else value

    keys = [key for row in rows[:1] for key in row if not isinstance(row[key], list | dict)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([map(cell, keys), *([cell(row[key]) for key in keys] for row in rows)])
    return text.getvalue()


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _text(section: Section) -> str:
    rows = _cells(section, _Markup(one_line))
    widths = [max(map(cell_len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])

    def pad(cell: str, width: int, column: Column) -> str:
        space = " " * (width - cell_len(cell))
        return cell + space if column.is_text else space + cell

    lines = ("  ".join(map(pad, row, widths, section.columns)).rstrip() for row in rows)
    return "\n".join([one_line(section.title), "", *lines])


def _markdown(section: Section) -> str:
    rows = _cells(section, _Markup(_markdown_text, best="**{}**", plus_minus="±"))
    rows[0] = [
        cell if c.is_series else c.heading for cell, c in zip(rows[0], section.columns, strict=True)
    ]
    rows.insert(1, ["---" if column.is_text else "---:" for column in section.columns])
    lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([f"**{_markdown_text(section.title)}**", "", *lines])


def _markdown_text(text: str) -> str:
    # An underscore inside a word means nothing to Markdown, and settings are full of them.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))


def _latex(section: Section) -> str:
    def text(name: str) -> str:
        return re.sub("-(?=-)", "-{}", one_line(name).translate(_LATEX))

    markup = _Markup(text, "${}$", r"$\mathbf{{{}}}$", "{,}", r"$\pm$")
    heading, *rows = (" & ".join(row) + r" \\" for row in _cells(section, markup))
    alignment = "".join("l" if column.is_text else "r" for column in section.columns)
    top = [f"% {one_line(section.title)}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    return "\n".join([*top, heading, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def _cells(section: Section, markup: _Markup) -> list[list[str]]:
    def cell(column: Column, row: Row) -> str:
        values = [row[key] for key in column.keys if row[key] is not None]
        if not values:
            return "-"
        if column.is_text:
            return markup.text(values[0])
        fellows = [c for c in section.columns if c.is_series] if column.is_series else [column]
        largest = max(abs(row[key] or 0) for each in fellows for key in each.keys)
        digits = [_digits(value, largest).replace(",", markup.thousands) for value in values]
        is_best = column.is_series and column.heading in row["best"]
        first = (markup.best if is_best else markup.number).format(digits[0])
        rest = [markup.number.format(each) for each in digits[1:]]
        if len(rest) == 1:
            return f"{first} {markup.plus_minus} {rest[0]}"
        return f"{first} [{', '.join(rest)}]" if rest else first

    heading = [markup.text(column.heading) for column in section.columns]
    return [heading, *([cell(column, row) for column in section.columns] for row in section.rows)]


def _digits(value: float, largest: float) -> str:
    """Format a number with the decimals that give the largest beside it about four digits."""
    if isinstance(value, int):
        return f"{value:,}"
    exponent = math.floor(math.log10(largest)) if largest else 0
    decimals = max(3 - exponent, 0) if exponent >= 2 else max(2, 1 - exponent)
    return f"{value:z.{decimals}f}"
