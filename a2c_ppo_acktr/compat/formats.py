"""What the readers of other libraries' policies share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from a2c_ppo_acktr.compat.unpickler import Forbidden
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import GroupSpec


class Translation(NamedTuple):
    """A foreign policy as our settings, and our network's ``state_dict``."""

    settings: dict[str, Any]
    weights: dict[str, Tensor]
    return_statistics: dict[str, Tensor] | None = None  # that scaled the rewards its critic knows


class Misfit(Exception):
    """The policy was made for other spaces. It may carry a sentence that says more."""


class ForeignPolicy(Protocol):
    """A policy that another library saved. Its ``str`` describes the spaces it was made for."""

    def translate(self, spec: GroupSpec, frame_stack: int | None) -> Translation:
        """Return our settings and weights. ``frame_stack`` is the user's, if they gave one."""


@contextmanager
def reading(path: Path, expected: str) -> Iterator[bytes]:
    """Yield a file's bytes, and turn whatever goes wrong with them into a ``UsageError``."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        yield data
    except Forbidden as name:
        raise UsageError(
            f"{path} was refused, and nothing in it was run: loading it would call "
            f"{name!s:.100}, which is no part of {expected}."
        ) from None
    except UsageError as error:
        raise UsageError(f"{path} cannot be imported: {error}.") from None
    except Exception as error:  # damage can surface as almost anything
        raise UsageError(
            f"{path} is cut short, corrupt or not {expected} "
            f"({type(error).__name__}: {error!s:.100}). Copy it again."
        ) from None


def as_choices(switches: Tensor) -> Tensor:
    """Turn a Bernoulli layer's ``[S, ...]`` rows into ``[2S, ...]``: logits 0 and x for each."""
    return torch.stack([torch.zeros_like(switches), switches], 1).flatten(0, 1)
