"""Learning curves and performance profiles, as PNG, SVG or PDF."""

import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from a2c_ppo_acktr.analysis import bootstrap
from a2c_ppo_acktr.analysis.formats import one_line
from a2c_ppo_acktr.analysis.groups import Group, natural
from a2c_ppo_acktr.analysis.scores import Methods
from a2c_ppo_acktr.analysis.series import Curve, expand_columns, group_curve
from a2c_ppo_acktr.core.errors import UsageError

# Okabe and Ito's colours, less the yellow. Dashes repeat what they say, for print in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)))
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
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
_PANEL_INCHES = (3.2, 2.5)
_LONE_PANEL_INCHES = (4.8, 3.2)
_MOST_ACROSS = 4
_LETTERS_PER_INCH = 13
_X_LABELS = {"steps": "environment steps", "episodes": "episodes", "time": "wall time (s)"}


def draw_curves(
    groups: Sequence[Group],
    x: str = "steps",
    ys: Sequence[str] = ("return",),
    window: int | None = None,
    title: str | None = None,
) -> Figure:
    """A panel per environment and quantity; ``red/entropy`` and ``blue/entropy`` share one."""
    columns = expand_columns(groups, ys)
    quantities = [column.rpartition("/")[2] for column in columns]
    many_methods = len({group.label for group in groups}) > 1
    panels: dict[tuple[str, str], dict[str, Curve]] = {}
    for column, quantity in zip(columns, quantities, strict=True):
        is_shared = quantities.count(quantity) > 1
        for group in groups:
            label = group.label
            if is_shared:
                owner = column.rpartition("/")[0] or "all"
                label = f"{label}: {owner}" if many_methods else owner
            if curve := group_curve(group, x, column, window):
                key = (group.env_name, quantity if is_shared else column)
                panels.setdefault(key, {})[label] = curve
    if not panels:
        raise UsageError(f"No run has a value of {' or '.join(columns)} to draw yet.")
    styles = _styles([label for curves in panels.values() for label in curves])
    with _paper():
        figure, grid = _new_figure(len(panels), len({env_name for env_name, _ in panels}))
        for axes, ((env_name, quantity), curves) in zip(grid, panels.items(), strict=True):
            for label, curve in curves.items():
                _draw_curve(axes, curve, styles[label])
            axes.set_title(_wrapped(env_name, 36))
            axes.set(xlabel=_X_LABELS[x], ylabel=_wrapped(quantity, 30), xlim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            if x != "time":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        counts = {
            label: {curves[label].runs for curves in panels.values() if label in curves}
            for label in styles
        }
        _finish(figure, {f"{k} ({_count(counts[k])})": v for k, v in styles.items()}, title)
    return figure


def draw_profile(scaled: Methods, title: str | None = None) -> Figure:
    if not scaled:
        raise UsageError("--profile needs an environment in which every group has a score.")
    pooled = np.concatenate([scores for envs in scaled.values() for scores in envs.values()])
    low, high = min(pooled.min(), 0), max(pooled.max(), 1)
    margin = 0.02 * (high - low)
    thresholds = np.unique([low - margin, *pooled, high + margin])  # the steps, exactly
    share, styles = partial(bootstrap.profile, thresholds=thresholds), _styles(list(scaled))
    with _paper():
        figure, (axes,) = _new_figure(1, 1)
        for label, envs in scaled.items():
            strata, style = list(envs.values()), styles[label]
            axes.step(thresholds, share(strata), where="post", **style)
            if (band := bootstrap.interval(share, strata)) is not None:
                axes.fill_between(thresholds, band[0], band[1], step="post", **_band_style(style))
        axes.set(xlabel="normalised score", ylabel="share of runs above it", ylim=(-0.02, 1.02))
        axes.margins(x=0)
        _finish(figure, styles, title)
    return figure


def picture(figure: Figure, suffix: str) -> bytes:
    """The same figure gives the same bytes."""
    kind, data = suffix.lower().lstrip("."), io.BytesIO()
    with _paper():
        figure.savefig(data, format=kind, dpi=200, metadata=_UNDATED[kind], bbox_inches="tight")
    return data.getvalue()


@contextmanager
def _paper() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]):  # whatever matplotlibrc says
        yield


def _styles(labels: Sequence[str]) -> dict[str, dict[str, Any]]:
    return {
        label: {"color": _COLOURS[i % len(_COLOURS)], "linestyle": _DASHES[i % len(_DASHES)]}
        for i, label in enumerate(sorted(set(labels), key=natural))
    }


def _band_style(style: dict[str, Any]) -> dict[str, Any]:
    return {"color": style["color"], "alpha": 0.18, "linewidth": 0}


def _new_figure(panels: int, environments: int) -> tuple[Figure, list[Axes]]:
    across = math.ceil(panels / math.ceil(panels / _MOST_ACROSS))
    if 1 < environments <= _MOST_ACROSS:  # then each keeps its column
        across = environments
    down = math.ceil(panels / across)
    width, height = _PANEL_INCHES if panels > 1 else _LONE_PANEL_INCHES
    figure = Figure(figsize=(width * across, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(panels)]


def _draw_curve(axes: Axes, curve: Curve, style: dict[str, Any]) -> None:
    thin = style | {"linewidth": 0.6, "alpha": 0.7}
    for line, look in [(curve.mean, style), *((each, thin) for each in curve.rest)]:
        axes.plot(*line, marker="o" if len(line.x) == 1 else "", markersize=3, **look)
    if curve.band is not None:
        axes.fill_between(curve.mean.x, *curve.band, **_band_style(style))


def _finish(figure: Figure, styles: dict[str, dict[str, Any]], title: str | None) -> None:
    """The legend goes under the panels, where it hides nothing, and the figure grows to hold it."""
    width, height = figure.get_size_inches()
    letters = int(width * _LETTERS_PER_INCH)
    labels = [_wrapped(label, letters - 8) for label in styles]
    across = max(1, min(len(labels), letters // (max(map(len, labels)) + 8)))
    handles = [Line2D([], [], **style) for style in styles.values()]
    legend = figure.legend(
        handles,
        ["x"] * len(labels),  # it would hide a label that starts with an underscore
        loc="outside lower center",
        ncols=across,
        frameon=False,
        handlelength=2.8,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / across)
    figure.set_size_inches(width, height + 0.19 * lines + 0.25 * bool(title))
    if title:
        figure.suptitle(_wrapped(title, letters))


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(one_line(text), width)


def _count(runs: set[int]) -> str:
    span = f"{min(runs)} to {max(runs)}" if len(runs) > 1 else str(max(runs))
    return "1 run" if span == "1" else f"{span} runs"
