"""``a2c-ppo bench run``."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from a2c_ppo_acktr.cli.flags import Parser, count
from a2c_ppo_acktr.core.errors import UsageError, eprint

if TYPE_CHECKING:
    from a2c_ppo_acktr.experiments.grid import Cell


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("suite", type=Path, metavar="SUITE.toml", help="environments, settings and seeds")
    add_place_arguments(parser)
    add("--environments", nargs="+", metavar="ID", help="run only these of the suite's")
    add("--variants", nargs="+", metavar="NAME", help="run only these of the suite's")
    add("--seeds", nargs="+", metavar="N", help="run only these of the suite's")
    add("--overwrite", action="store_true", help="replace the runs whose settings or code changed")


def add_place_arguments(parser: Parser) -> None:
    """Add the arguments that ``bench run`` shares with ``tune``."""
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="for runs and results (default: runs/SUITE)")
    add("--jobs", type=count, metavar="N", help="runs at a time (default: one per core)")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster: HOST:PORT or auto")
    add("--same-code", action="store_true", help="your edits change no result, so keep the runs")


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.experiments.grid import read_suite
    from a2c_ppo_acktr.experiments.runner import run_suite

    out = (arguments.out or Path("runs", arguments.suite.stem)).expanduser()
    suite = read_suite(arguments.suite, out)
    chosen = _chosen(suite.cells, arguments)
    report, failed = run_suite(
        suite, chosen, arguments.jobs, arguments.ray, arguments.overwrite, arguments.same_code
    )
    print(report, end="")
    if failed:
        eprint(f"error: {failed} run(s) failed. The same command tries them again.")
    return 1 if failed else 0


def _chosen(cells: list["Cell"], arguments: Namespace) -> list["Cell"]:
    keys = [(cell.config.env_name, cell.variant, str(cell.config.seed)) for cell in cells]
    chosen = set(keys)
    for index, name in enumerate(("environments", "variants", "seeds")):
        known = dict.fromkeys(key[index] for key in keys)
        wanted = getattr(arguments, name) or known
        if unknown := [value for value in wanted if value not in known]:
            raise UsageError(
                f"--{name}: the suite has no {unknown[0]!r}, only {', '.join(map(repr, known))}."
            )
        chosen = {key for key in chosen if key[index] in wanted}
    return [cell for cell, key in zip(cells, keys, strict=True) if key in chosen]
