"""Tensors that a method adds to the rollout, and that its minibatches then carry."""

from collections import UserDict

import torch
from torch import Tensor

from a2c_ppo_acktr.core.errors import RunError


class Columns(UserDict[str, Tensor]):
    """Holds ``[T, N, ...]`` tensors by name.

    Assigning copies the values into a tensor that lasts, so an engine that has recorded a step
    finds the new ones in the same memory.
    """

    def __init__(self, steps: int, slots: int, device: torch.device) -> None:
        super().__init__()
        self._size, self._device = (steps, slots), device

    def __setitem__(self, name: str, values: Tensor) -> None:
        require_rows(f"The column {name!r}", values, self._size)
        kept = self.data.get(name)
        if kept is None or (kept.shape, kept.dtype) != (values.shape, values.dtype):
            kept = torch.zeros(values.shape, dtype=values.dtype, device=self._device)
        self.data[name] = kept.copy_(values.detach())


def require_rows(subject: str, values: object, size: tuple[int, ...]) -> None:
    """Refuse all but a tensor whose shape starts with ``size``."""
    if not isinstance(values, Tensor) or values.shape[: len(size)] != size:
        found = list(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
        rows = "each step and slot" if len(size) == 2 else "each row of its inputs"
        raise RunError(
            f"{subject} must be a tensor of shape [{', '.join(map(str, size))}, ...], with an "
            f"entry for {rows}, not {found}."
        )
