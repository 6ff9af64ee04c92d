"""``inputs.raw``: the observation as the environment gave it, rebuilt from its stored parts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.core.types import Leaf, ObservationPart


class Observations(dict[str, Tensor]):
    """Tensors by the name of their part, with ``raw`` for the newest frame of those parts.

    ``stacks`` are the stored ``[B, frames, *shape]``. Nothing is computed unless ``raw`` is read.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        parts: Sequence[ObservationPart],
        stacks: Mapping[str, Tensor],
    ) -> None:
        super().__init__(tensors)
        self._parts, self._stacks = parts, stacks

    @cached_property
    def raw(self) -> Any:
        """Nested like the space. Each leaf is ``[B, *shape]``, unscaled, and of its own dtype."""
        return _nested(
            {
                leaf.path: _as_given(leaf, self._stacks[part.name][:, -1])
                for part in self._parts
                if part.name in self
                for leaf in part.leaves
            }
        )


def _as_given(leaf: Leaf, frames: Tensor) -> Tensor:
    """Take one leaf out of ``[B, *part.shape]`` frames."""
    space = leaf.space
    if leaf.options:
        codes = frames[:, leaf.columns].split(leaf.options, 1)
        starts = np.ravel(space.start).tolist()
        values = [code.argmax(1) + start for code, start in zip(codes, starts, strict=True)]
        found = torch.stack(values, 1).reshape(-1, *space.shape)
    else:
        found = leaf.view_of(frames)
    return found.to(getattr(torch, space.dtype.name))


def _nested(by_path: dict[tuple[str | int, ...], Tensor]) -> Any:
    """Build dictionaries and tuples. A tuple has None in place of what the network may not see."""
    if () in by_path:
        return by_path[()]
    children = {
        key: _nested({path[1:]: value for path, value in by_path.items() if path[0] == key})
        for key in dict.fromkeys(path[0] for path in by_path)
    }
    places = [key for key in children if isinstance(key, int)]
    return tuple(map(children.get, range(max(places) + 1))) if places else children
