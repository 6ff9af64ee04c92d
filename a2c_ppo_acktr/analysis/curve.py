"""The learning curve that every run ends with."""

import warnings
from pathlib import Path

import numpy as np

from a2c_ppo_acktr.config.sections import RECENT_EPISODES

_MOST_POINTS = 5000
_BLUE = "#0072B2"


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of each value and those before it, up to ``window`` in all."""
    sums = np.cumsum(values)
    sums[window:] = sums[window:] - sums[:-window]
    return sums / np.minimum(np.arange(1, len(values) + 1), window)


def draw_learning_curve(monitor: Path, picture: Path, title: str) -> None:
    """Draw the episodes of a Monitor file that this package wrote."""
    from matplotlib.figure import Figure  # slow to import, and not needed until the end
    from matplotlib.ticker import EngFormatter

    with warnings.catch_warnings(action="ignore"):  # a short run may have no episode
        returns, lengths = (
            np.loadtxt(monitor, delimiter=",", skiprows=2, usecols=(0, 1)).reshape(-1, 2).T
        )
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    if len(returns):
        steps = np.cumsum(lengths)
        shown = np.unique(np.linspace(0, len(returns) - 1, _MOST_POINTS).astype(int))
        means = trailing_mean(returns, RECENT_EPISODES)
        axes.scatter(
            steps[shown], returns[shown], s=6, color=_BLUE, alpha=0.25, lw=0, label="episode"
        )
        axes.plot(
            steps[shown], means[shown], color=_BLUE, label=f"mean of the last {RECENT_EPISODES}"
        )
        axes.legend(frameon=False, loc="best")
    else:
        axes.text(0.5, 0.5, "No episode has ended yet", ha="center", transform=axes.transAxes)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="environment steps", ylabel="return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(picture)
