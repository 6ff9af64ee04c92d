"""Files that the user names: checked before the work, and either whole or as they were."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from a2c_ppo_acktr.core.errors import RunError, UsageError
from a2c_ppo_acktr.runs.files import staged
from a2c_ppo_acktr.runs.folder import require_writable


def output_path(name: str | os.PathLike[str], flag: str, suffixes: Collection[str]) -> Path:
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{flag} {path}: the name must end in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise UsageError(f"{flag} {path} is a folder. Name a file.")
    require_writable(path.parent, flag)
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """As ``staged``, with a message for the operating system's refusal."""
    try:
        with staged(path) as partial:
            yield partial
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from None
