"""``get_args()`` parses the flags of ``main.py``. Run alone, this prints them as TOML."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Sequence

from a2c_ppo_acktr import Config, UsageError
from a2c_ppo_acktr.cli.flags import Parser, config_from
from a2c_ppo_acktr.cli.train import add_arguments
from a2c_ppo_acktr.config.files import to_toml


def _parse(argv: Sequence[str] | None) -> Config:
    parser, flags = Parser(), sys.argv[1:] if argv is None else argv
    add_arguments(parser)
    try:
        return config_from(parser.parse(["--default-preset", "upstream", *flags]))
    except UsageError as error:
        parser.exit(2, f"error: {error}\n")


def get_args(argv: Sequence[str] | None = None) -> Namespace:
    """Return every setting. As upstream, ``cuda`` says whether a GPU may be used."""
    from a2c_ppo_acktr.training.devices import usable_gpus

    config = _parse(argv)
    cuda = config.cuda and config.device != "cpu" and usable_gpus() > 0
    own = {"no_cuda": not config.cuda, "cuda": cuda}
    return Namespace(**dataclasses.asdict(config) | own)


if __name__ == "__main__":
    sys.stdout.buffer.write(to_toml(_parse(None)).encode())  # TOML is UTF-8 in any locale
