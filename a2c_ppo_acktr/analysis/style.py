"""The look of every figure: its size, panels, legend and fonts, and its file."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from rich.cells import cell_len

from a2c_ppo_acktr.analysis.fonts import fallback_fonts, require_font
from a2c_ppo_acktr.analysis.formats import one_line
from a2c_ppo_acktr.core.errors import UsageError

# Okabe and Ito's colours, less the yellow. Dashes repeat what they say, for print in grey.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)))
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.5,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # journals refuse Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "a2c-ppo",
}
_UNDATED = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
_USUAL_POINTS = 9.0  # the font size that the next three are for
_PANEL_INCHES = (3.2, 2.5)
_LONE_PANEL_INCHES = (4.8, 3.2)
_LETTERS_PER_INCH = 13
_MOST_ACROSS = 4

Style = dict[str, Any]


class Look(NamedTuple):
    title: str | None = None
    size: Sequence[float] | None = None  # of the whole figure, in inches
    columns: int | None = None
    font: str | None = None
    font_size: float = _USUAL_POINTS
    xlim: Sequence[float | None] | None = None
    ylim: Sequence[float | None] | None = None
    xlabel: str | None = None
    ylabel: str | None = None
    run_counts: bool = True
    names: Callable[[str], str] = str  # for the quantities


PLAIN = Look()


class Page:
    """A grid of panels. Draw on it within its ``with`` block, where the style holds."""

    def __init__(self, look: Look, panels: int = 1, environments: int = 1) -> None:
        if look.font:
            require_font(look.font)
        across = math.ceil(panels / math.ceil(panels / _MOST_ACROSS))
        if 1 < environments <= _MOST_ACROSS:  # then each keeps its column
            across = environments
        self._across = min(look.columns or across, panels)
        self._down = math.ceil(panels / self._across)
        self._look, self._panels, self._style = look, panels, _styled(look)
        self._scale = look.font_size / _USUAL_POINTS
        width, height = _PANEL_INCHES if panels > 1 else _LONE_PANEL_INCHES
        roomy = max(self._scale, 1)
        width, height = look.size or (roomy * width * self._across, roomy * height * self._down)
        self._inches = (width, height)
        self._letters = [inches * _LETTERS_PER_INCH / self._scale for inches in self._inches]
        self.ticks = min(max(int(self._letters[0] / self._across / 8), 2), 5)

    def __enter__(self) -> Self:
        self._style.__enter__()
        self.figure = Figure(figsize=self._inches, layout="constrained")
        grid = (self._down, self._across)
        self.axes = [self.figure.add_subplot(*grid, n + 1) for n in range(self._panels)]
        return self

    def __exit__(self, *error: Any) -> None:
        self._style.__exit__(*error)

    def describe(self, axes: Axes, title: str, xlabel: str, ylabel: str) -> None:
        """Set a panel's title, labels and limits. The user's own labels replace these."""
        look = self._look
        wide, high = 0.87 * self._letters[0] / self._across, 0.93 * self._letters[1] / self._down
        axes.set_title(_wrapped(title, wide))
        axes.set_xlabel(_wrapped(xlabel if look.xlabel is None else look.xlabel, wide))
        axes.set_ylabel(_wrapped(ylabel if look.ylabel is None else look.ylabel, high))
        for flag, limits, apply in (
            ("--xlim", look.xlim, axes.set_xlim),
            ("--ylim", look.ylim, axes.set_ylim),
        ):
            if limits and (ends := apply(limits[0], limits[1]))[0] > ends[1]:
                raise UsageError(f"{flag} leaves out all of {title or 'the figure'}. Widen it.")

    def finish(self, styles: dict[str, Style]) -> None:
        """Add the title, and put the legend under the panels, where it hides nothing."""
        letters, title = self._letters[0], self._look.title
        labels = [_wrapped(label, letters - 8) for label in styles]
        across = max(1, min(len(labels), int(letters // (max(map(cell_len, labels)) + 8))))
        if sum(cell_len(label) + 8 for label in labels) <= letters:
            across = len(labels)
        legend = self.figure.legend(
            [Line2D([], [], **style) for style in styles.values()],
            ["x"] * len(labels),  # it would hide a label that starts with an underscore
            loc="outside lower center",
            ncols=across,
            frameon=False,
            handlelength=2.8,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)
        if title:
            self.figure.suptitle(_wrapped(title, letters))
        if not self._look.size:
            lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / across)
            more = self._scale * (0.19 * lines + 0.25 * bool(title))
            self.figure.set_size_inches(self._inches[0], self._inches[1] + more)


def picture(figure: Figure, suffix: str, look: Look = PLAIN) -> bytes:
    """Return the figure as a PNG, SVG or PDF file. The same figure gives the same bytes."""
    kind, data = suffix.lower().lstrip("."), io.BytesIO()
    box = None if look.size else "tight"  # which would change a size that was asked for
    with _styled(look), fallback_fonts(figure):
        warnings.filterwarnings("error", "constrained_layout not applied")
        try:
            figure.savefig(data, format=kind, dpi=200, metadata=_UNDATED[kind], bbox_inches=box)
        except UserWarning:
            raise UsageError(
                "The labels leave no room for the panels. Give a larger --size, a smaller "
                "--font-size or shorter names."
            ) from None
    return data.getvalue()


def line_styles(labels: Sequence[str]) -> dict[str, Style]:
    return {
        label: {"color": COLOURS[i % len(COLOURS)], "linestyle": _DASHES[i % len(_DASHES)]}
        for i, label in enumerate(labels)
    }


def _styled(look: Look) -> AbstractContextManager[None]:
    own: Style = {"font.size": look.font_size, "axes.titlesize": look.font_size + 1}
    own |= {"font.family": [look.font, "sans-serif"]} if look.font else {}
    return matplotlib.style.context(["default", _STYLE, own])  # whatever matplotlibrc says


def _wrapped(text: str, letters: float) -> str:
    """Wrap text to this width, counting an East Asian character as two letters."""
    text = one_line(text)
    return textwrap.fill(text, max(int(letters * len(text) / max(cell_len(text), 1)), 6))
