"""Writes the files outside a run folder, under the rule that ``ownership.py`` states.

Pictures, tables and exported models cannot show who wrote them. So each gets a receipt in a hidden
folder beside it, with its owner and a digest of its bytes.
"""

import hashlib
import itertools
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from a2c_ppo_acktr.core.errors import RunError, UsageError
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.runs.files import staged
from a2c_ppo_acktr.runs.folder import require_writable

RECEIPTS = ".a2c-ppo"


@dataclass(frozen=True)
class Output:
    """A file that only its ``owner`` may replace, and only while nobody else has changed it."""

    path: Path
    owner: str  # a verb, or the id of a run

    def is_free(self) -> bool:
        """Return whether writing here would destroy nothing but the owner's own earlier file."""
        if not os.path.lexists(self.path):
            return True
        with suppress(OSError):
            if self.path.is_file():
                return not self.path.stat().st_size or self._stamp(self.path) in self._stamps()
        return False

    def require_free(self) -> None:
        if not self.is_free():
            raise UsageError(
                f"{self.path} is in the way: `{self.owner}` did not write it, or it has changed "
                "since. Move it away, or write somewhere else."
            )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a temporary file, which takes the path if the block ends well."""
        try:
            with staged(self.path) as partial:
                yield partial
                self.require_free()
                # The receipt comes first, and covers the old file too, in case of a crash between.
                stamps = [self._stamp(each) for each in (partial, self.path) if each.exists()]
                with staged(self._receipt) as receipt:
                    receipt.write_text(json.dumps({"stamps": stamps}))
        except OSError as error:
            raise RunError(f"Cannot write {self.path}: {error.strerror}.") from None

    def write(self, data: bytes) -> None:
        with self.writing() as partial:
            partial.write_bytes(data)

    def remove(self) -> None:
        """Remove the owner's file. Anybody else's stays."""
        if self.is_free():
            self.path.unlink(missing_ok=True)

    @property
    def _receipt(self) -> Path:
        return self.path.parent / RECEIPTS / f"{self.path.name}.json"

    def _stamp(self, file: Path) -> str:
        with file.open("rb") as opened:
            return f"{self.owner} {hashlib.file_digest(opened, 'sha256').hexdigest()}"

    def _stamps(self) -> list[str]:
        with suppress(UsageError, KeyError):
            return list(read_json(self._receipt)["stamps"])
        return []


def named_output(
    name: str | os.PathLike[str], flag: str, suffixes: Collection[str], owner: str
) -> Output:
    """Return the file that the user has named with ``flag``, or refuse it before any work."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{flag} {path}: the name must end in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise UsageError(f"{flag} {path} is a folder. Name a file.")
    require_writable(path.parent, flag)
    output = Output(path, owner)
    output.require_free()
    return output


def write_to_first_free(path: Path, owner: str, data: bytes) -> Path:
    """Write to ``path`` or, where that is taken, to ``NAME.run2.pt`` and so on. Return which."""
    numbered = (path.with_suffix(f".run{number}{path.suffix}") for number in itertools.count(2))
    outputs = (Output(each, owner) for each in itertools.chain([path], numbered))
    with filelock.FileLock(path.parent / RECEIPTS / "lock"):  # runs may end at the same moment
        output = next(filter(Output.is_free, outputs))
        output.write(data)
    return output.path
