"""Checkpoint files: tensors and plain data, checked and loaded without running any code."""

import io
import pickle
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.migrations import FORMAT_VERSION, migrate
from a2c_ppo_acktr.runs.files import write_atomically
from a2c_ppo_acktr.runs.ownership import NUMBERED

BEST = "best.pt"
LAST = "last.pt"  # the policy of the last whole update of a run that failed
_BYTES, _FEW_BYTES = "<bytes>", 4096
_SCALARS = (type(None), bool, int, float, str)


class Damaged(UsageError):
    """The file is cut, corrupt, or holds more than tensors and plain data."""


def serialise(state: State) -> bytes:
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION} | _storable(state), buffer)
    return buffer.getvalue()


def _storable(value: Any) -> Any:
    """Return the value as torch stores it best, or refuse what it could not load safely.

    Its safe loader takes bytes only as text, so they go into a tensor.
    """
    if type(value) in _SCALARS or isinstance(value, torch.Tensor):
        return value
    if type(value) is dict:
        return {key: _storable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_storable, value))
    if type(value) is not bytes:
        raise TypeError(f"A checkpoint cannot hold {value!r:.60}, a {type(value).__name__}.")
    if 0 < len(value) <= _FEW_BYTES:
        return value
    return {_BYTES: torch.from_numpy(np.frombuffer(value, np.uint8).copy())}


def _with_bytes(value: Any) -> Any:
    """Undo what ``_storable`` does to bytes."""
    if type(value) is dict:
        if isinstance(value.get(_BYTES), torch.Tensor):
            return value[_BYTES].numpy().tobytes()
        return {key: _with_bytes(item) for key, item in value.items()}
    return type(value)(map(_with_bytes, value)) if type(value) in (list, tuple) else value


def read_checkpoint(path: Path) -> State:
    state = load_plain(path)
    if "format_version" not in state:
        raise Damaged(f"{path} is not a checkpoint of a2c-ppo.")
    if "policies" not in state:
        raise Damaged(f"{path} holds no policy.")
    return migrate(state, "checkpoint", path)


def load_plain(path: Path) -> State:
    """Read a dict that ``torch.save`` wrote."""
    try:
        data = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if zipfile.is_zipfile(data) and b"policy.pth" in data.getvalue()[-1024:]:  # among its names
        raise Damaged(f"{path} is a model of Stable-Baselines3. Convert it with `a2c-ppo import`.")
    try:
        # Torch does not look at the checksums. Its files from before 1.6 have none.
        if zipfile.is_zipfile(data) and (member := zipfile.ZipFile(data).testzip()):
            raise ValueError(f"the checksum of {member} is wrong")
        data.seek(0)
        state = torch.load(data, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise Damaged(
            f"{path} holds more than tensors and plain data, so it was not loaded. "
            "If it is a policy that upstream wrote, convert it with `a2c-ppo import`."
        ) from None
    except Exception as error:  # damage can surface as almost anything
        raise Damaged(
            f"{path} is cut short or corrupt, or torch did not write it ({error!s:.100})."
        ) from None
    if not isinstance(state, dict):
        raise Damaged(f"{path} holds a {type(state).__name__}, not a dict of tensors.")
    return _with_bytes(state)


def _name(update: int) -> str:
    return f"update-{update:012d}.pt"


class Checkpoints:
    """A run's ``checkpoints`` folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _numbered(self) -> list[Path]:
        return sorted(self._folder.glob(f"{NUMBERED}.pt"))

    def write(
        self, update: int, data: bytes, *, keep: int, best: bool, finals: Collection[int] = ()
    ) -> None:
        """Write a checkpoint, and remove all but the last ``keep`` and those of ``finals``."""
        if best:  # first: the numbered file records this score as the one to beat
            write_atomically(self._folder / BEST, data)
        write_atomically(self._folder / _name(update), data)
        for path in self._numbered()[:-keep]:
            if path.name not in map(_name, finals):
                path.unlink()

    def copy_best(self) -> None:
        """Keep ``best.pt`` under the number of its update, before another measure replaces it."""
        best = self._folder / BEST
        if best.exists():
            with suppress(Damaged):
                copy = best.with_name("best-" + _name(read_checkpoint(best)["trainer"]["updates"]))
                if not copy.exists():
                    write_atomically(copy, best.read_bytes())
                warn(f"The best checkpoint is now chosen anew. The earlier one is kept as {copy}.")

    def latest(self, set_aside: bool = False) -> State | None:
        """Return the newest that is whole, or None if none was ever written."""
        damaged: list[Path] = []
        for path in (*reversed(self._numbered()), *self._folder.glob(BEST)):
            try:
                state = read_checkpoint(path)
            except Damaged as error:
                warn(f"{error} Falling back to the checkpoint before it.")
                damaged.append(path)
                continue
            for bad in damaged if set_aside else ():  # or they would crowd out good ones
                bad.rename(bad.with_suffix(".damaged"))
            return state
        if damaged:
            raise UsageError(
                f"No checkpoint in {self._folder} can be read. Restore one from a backup, or "
                "train again with --overwrite."
            )
        return None
