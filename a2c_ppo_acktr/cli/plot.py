"""``a2c-ppo plot``."""

from argparse import Namespace

from a2c_ppo_acktr.cli.flags import Parser, count
from a2c_ppo_acktr.cli.report import add_run_arguments
from a2c_ppo_acktr.config.sections import RECENT_EPISODES
from a2c_ppo_acktr.core.errors import UsageError, warn


def add_arguments(parser: Parser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add(
        "--out", default="curves.png", metavar="F", help=".png, .svg or .pdf (default: %(default)s)"
    )
    add("--x", choices=["steps", "episodes", "time"], help="(default: steps)")
    add("--y", nargs="+", metavar="NAME", help="return (the default), length, or progress columns")
    add(
        "--window",
        type=count,
        metavar="N",
        help=f"average the last N episodes (default: {RECENT_EPISODES}) or rows (default: 1)",
    )
    add("--title", metavar="TEXT", help="above the panels")
    add("--profile", action="store_true", help="draw the performance profile of --metric instead")


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.analysis import scores
    from a2c_ppo_acktr.analysis.groups import group_runs
    from a2c_ppo_acktr.analysis.runs import find_runs
    from a2c_ppo_acktr.runs.outputs import output_path, replacing

    for name in ("x", "y", "window") if arguments.profile else ("metric", "reference"):
        if getattr(arguments, name):
            why = "does not go with --profile" if arguments.profile else "needs --profile; see --y"
            raise UsageError(f"--{name} {why}.")
    out = output_path(arguments.out, "--out", (".png", ".svg", ".pdf"))
    groups = group_runs(find_runs(arguments.folders, arguments.labels))
    from a2c_ppo_acktr.analysis.figures import draw_curves, draw_profile, picture

    if arguments.profile:
        metric = arguments.metric or "training"
        scores.require_metric(groups, metric)
        reference = arguments.reference and scores.read_reference(arguments.reference)
        scored = scores.score_groups(groups, metric)
        notes = scores.caveats(scored)
        scaled = scores.normalised(scores.by_method(scored), reference)
        figure = draw_profile(scaled, arguments.title)
    else:
        notes = scores.failures(groups)
        x, ys = arguments.x or "steps", arguments.y or ["return"]
        figure = draw_curves(groups, x, ys, arguments.window, arguments.title)
    for note in notes:
        warn(note)
    with replacing(out) as partial:
        partial.write_bytes(picture(figure, out.suffix))
    print(out)
    return 0
