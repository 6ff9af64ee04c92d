"""``a2c-ppo import``."""

from argparse import Namespace

from a2c_ppo_acktr.cli.flags import Parser, add_settings, given_settings
from a2c_ppo_acktr.core.errors import UsageError


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s FILE --env-name ID [--vec-normalize F.pkl] [--log-dir RUN] [FLAGS]"
    parser.add_argument(
        "file",
        metavar="FILE",
        help="the .zip of Stable-Baselines3's PPO or A2C, "
        "or a .pt of ikostrikov/pytorch-a2c-ppo-acktr-gail",
    )
    parser.add_argument(
        "--vec-normalize",
        metavar="F.pkl",
        help="the statistics that go with a .zip, or none",
    )
    names = ("env_name", "env_kwargs", "wrapper", "frame_stack", "log_dir", "overwrite")
    add_settings(parser, names, defaults=False)


def run(arguments: Namespace) -> int:
    settings = given_settings(arguments)
    if "env_name" not in settings:
        raise UsageError("Give --env-name: these files do not record their environment.")
    from a2c_ppo_acktr.compat.importing import import_policy

    folder = import_policy(arguments.file, settings, arguments.vec_normalize)
    print(f"Run: {folder.path}\nTo score it: a2c-ppo eval {folder.path}")
    return 0
