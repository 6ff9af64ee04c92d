"""``a2c-ppo resume``."""

from argparse import Namespace

from a2c_ppo_acktr.cli.flags import Parser, add_settings, given_settings
from a2c_ppo_acktr.cli.train import print_summary


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN [--num-env-steps N] [FLAGS]"
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run folder; its settings apply, and a flag that would break it is refused",
    )
    add_settings(parser, defaults=False)


def run(arguments: Namespace) -> int:
    from a2c_ppo_acktr.training.run import resume

    print_summary(resume(arguments.run, **given_settings(arguments)))
    return 0
