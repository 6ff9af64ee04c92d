"""The errors that users are meant to read, and the pieces their messages share."""

import difflib
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from a2c_ppo_acktr.core.secrets import without_secrets


class _Discreet(Exception):
    def __str__(self) -> str:
        return without_secrets(super().__str__())


class UsageError(_Discreet, ValueError):
    """A bad setting, file or environment id, found before any work. Exit status 2."""


class RunError(_Discreet, RuntimeError):
    """A run that had started could not go on. Exit status 1."""


class DivergenceError(RunError):
    """The loss or the weights became NaN or infinite, so these settings would fail again."""


class EnvError(RunError):
    """An environment raised, died, hung or returned something unusable."""


def warn(text: str) -> None:
    """Log a notice, which the command line shows once."""
    logging.getLogger("a2c_ppo_acktr").warning(without_secrets(text))


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Begin each refusal from this block with where it comes from."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def eprint(text: str) -> None:
    """Write a line to stderr, if anyone still reads it: Ctrl-C ends ``tee`` before it ends us."""
    try:
        print(without_secrets(text), file=sys.stderr, flush=True)
    except OSError:
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    """Point a broken stream at nothing, or Python would fail again when it flushes it at exit."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers the nearest names; or nothing."""
    by_folded = {name.casefold(): name for name in known}
    near = difflib.get_close_matches(word.casefold(), by_folded, n=3)
    return f" Did you mean {' or '.join(by_folded[name] for name in near)}?" if near else ""


def missing_extra(purpose: str, extra: str) -> UsageError:
    """Return the error for an optional dependency that is not installed."""
    return UsageError(
        f"{purpose} needs the '{extra}' extra. In a clone of this project, run: "
        f'pip install ".[{extra}]"'
    )
