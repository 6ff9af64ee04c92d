"""``a2c-ppo plot``."""

import math
from argparse import ArgumentTypeError, Namespace
from contextlib import suppress
from functools import partial

from a2c_ppo_acktr.cli.flags import Parser, count
from a2c_ppo_acktr.cli.report import add_run_arguments, chosen_groups, chosen_reference
from a2c_ppo_acktr.config.sections import RECENT_EPISODES
from a2c_ppo_acktr.core.errors import UsageError, warn


def add_arguments(parser: Parser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add(
        "--out", default="curves.png", metavar="F", help=".png, .svg or .pdf (default: %(default)s)"
    )
    add("--x", choices=["steps", "episodes", "time"], help="(default: steps)")
    add(
        "--y",
        nargs="+",
        metavar="NAME",
        help="return (the default), length, infos, or progress columns",
    )
    add(
        "--window",
        type=count,
        metavar="N",
        help=f"average the last N episodes (default: {RECENT_EPISODES}) or rows (default: 1)",
    )
    add("--profile", action="store_true", help="draw the performance profile of --metric instead")
    add = parser.add_argument_group("Look").add_argument
    add("--title", metavar="TEXT", help="above the panels")
    inches, points = partial(_number, low=1, high=50), partial(_number, low=3, high=72)
    add("--size", nargs=2, type=inches, metavar=("W", "H"), help="of the whole figure, in inches")
    add("--columns", type=count, metavar="N", help="panels side by side (default: up to 4)")
    add("--font", metavar="NAME", help="an installed font (default: DejaVu Sans)")
    add("--font-size", type=points, default=9.0, metavar="PT", help="(default: 9)")
    for axis in "xy":
        add(
            f"--{axis}lim", nargs=2, type=_limit, metavar=("LOW", "HIGH"), help="either may be auto"
        )
        add(f"--{axis}label", metavar="TEXT", help=f"of every {axis} axis")
    add("--no-run-counts", action="store_true", help="leave them out of the legend")


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.analysis import scores
    from a2c_ppo_acktr.runs.outputs import named_output

    for name in ("x", "y", "window") if arguments.profile else ("metric", "reference"):
        if getattr(arguments, name):
            why = "does not go with --profile" if arguments.profile else "needs --profile; see --y"
            raise UsageError(f"--{name} {why}.")
    out = named_output(arguments.out, "--out", (".png", ".svg", ".pdf"), "plot")
    for name in ("xlim", "ylim"):
        low, high = getattr(arguments, name) or (None, None)
        if low is not None and high is not None and low >= high:
            raise UsageError(f"--{name} {low:g} {high:g}: give the lower limit first.")
    groups, names = chosen_groups(arguments)
    from a2c_ppo_acktr.analysis.figures import draw_curves, draw_profile
    from a2c_ppo_acktr.analysis.style import Look, picture

    given = {name: value for name, value in vars(arguments).items() if name in Look._fields}
    look = Look(**given, run_counts=not arguments.no_run_counts, names=names)
    if arguments.profile:
        metric = arguments.metric or "training"
        scores.require_metric([run for group in groups for run in group.runs], metric)
        reference = chosen_reference(arguments, names)
        scored = scores.score_groups(groups, metric)
        notes = scores.caveats(scored)
        scaled = scores.normalised(scores.by_method(scored), reference)
        figure = draw_profile(scaled, look)
    else:
        notes = scores.failures(groups)
        x, ys = arguments.x or "steps", arguments.y or ["return"]
        figure = draw_curves(groups, x, ys, arguments.window, look)
    names.require_used()
    for note in notes:
        warn(note)
    out.write(picture(figure, out.path.suffix, look))
    print(out.path)
    return 0


def _number(text: str, low: float, high: float) -> float:
    with suppress(ValueError):
        if low <= float(text) <= high:
            return float(text)
    raise ArgumentTypeError(f"must be a number from {low} to {high}, not {text!r}")


def _limit(text: str) -> float | None:
    with suppress(ValueError):
        if text == "auto" or math.isfinite(float(text)):
            return None if text == "auto" else float(text)
    raise ArgumentTypeError(f"must be a number such as 5e5, or auto, not {text!r}")
