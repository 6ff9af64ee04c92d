"""The learning curve that every run ends with."""

from pathlib import Path

import numpy as np

from a2c_ppo_acktr.analysis.monitors import read_monitor_table
from a2c_ppo_acktr.config.sections import RECENT_EPISODES
from a2c_ppo_acktr.core.files import WRITER

_MOST_POINTS = 5000
_BLUE = "#0072B2"


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Return the mean of each value and those before it, up to ``window`` values in all."""
    # A window is the end of one block and the start of the next. Differences of a running total
    # would carry the rounding of one huge value into every later window.
    count = len(values)
    window = max(min(window, count), 1)
    blocks = np.pad(np.asarray(values, float), (0, -count % window)).reshape(-1, window)
    sums = blocks.cumsum(1)
    sums[1:, :-1] += blocks[:-1, :0:-1].cumsum(1)[:, ::-1]
    return np.asarray(sums.ravel()[:count] / np.minimum(np.arange(1, count + 1), window))


def draw_learning_curve(monitor: Path, picture: Path, title: str) -> None:
    """Draw the episodes of a Monitor file that this package wrote."""
    from matplotlib.figure import Figure  # slow to import, and not needed until the end
    from matplotlib.ticker import EngFormatter

    from a2c_ppo_acktr.analysis.fonts import fallback_fonts

    _, table = read_monitor_table(monitor)
    returns, lengths = table.numbers("r"), table.numbers("l")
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
    with fallback_fonts(figure):
        figure.savefig(picture, metadata={"Software": WRITER})
