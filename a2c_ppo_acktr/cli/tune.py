"""``a2c-ppo tune``."""

from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from a2c_ppo_acktr.cli.bench_run import add_place_arguments
from a2c_ppo_acktr.cli.flags import Parser, count
from a2c_ppo_acktr.core.errors import UsageError, missing_extra


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("suite", type=Path, metavar="SUITE.toml", help="a suite with a [search] table")
    add(
        "--trials", type=count, default=50, metavar="N", help="settings to try in all (default: 50)"
    )
    add_place_arguments(parser)
    add(
        "--metric",
        default="training",
        metavar="NAME",
        help="training (the default), evaluation, an info, or a column of progress.csv; "
        "NAME:min if less is better",
    )
    add(
        "--prune-at",
        nargs="*",
        type=float,
        default=[0.25, 0.5],
        metavar="SHARE",
        help="shares of the budget where trials below the median stop; give none for no pruning "
        "(default: 0.25 0.5)",
    )
    add("--finalists", type=count, default=3, metavar="N", help="run on fresh seeds (default: 3)")
    add("--final-seeds", type=count, metavar="N", help="(default: as many as seeds, at least 3)")
    add("--seed", type=int, default=0, metavar="N", help="of the choice of settings (default: 0)")


def run(arguments: Namespace) -> int:
    if not all(0 < share < 1 for share in arguments.prune_at):
        raise UsageError(
            "--prune-at takes shares of the budget, above 0 and below 1, such as 0.25."
        )
    if arguments.seed < 0:
        raise UsageError(f"--seed must be at least 0, not {arguments.seed}.")
    if not (find_spec("optuna") and find_spec("sklearn")):
        raise missing_extra("tune", "tune")
    from a2c_ppo_acktr.experiments.search import SearchPlan
    from a2c_ppo_acktr.experiments.suite_file import read_suite_file
    from a2c_ppo_acktr.experiments.tuning import tune

    out = (arguments.out or Path("runs", arguments.suite.stem)).expanduser()
    file = read_suite_file(arguments.suite, out)
    plan = SearchPlan(file, arguments.metric, sorted(set(arguments.prune_at)), arguments.seed)
    sizes = (arguments.trials, arguments.finalists, arguments.final_seeds)
    how = (arguments.jobs, arguments.ray, arguments.same_code)
    print(tune(plan, arguments.suite, out, *sizes, *how), end="")
    return 0
