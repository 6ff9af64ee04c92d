"""Writes that survive a crash: a file is either whole and new, or as it was."""

import errno
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.core.errors import RunError, warn

PARTIAL_SUFFIX = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the operating system's refusal into a message."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "The disk is full: free some space" if full else "Mend that"
        raise RunError(
            f"Cannot write {path}: {error.strerror}. {fix}, then run `a2c-ppo resume`. "
            "Earlier checkpoints are intact."
        ) from None


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a file to write. It becomes ``path`` if the block ends well."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with writing(path):
        with staged(path) as partial:
            partial.write_bytes(data)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)  # or the new name may not outlast a power cut
        finally:
            os.close(folder)


def json_bytes(data: dict[str, Any]) -> bytes:
    return (json.dumps(data, indent=2) + "\n").encode()


def write_json(path: Path, data: dict[str, Any]) -> None:
    write_atomically(path, json_bytes(data))


def set_aside(path: Path, why: str) -> None:
    """Rename a file that is in the way to the first free ``NAME.kept-N``, and say ``why``."""
    names = (path.with_name(f"{path.name}.kept-{number}") for number in itertools.count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    with writing(path):
        path.rename(kept)
    warn(f"{path} {why}, so it is kept as {kept.name}.")
