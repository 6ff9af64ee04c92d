"""``a2c-ppo report``."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from a2c_ppo_acktr.cli.flags import Parser
from a2c_ppo_acktr.core.errors import UsageError, warn

if TYPE_CHECKING:
    from a2c_ppo_acktr.analysis.groups import Group
    from a2c_ppo_acktr.analysis.scores import Reference
    from a2c_ppo_acktr.analysis.selection import Renaming


def add_arguments(parser: Parser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--format", choices=["text", "markdown", "latex", "csv", "json"], help="(default: text)")
    add("--json", action="store_true", help="the same as --format json")
    add(
        "--table",
        choices=["scores", "wide", "overall", "improvement", "profile"],
        help="only this one (default: all that apply; as CSV or JSON, scores)",
    )
    add(
        "--statistic",
        choices=["mean", "iqm"],
        help="in the wide table: the mean and deviation (the default), or the IQM and its interval",
    )


def add_run_arguments(parser: Parser) -> None:
    """Add the arguments that ``report`` shares with ``plot``."""
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="runs or Monitor files, in it or under it")
    add("--labels", nargs="+", metavar="NAME", help="a name for each DIR's runs")
    add(
        "--series",
        nargs="+",
        metavar="LABEL",
        help="only these groups, in this order; * is any text",
    )
    add("--environments", nargs="+", metavar="ID", help="only these, in this order; * is any text")
    add(
        "--rename",
        nargs=2,
        action="append",
        metavar=("OLD", "NEW"),
        help="a group, an environment or a plotted quantity; may be repeated",
    )
    add("--same-code", action="store_true", help="pool runs although your code differs")
    add(
        "--metric",
        metavar="NAME",
        help="a run's score: training (the default), evaluation, an info, or a column of "
        "progress.csv; NAME:min if less is better",
    )
    add(
        "--reference",
        type=Path,
        metavar="F.csv",
        help="rows of env_name,low,high: the scores that are normalised to 0 and 1",
    )


def chosen_groups(arguments: Namespace) -> tuple[list["Group"], "Renaming"]:
    from a2c_ppo_acktr.analysis.groups import group_runs
    from a2c_ppo_acktr.analysis.runs import find_runs
    from a2c_ppo_acktr.analysis.selection import Renaming, select

    names = Renaming(arguments.rename or ())
    groups = group_runs(find_runs(arguments.folders, arguments.labels), arguments.same_code)
    return select(groups, arguments.series, arguments.environments, names), names


def chosen_reference(arguments: Namespace, names: "Renaming") -> "Reference | None":
    from a2c_ppo_acktr.analysis.scores import read_reference

    if not arguments.reference:
        return None
    rows = read_reference(arguments.reference, arguments.metric or "training")
    return {names(env_name): ends for env_name, ends in rows.items()}


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.analysis.formats import render
    from a2c_ppo_acktr.analysis.report import build_report
    from a2c_ppo_acktr.analysis.scores import require_metric

    style = arguments.format or ("json" if arguments.json else "text")
    if arguments.json and style != "json":
        raise UsageError(f"--json contradicts --format {style}. Drop one.")
    is_data = style in ("csv", "json")
    metric, table = arguments.metric or "training", arguments.table
    if arguments.statistic and table != "wide":
        raise UsageError("--statistic needs --table wide. The other tables show both.")
    if arguments.reference and (
        table in ("scores", "wide", "improvement") or (is_data and not table)
    ):
        warn("--reference has no effect without --table overall or --table profile.")
    groups, names = chosen_groups(arguments)
    names.require_used()
    require_metric([run for group in groups for run in group.runs], metric)
    reference = chosen_reference(arguments, names)
    shown = table or ("scores" if is_data else None)
    report = build_report(groups, metric, shown, reference, arguments.statistic or "mean")
    if not report.sections[0].rows:
        needed = {"improvement": "two groups on one environment", "wide": "a run with a score"}
        every = "an environment in which every group has a score"
        raise UsageError(f"--table {table} needs {needed.get(table, every)}.")
    for note in report.notes if is_data else ():
        warn(note)
    print(render(report, style), end="")
    return 0
