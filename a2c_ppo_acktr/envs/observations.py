"""Flattens any observation into a vector, and into images that keep their own type."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, warn
from a2c_ppo_acktr.core.types import SMALLEST_SCREEN, ObservationPart
from a2c_ppo_acktr.envs.casts import BadValue as BadValue
from a2c_ppo_acktr.envs.casts import IntegerCast, as_numbers
from a2c_ppo_acktr.envs.spaces import Path, leaves, path_name, pick

_SMALLEST_GRID = 5  # below this a side, a convolution has nothing to slide over
_COMPACT = (np.uint8, np.bool_, np.float16)  # an image of these keeps its type
_SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_Write = Callable[[Any, Any], None]


class Leaf(NamedTuple):
    """One array or number of the raw observation, and where it goes."""

    path: Path
    space: Any
    part: str
    columns: slice | None  # its place in a vector; None for an image
    channels_first: bool = False

    @property
    def name(self) -> str:
        return path_name("observation", self.path)

    def view_of(self, array: np.ndarray) -> np.ndarray:
        """Its place in its part's ``[rows, ...]`` array, shaped as the environment gives it."""
        if self.channels_first:
            return array.transpose(0, 3, 1, 2)
        place = array if self.columns is None else array[:, self.columns]
        return place.reshape(len(array), *self.space.shape)


class ObservationCodec:
    """Writes raw observations into the arrays that ``parts`` describes."""

    def __init__(self, space: spaces.Space[Any], critic_keys: Sequence[str] = ()) -> None:
        self.leaves: list[Leaf] = []
        self.dropped: list[str] = []
        widths = {"vector": 0, "critic_vector": 0}
        images = []
        for path, leaf, critic_only in self._usable(space, critic_keys):
            if image := _as_image(leaf):
                name = ".".join(["image", *map(str, path)])
                shape, channels_first = image
                dtype = leaf.dtype.name if leaf.dtype in _COMPACT else "float32"
                images.append(ObservationPart(name, shape, dtype, _scale(leaf, shape), critic_only))
                self.leaves.append(Leaf(path, leaf, name, None, channels_first))
            else:
                name = "critic_vector" if critic_only else "vector"
                columns = slice(widths[name], widths[name] + spaces.flatdim(leaf))
                widths[name] = columns.stop
                self.leaves.append(Leaf(path, leaf, name, columns))
        vectors = [
            ObservationPart(name, (width,), critic_only=name == "critic_vector")
            for name, width in widths.items()
            if width
        ]
        self.parts = (*vectors, *images)
        self._casts = [IntegerCast(leaf.space.dtype, leaf.name) for leaf in self.leaves]
        if all(part.critic_only for part in self.parts):
            raise UsageError(
                f"Nothing in the observation space {space} is left for the actor. "
                "It needs a numeric entry that is not in --critic-keys."
            )

    def announce_dropped(self) -> None:
        for name in self.dropped:
            warn(f"{name} is text, so the policy does not see it.")

    def writer(self, arrays: dict[str, np.ndarray]) -> Callable[[int, Any], None]:
        """Return ``write(row, observation)`` into ``[rows, *shape]`` arrays, one per part."""
        writers = self.leaf_writers(arrays)
        if not self.leaves[0].path:
            return writers[0][1]

        def write(row: int, observation: Any) -> None:
            for leaf, write_leaf in writers:
                try:
                    value = pick(observation, leaf.path)
                except (KeyError, IndexError, TypeError):
                    raise BadValue(f"returned no {leaf.name}, which its space declares") from None
                write_leaf(row, value)

        return write

    def leaf_writers(self, arrays: dict[str, np.ndarray]) -> list[tuple[Leaf, _Write]]:
        """Each takes a row and its value, or a slice or an array of rows and a batch of values."""
        return [
            (leaf, _leaf_writer(leaf, arrays[leaf.part], cast))
            for leaf, cast in zip(self.leaves, self._casts, strict=True)
        ]

    def _usable(
        self, space: spaces.Space[Any], critic_keys: Sequence[str]
    ) -> Iterator[tuple[Path, Any, bool]]:
        found = list(leaves(space))
        known = {key for path, _ in found for key in _dotted_prefixes(path)}
        for key in critic_keys:
            if key not in known:
                hint = did_you_mean(key, known) or f" The observation space is {space}."
                raise UsageError(f"--critic-keys: the observation has no key {key!r}.{hint}")
        for path, leaf in found:
            name = path_name("observation", path)
            if isinstance(leaf, _SUPPORTED):
                yield path, leaf, any(key in critic_keys for key in _dotted_prefixes(path))
            elif path and _holds_text(leaf):
                self.dropped.append(name)
            else:
                raise UsageError(
                    f"{name} is a {type(leaf).__name__} space, which has no fixed numeric form. "
                    "Drop it, or turn it into a Box, with --wrapper module:Class."
                )


def _holds_text(space: spaces.Space[Any]) -> bool:
    return space.dtype is not None and space.dtype.kind == "U"


def _dotted_prefixes(path: Path) -> list[str]:
    return [".".join(map(str, path[: end + 1])) for end in range(len(path))]


def _as_image(space: Any) -> tuple[tuple[int, ...], bool] | None:
    """Return an image's channels-last shape and whether it arrives channels first."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3):
        return None
    if len(space.shape) == 2:  # grey pixels, or just a matrix of features
        smallest = _SMALLEST_GRID if space.dtype == np.uint8 else SMALLEST_SCREEN
        return ((*space.shape, 1), False) if min(space.shape) >= smallest else None
    first, middle, last = space.shape
    channels_first = first != middle and (middle == last or first < last)
    shape = (middle, last, first) if channels_first else space.shape
    return (shape, channels_first) if min(shape[:2]) >= _SMALLEST_GRID else None


def _scale(space: spaces.Box, shape: tuple[int, ...]) -> float | None:
    """Small grids often declare 0..255 and hold a few symbols, so they get statistics."""
    largest = max(abs(float(space.low.min())), abs(float(space.high.max())))
    if largest <= 1:
        return 1.0
    return largest if largest <= 255 and min(shape[:2]) >= SMALLEST_SCREEN else None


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

    if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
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
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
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
