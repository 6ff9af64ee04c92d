"""Decides how each entry of an observation is read: as an image, or as columns of the vector."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from a2c_ppo_acktr.core.errors import UsageError, did_you_mean
from a2c_ppo_acktr.core.types import (
    ACTION_MASK,
    SMALLEST_SCREEN,
    GroupSpec,
    Leaf,
    ObservationPart,
    Reading,
)
from a2c_ppo_acktr.envs.sequences import padded_space
from a2c_ppo_acktr.envs.spaces import Path, leaves, path_name

_SMALLEST_GRID = 5  # below this a side, a convolution has nothing to slide over
_LARGEST_FRACTION = 2  # pictures of floats run to 1, but MAgent2's views declare 2
_FAR_OUTSIDE = 4  # times the declared bound
_BYTE_LIKE = 100  # under such a bound, a picture from 0 to 1 looks black
_COMPACT = (np.uint8, np.bool_, np.float16)  # an image of these keeps its type
_SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def read_space(space: spaces.Space[Any], reading: Reading) -> list[tuple[Leaf, bool]]:
    """Return each entry that is not text, in the space's order, and if only the critic sees it."""
    found = list(leaves(padded_space(space, reading.max_items)))
    _require_keys(space, [path for path, _ in found], reading)
    whole = {path for path, _ in leaves(space)}  # the others are the items of a Sequence
    placed, widths = [], {"vector": 0, "critic_vector": 0}
    for path, leaf in found:
        if path and is_text(leaf):
            continue
        if not isinstance(leaf, _SUPPORTED):
            raise UsageError(
                f"{path_name('observation', path)} is a {type(leaf).__name__} space, which has no "
                "fixed numeric form. Drop it, or turn it into a Box, with --wrapper module:Class."
            )
        is_mask = path[:1] == (ACTION_MASK,) and not reading.by_shape
        critic_only = _is_named(path, reading.critic_keys)
        if axes := _choose_axes(path, leaf, reading, path in whole and not is_mask):
            name, columns = ".".join(["image", *map(str, path)]), None
        else:
            name = "critic_vector" if critic_only else "vector"
            columns = slice(widths[name], widths[name] + spaces.flatdim(leaf))
            widths[name] = columns.stop
        placed.append((Leaf(path, leaf, name, columns, axes), critic_only))
    if all(critic_only for _, critic_only in placed):
        raise UsageError(
            f"Nothing in the observation space {space} is left for the actor. "
            "It needs a numeric entry that is not in --critic-keys."
        )
    return placed


def parts_of(placed: Sequence[tuple[Leaf, bool]]) -> tuple[ObservationPart, ...]:
    """Return the arrays that hold these leaves: the vector, the critic's vector, the images."""
    parts = []
    for name in ("vector", "critic_vector"):
        own = tuple(leaf for leaf, _ in placed if leaf.part == name)
        if width := sum(spaces.flatdim(leaf.space) for leaf in own):
            parts.append(ObservationPart(name, (width,), "float32", None, name != "vector", own))
    for leaf, critic_only in placed:
        if leaf.axes:
            height, width, *channels = (leaf.space.shape[axis] for axis in leaf.axes)
            shape, box = (height, width, math.prod(channels)), leaf.space
            dtype = box.dtype.name if box.dtype in _COMPACT else "float32"
            scale = _scale(box, shape)
            parts.append(ObservationPart(leaf.part, shape, dtype, scale, critic_only, (leaf,)))
    return tuple(parts)


def describe_parts(spec: GroupSpec) -> Iterator[str]:
    """Yield a line for each entry of the observation, which says how it is read."""
    for part in spec.parts:
        for leaf in part.leaves:
            size = spaces.flatdim(leaf.space)
            if part.is_image:
                how = "an image of {}x{}, with {} channel(s)".format(*part.shape)
                how += ", stacked already" * leaf.is_stack
            elif leaf.path[:1] == (ACTION_MASK,) and spec.observed_mask:
                how = "the action mask"
            elif leaf.is_binary:
                how = f"{size} one-hot column(s)" if leaf.options else f"{size} flag(s)"
            else:
                how = f"{size} number(s)"
                how += "; --image-keys would make it an image" * bool(_image_axes(leaf.space))
            yield f"{leaf.name}: {how}" + ", for the critic alone" * part.critic_only


