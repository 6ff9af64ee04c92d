"""``a2c-ppo enjoy``."""

import dataclasses
from argparse import Namespace
from pathlib import Path

from a2c_ppo_acktr.cli.evaluate import add_sampling_arguments, add_side_arguments, matchup
from a2c_ppo_acktr.cli.flags import Parser, add_settings, given_settings
from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.core.types import Episode
from a2c_ppo_acktr.deploy.enjoy_options import EnjoyOptions

_FIELDS = dataclasses.fields(EnjoyOptions)
_METAVARS = {"video": "F.mp4|F.gif", "episodes": "N", "max_steps": "N", "fps": "X"}


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run folder, a checkpoint or a policy file; with --env-name, also <save-dir>/<algo>",
    )
    for field in _FIELDS:
        name, text = field.name, field.metadata["help"]
        if name in _METAVARS:
            text += "" if field.default is None else " (default: %(default)s)"
            parser.add_argument(
                flag(name), metavar=_METAVARS[name], default=field.default, help=text
            )
        elif name != "sample":
            parser.add_argument(flag(name), action="store_true", help=text)
    add_sampling_arguments(parser)
    add_settings(parser, ("env_name", "env_kwargs", "wrapper", "seed", "trust"), defaults=False)
    add_side_arguments(parser)


def run(arguments: Namespace) -> int:
    options = EnjoyOptions(**{field.name: getattr(arguments, field.name) for field in _FIELDS})
    from a2c_ppo_acktr.deploy.enjoy import enjoy, locate, prepare_screen

    prepare_screen(options)  # before a simulator is imported, to find the run's name
    given = given_settings(arguments)
    path = locate(Path(arguments.run).expanduser(), given.get("env_name"))
    enjoy(path, options, given, matchup(arguments, given), _print_episode)
    if options.video:
        print(f"Video: {options.video}")
    return 0


def _print_episode(number: int, episode: Episode) -> None:
    print(f"Episode {number}: return {episode.score:.2f} in {episode.length} steps", flush=True)
