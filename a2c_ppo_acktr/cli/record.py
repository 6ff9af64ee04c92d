"""``a2c-ppo record``."""

from argparse import Namespace

from a2c_ppo_acktr.cli import evaluate
from a2c_ppo_acktr.cli.flags import Parser


def add_arguments(parser: Parser) -> None:
    evaluate.add_playing_arguments(parser)
    parser.add_argument("--out", required=True, metavar="F.pt", help="the file to write")


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.deploy.record import record

    results = record(arguments.run, arguments.out, arguments.best, evaluate.settings(arguments))
    evaluate.print_results(results, arguments.json)
    if not arguments.json:
        print(f"Wrote {sum(results['lengths']):,} steps to {arguments.out}")
    return 0