def wrong_bounds(part: ObservationPart, largest: float) -> str | None:
    """Return a warning if an image whose values reach ``largest`` is scaled by the wrong bound."""
    if part.scale and largest > _FAR_OUTSIDE * part.scale:
        effect = "far too large for the network"
    elif part.scale and 0 < largest <= 1 and part.scale >= _BYTE_LIKE:
        effect = "nearly black"
    else:
        return None
    return (
        f"The observation's {part.name} reaches {largest:.3g}, but its space says "
        f"{part.scale:g}. It is divided by the second, which leaves it {effect}. "
        "Give the space its real bounds, or scale the image to them."
    )


def is_text(space: spaces.Space[Any]) -> bool:
    return space.dtype is not None and space.dtype.kind == "U"


def _keys_of(path: Path) -> list[str]:
    """Return the keys that name an entry on the command line: its own, and its parents'."""
    return [".".join(map(str, path[: end + 1])) for end in range(len(path))] or ["observation"]


def _is_named(path: Path, keys: Sequence[str]) -> bool:
    return any(key in keys for key in _keys_of(path))


def _require_keys(space: spaces.Space[Any], paths: list[Path], reading: Reading) -> None:
    known = dict.fromkeys(key for path in paths for key in _keys_of(path))
    for kind in ("critic", "image", "vector"):
        for key in getattr(reading, f"{kind}_keys"):
            if key not in known:
                hint = did_you_mean(key, known) or f" It has {', '.join(known)}, in {space}."
                raise UsageError(f"--{kind}-keys: the observation has no key {key!r}.{hint}")


def _choose_axes(path: Path, space: Any, reading: Reading, may_guess: bool) -> tuple[int, ...]:
    """Return the axes of an entry that is read as an image, and none for any other."""
    axes, name = _image_axes(space), path_name("observation", path)
    is_image, is_vector = _is_named(path, reading.image_keys), _is_named(path, reading.vector_keys)
    if is_image and is_vector:
        raise UsageError(f"--image-keys and --vector-keys both name {name}. Keep one.")
    if is_image and not axes:
        raise UsageError(
            f"--image-keys: {name} is {space}, and an image is a Box of 2 to 4 axes that is at "
            f"least {_SMALLEST_GRID} high and wide. Leave it out, or reshape it with a --wrapper."
        )
    if is_image or not axes:
        return axes
    # Two axes are more often a table than grey pixels.
    is_table = len(axes) == 2 and space.dtype != np.uint8 and min(space.shape) < SMALLEST_SCREEN
    is_picture = len(axes) < 4 if reading.by_shape else _has_pixel_values(space)
    return axes if may_guess and is_picture and not (is_table or is_vector) else ()


def _image_axes(space: Any) -> tuple[int, ...]:
    """Return a Box's axes in the order height, width, frames, channels; none if it has no such."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3, 4):
        return ()
    axes: tuple[int, ...] = (0, 1)
    if len(space.shape) > 2:
        *frames, first, middle, last = space.shape
        start = len(frames)
        channels_first = first != middle and (middle == last or first < last)
        order = (1, 2, 0) if channels_first else (0, 1, 2)
        height, width, channels = (start + axis for axis in order)
        axes = (height, width, *range(start), channels)
    return axes if min(space.shape[axis] for axis in axes[:2]) >= _SMALLEST_GRID else ()


def _largest(space: spaces.Box) -> float:
    return max(abs(float(space.low.min())), abs(float(space.high.max())))


def _has_pixel_values(space: Any) -> bool:
    """Return whether the dtype and the bounds are those of pixels, or of a grid's symbols."""
    if space.dtype.kind != "f":
        return bool(space.dtype.kind in "ub" or _largest(space) <= 255)
    is_bytes = (space.low == 0).all() and (space.high == 255).all()
    return bool(is_bytes or _largest(space) <= _LARGEST_FRACTION)


def _scale(space: spaces.Box, shape: tuple[int, ...]) -> float | None:
    """Return an image's fixed divisor, or None if it needs running statistics.

    Small grids get statistics, since they often declare 0 to 255 and hold a few symbols.
    """
    largest = _largest(space)
    if largest <= 1:
        return 1.0
    return largest if largest <= 255 and min(shape[:2]) >= SMALLEST_SCREEN else None
