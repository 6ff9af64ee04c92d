"""``a2c-ppo report``."""

from argparse import Namespace
from pathlib import Path

from a2c_ppo_acktr.cli.flags import Parser
from a2c_ppo_acktr.core.errors import UsageError, warn


def add_arguments(parser: Parser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--format", choices=["text", "markdown", "latex", "csv", "json"], help="(default: text)")
    add("--json", action="store_true", help="the same as --format json")
    add(
        "--table",
        choices=["scores", "overall", "improvement", "profile"],
        help="only this one (default: all that apply; as CSV or JSON, scores)",
    )


def add_run_arguments(parser: Parser) -> None:
    """Those that ``plot`` has too."""
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="runs or Monitor files, in it or under it")
    add("--labels", nargs="+", metavar="NAME", help="a name for each DIR's runs")
    add(
        "--metric",
        metavar="NAME",
        help="a run's score: training (the default), evaluation, or a column of progress.csv",
    )
    add(
        "--reference",
        type=Path,
        metavar="F.csv",
        help="rows of env_name,low,high: the scores that are normalised to 0 and 1",
    )


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.analysis.formats import render
    from a2c_ppo_acktr.analysis.groups import group_runs
    from a2c_ppo_acktr.analysis.report import build_report
    from a2c_ppo_acktr.analysis.runs import find_runs
    from a2c_ppo_acktr.analysis.scores import read_reference, require_metric

    style = arguments.format or ("json" if arguments.json else "text")
    if arguments.json and style != "json":
        raise UsageError(f"--json contradicts --format {style}. Drop one.")
    is_data = style in ("csv", "json")
    metric, table = arguments.metric or "training", arguments.table
    reference = arguments.reference and read_reference(arguments.reference)
    groups = group_runs(find_runs(arguments.folders, arguments.labels))
    require_metric(groups, metric)
    report = build_report(groups, metric, table or ("scores" if is_data else None), reference)
    if not report.sections[0].rows:
        needed = "two groups on one environment" if table == "improvement" else "an environment"
        every = "" if table == "improvement" else " in which every group has a score"
        raise UsageError(f"--table {table} needs {needed}{every}.")
    for note in report.notes if is_data else ():
        warn(note)
    print(render(report, style), end="")
    return 0
