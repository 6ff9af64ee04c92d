"""Flattens any observation into a vector, and into images that keep their own type."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import Leaf, Reading
from a2c_ppo_acktr.envs.casts import BadValue as BadValue
from a2c_ppo_acktr.envs.casts import IntegerCast, as_numbers
from a2c_ppo_acktr.envs.parts import is_text, parts_of, read_space
from a2c_ppo_acktr.envs.sequences import has_sequences, padded
from a2c_ppo_acktr.envs.spaces import leaves, path_name, pick

_Write = Callable[[Any, Any], None]


class ObservationCodec:
    """Writes raw observations into the arrays that ``parts`` describes."""

    def __init__(self, space: spaces.Space[Any], reading: Reading = Reading()) -> None:  # noqa: B008
        self._space, self._max_items = space, reading.max_items
        placed = read_space(space, reading)
        self.leaves, self.parts = [leaf for leaf, _ in placed], parts_of(placed)
        self._is_padded = has_sequences(space)
        self._casts = [IntegerCast(leaf.space.dtype, leaf.name) for leaf in self.leaves]

    def announce_dropped(self) -> None:
        for path, leaf in leaves(self._space):
            if is_text(leaf):
                warn(f"{path_name('observation', path)} is text, so the policy does not see it.")

    def pad(self, observation: Any) -> Any:
        """Return one observation in the form that the paths of ``leaves`` lead into."""
        return padded(self._space, observation, self._max_items) if self._is_padded else observation

    def writer(self, arrays: dict[str, np.ndarray]) -> Callable[[int, Any], None]:
        """Return ``write(row, observation)`` into ``[rows, *shape]`` arrays, one per part."""
        writers = self.leaf_writers(arrays)
        if not self.leaves[0].path:
            return writers[0][1]

        def write(row: int, observation: Any) -> None:
            observation = self.pad(observation)
            for leaf, write_leaf in writers:
                try:
                    value = pick(observation, leaf.path)
                except (KeyError, IndexError, TypeError):
                    raise BadValue(f"returned no {leaf.name}, which its space declares") from None
                write_leaf(row, value)

        return write

    def leaf_writers(self, arrays: dict[str, np.ndarray]) -> list[tuple[Leaf, _Write]]:
        """Return each leaf's ``write(row, value)``, which also takes several rows and values."""
        return [
            (leaf, _leaf_writer(leaf, arrays[leaf.part], cast))
            for leaf, cast in zip(self.leaves, self._casts, strict=True)
        ]


def _leaf_writer(leaf: Leaf, array: np.ndarray, cast: IntegerCast) -> _Write:
    shape, name, numbers = leaf.space.shape, leaf.name, np.arange(len(array))

    def conform(row: Any, value: Any) -> np.ndarray:
        found = as_numbers(value, name)
        wanted = shape if type(row) is int else numbers[row].shape + shape
        if found.shape == wanted:
            return found
        if math.prod(shape) != 1 or found.size != math.prod(wanted):
            raise BadValue(
                f"returned {leaf.name} with shape {found.shape}, but its space has shape {shape}"
            )
        return found.reshape(wanted)

    if leaf.options:
        return _one_hot_writer(leaf, array[:, leaf.columns], conform)
    target = leaf.view_of(array)
    pixels = None if target.dtype.kind == "f" else target.dtype

    def write(row: Any, value: Any) -> None:
        if type(value) is not np.ndarray or value.shape != shape or type(row) is not int:
            value = conform(row, value)
        target[row] = value if pixels is None or value.dtype is pixels else cast(value)

    return write


def _one_hot_writer(
    leaf: Leaf, target: np.ndarray, conform: Callable[[Any, Any], np.ndarray]
) -> _Write:
    space, numbers = leaf.space, np.arange(len(target))[:, None]
    counts = np.array(leaf.options)
    starts, offsets = np.ravel(space.start), np.cumsum(counts) - counts
    choices = list(zip(starts.tolist(), counts.tolist(), offsets.tolist(), strict=True))

    def outside(value: Any) -> BadValue:
        return BadValue(f"returned {leaf.name} = {value}, which is outside {space}")

    def write(row: Any, value: Any) -> None:
        items = conform(row, value)
        target[row] = 0
        if type(row) is int:  # for one row, numpy's calls cost more than this loop
            for item, (start, count, offset) in zip(items.ravel().tolist(), choices, strict=True):
                if not start <= item < start + count or item != int(item):
                    raise outside(value)
                target[row, offset + int(item) - start] = 1
            return
        options = items.reshape(-1, len(counts)) - starts
        if not ((options >= 0) & (options < counts) & (options == options.round())).all():
            raise outside(value)
        target[numbers[row], (offsets + options).astype(np.intp)] = 1

    return write


def find_non_finite(arrays: dict[str, np.ndarray]) -> tuple[int, str] | None:
    """Return the first row with a NaN or an infinity, and a description of it."""
    for name, array in arrays.items():
        if array.dtype.kind == "f" and 0 in np.isfinite(array).tobytes():
            row, *index = np.argwhere(~np.isfinite(array))[0].tolist()
            value = array[(row, *index)]
            return row, f"returned a NaN or infinite observation: {name}{index} is {value}"
    return None
