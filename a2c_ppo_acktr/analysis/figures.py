"""Learning curves and performance profiles."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from a2c_ppo_acktr.analysis import bootstrap
from a2c_ppo_acktr.analysis.groups import Group, labels_in_order
from a2c_ppo_acktr.analysis.scores import Methods
from a2c_ppo_acktr.analysis.series import Curve, expand_columns, group_curve
from a2c_ppo_acktr.analysis.style import PLAIN, Look, Page, line_styles
from a2c_ppo_acktr.core.errors import UsageError

_X_LABELS = {"steps": "environment steps", "episodes": "episodes", "time": "wall time (s)"}
_OWNERS = {"": "all", "info": "training", "eval": "evaluation"}


def draw_curves(
    groups: Sequence[Group],
    x: str = "steps",
    ys: Sequence[str] = ("return",),
    window: int | None = None,
    look: Look = PLAIN,
) -> Figure:
    """Draw a panel per environment and quantity. ``red/entropy`` and ``blue/entropy`` share one."""
    columns = expand_columns(groups, ys)
    quantities = [column.rpartition("/")[2] for column in columns]
    methods = labels_in_order(groups)
    panels: dict[tuple[str, str], dict[str, Curve]] = {}
    places: dict[str, int] = {}
    for column, quantity in zip(columns, quantities, strict=True):
        is_shared = quantities.count(quantity) > 1
        for group in groups:
            label = group.label
            if is_shared:
                owner = column.rpartition("/")[0]
                owner = look.names(_OWNERS.get(owner, owner))
                label = f"{label}: {owner}" if len(methods) > 1 else owner
            if curve := group_curve(group, x, column, window):
                key = (group.env_name, quantity if is_shared else column.removeprefix("info/"))
                panels.setdefault(key, {})[label] = curve
                places[label] = methods.index(group.label)
    if not panels:
        raise UsageError(f"No run has a value of {' or '.join(columns)} to draw yet.")
    styles = line_styles(sorted(places, key=places.__getitem__))
    with Page(look, len(panels), len({env_name for env_name, _ in panels})) as page:
        for axes, ((env_name, quantity), curves) in zip(page.axes, panels.items(), strict=True):
            for label, curve in curves.items():
                _draw_curve(axes, curve, styles[label])
            axes.set_xlim(0, None)
            page.describe(axes, env_name, _X_LABELS[x], look.names(quantity))
            axes.xaxis.set_major_locator(MaxNLocator(page.ticks, steps=[1, 2, 2.5, 5, 10]))
            if x != "time":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        counts = {
            label: {curves[label].runs for curves in panels.values() if label in curves}
            for label in styles
        }
        counted = {f"{k} ({_count(counts[k])})": v for k, v in styles.items()}
        page.finish(counted if look.run_counts else styles)
    return page.figure


def draw_profile(scaled: Methods, look: Look = PLAIN) -> Figure:
    if not scaled:
        raise UsageError("--profile needs an environment in which every group has a score.")
    pooled = np.concatenate([scores for envs in scaled.values() for scores in envs.values()])
    low, high = min(pooled.min(), 0), max(pooled.max(), 1)
    margin = 0.02 * (high - low)
    thresholds = np.unique([low - margin, *pooled, high + margin])  # the steps, exactly
    share, styles = partial(bootstrap.profile, thresholds=thresholds), line_styles(list(scaled))
    with Page(look) as page:
        (axes,) = page.axes
        for label, envs in scaled.items():
            strata, style = list(envs.values()), styles[label]
            axes.step(thresholds, share(strata), where="post", **style)
            if (band := bootstrap.interval(share, strata)) is not None:
                axes.fill_between(thresholds, band[0], band[1], step="post", **_band_style(style))
        axes.set_ylim(-0.02, 1.02)
        axes.margins(x=0)
        page.describe(axes, "", "normalised score", "share of runs above it")
        page.finish(styles)
    return page.figure


def _band_style(style: dict[str, Any]) -> dict[str, Any]:
    return {"color": style["color"], "alpha": 0.18, "linewidth": 0}


def _draw_curve(axes: Axes, curve: Curve, style: dict[str, Any]) -> None:
    thin = style | {"linewidth": 0.6, "alpha": 0.7}
    for line, look in [(curve.mean, style), *((each, thin) for each in curve.rest)]:
        axes.plot(*line, marker="o" if len(line.x) == 1 else "", markersize=3, **look)
    if curve.band is not None:
        axes.fill_between(curve.mean.x, *curve.band, **_band_style(style))


def _count(runs: set[int]) -> str:
    span = f"{min(runs)} to {max(runs)}" if len(runs) > 1 else str(max(runs))
    return "1 run" if span == "1" else f"{span} runs"
