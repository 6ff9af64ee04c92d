"""Makes flags of ``Config``'s fields. Values stay text here; ``Config`` checks them."""

import argparse
import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from a2c_ppo_acktr.config.defaults import BY_KIND_OF_TASK, BY_TASK
from a2c_ppo_acktr.config.fields import flag, positive_integer, value_type
from a2c_ppo_acktr.config.files import layered_config, preset_names
from a2c_ppo_acktr.config.other_libraries import hint_for
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.sections import SECTIONS
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean

_METAVARS = {int: "N", float: "X", str: "TEXT", dict: "JSON"}


class Parser(argparse.ArgumentParser):
    """A parser that raises ``UsageError``, and takes ``--num_steps`` for ``--num-steps``."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation would stop working when a later version adds a similar flag.
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf|nan)")  # argparse misses -1e-3
        self.add_argument(
            "--debug",
            action="store_true",
            default=argparse.SUPPRESS,
            help="show our tracebacks too",
        )

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        spelled = [re.sub(r"^--[^=]+", lambda m: m[0].replace("_", "-"), a) for a in arguments]
        namespace, unknown = self.parse_known_args(spelled)
        if unknown:
            name = unknown[0].partition("=")[0]
            if not name.startswith("-"):
                self.error(f"{unknown[0]!r} belongs to no flag (a switch takes no value)")
            hint = hint_for(name) or did_you_mean(name, self._option_string_actions)
            raise UsageError(f"There is no flag {name}.{hint or f' See {self.prog} --help.'}")
        return namespace

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def add_settings(
    parser: Parser, names: Collection[str] | None = None, defaults: bool = True
) -> None:
    """Add the flags of these fields, or of all. Only those that are given reach the namespace."""
    for section in SECTIONS:
        chosen = [f for f in dataclasses.fields(section) if names is None or f.name in names]
        group = parser.add_argument_group(section.__doc__) if chosen else parser
        for field in chosen:
            spellings = map(flag, (field.name, *field.metadata["aliases"]))
            help_text = field.metadata["help"] + (default_text(field) if defaults else "")
            group.add_argument(
                *spellings, default=argparse.SUPPRESS, help=help_text, **how_to_parse(field)
            )


def count(text: str) -> int:
    """Read the value of a verb's own flag as a whole number from 1 up, such as 1e3."""
    try:
        return positive_integer(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_files(parser: Parser) -> None:
    parser.add_argument("--preset", metavar="NAME", help="one of " + ", ".join(preset_names()))
    parser.add_argument(
        "--config", metavar="F.toml", help="flags beat this file, which beats the preset"
    )
    parser.add_argument(
        "--from-zoo", metavar="F.yml", help="RL Zoo's entry for --env-name, above the preset"
    )
    parser.add_argument("--default-preset", help=argparse.SUPPRESS)  # for main.py


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(Config)}
    return {name: value for name, value in vars(arguments).items() if name in names}


def config_from(arguments: argparse.Namespace) -> Config:
    files = arguments.preset, arguments.config, arguments.from_zoo, arguments.default_preset
    return layered_config(given_settings(arguments), *files)


def default_text(field: dataclasses.Field[Any]) -> str:
    if field.name in BY_KIND_OF_TASK:
        return " (default: by the algorithm and the task)"
    value = field.default
    if isinstance(value, bool):
        value = "on" if value else "off"
    elif value in (None, (), dataclasses.MISSING):
        return ""
    elif isinstance(value, tuple):
        value = " ".join(map(str, value))
    unless = ", unless the algorithm has its own" if field.name in BY_TASK else ""
    return f" (default: {value}{unless})"


def how_to_parse(field: dataclasses.Field[Any]) -> dict[str, Any]:
    kind, _ = value_type(field)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(get_args(kind))}
    if get_origin(kind) is tuple:
        item = get_args(kind)[0]
        metavar = "|".join(get_args(item)) or _METAVARS[item]
        return {"nargs": "*", "action": "extend", "metavar": metavar}
    return {"metavar": _METAVARS[get_origin(kind) or kind]}
