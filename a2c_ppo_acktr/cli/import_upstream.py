"""``a2c-ppo import``."""

from argparse import Namespace

from a2c_ppo_acktr.cli.flags import Parser, add_settings, given_settings
from a2c_ppo_acktr.core.errors import UsageError


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s F.pt --env-name ID [--log-dir RUN] [FLAGS]"
    parser.add_argument(
        "file", metavar="F.pt", help="a checkpoint of ikostrikov/pytorch-a2c-ppo-acktr-gail"
    )
    names = ("env_name", "env_kwargs", "wrapper", "log_dir", "overwrite")
    add_settings(parser, names, defaults=False)


def run(arguments: Namespace) -> int:
    settings = given_settings(arguments)
    if "env_name" not in settings:
        raise UsageError("Give --env-name: upstream's files do not record their environment.")
    from a2c_ppo_acktr.compat.checkpoint import import_upstream

    folder = import_upstream(arguments.file, settings)
    print(f"Run: {folder.path}\nTo score it: a2c-ppo eval {folder.path}")
    return 0
