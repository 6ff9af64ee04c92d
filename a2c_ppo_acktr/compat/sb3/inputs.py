"""Finds each of a model's inputs among ours, and the statistics that make them the same numbers.

The two libraries order and scale an observation differently. Both differences are linear, so they
go into the first layer's weights.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.compat.formats import Misfit
from a2c_ppo_acktr.compat.sb3.files import Moments, Sb3Model, Statistics
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import GroupSpec, Leaf, ObservationPart
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.envs.spaces import leaves
from a2c_ppo_acktr.maths.moments import NORMALISED_LIMIT, VARIANCE_EPSILON

_PIXEL_SCALE = 255
_WIDEST_LIMIT = 10_000  # we always clip, so a value that was never clipped gets this much room
_UNBOUNDED = 1e30  # gym wrote the largest float where Gymnasium writes infinity


class ModelInput(NamedTuple):
    """One key of the model's observation."""

    path: tuple[str | int, ...]
    part: int  # which of our parts holds it
    places: np.ndarray  # shaped as the model takes it: where each number is in our flattened part
    factor: float  # the model's number over ours


class Inputs(NamedTuple):
    keys: list[ModelInput]  # in the model's order
    frame_stack: int
    moments: dict[str, Tensor]  # the normaliser's part of the state_dict


def match_inputs(
    model: Sb3Model, statistics: Statistics | None, spec: GroupSpec, frame_stack: int | None
) -> Inputs:
    ours = {
        leaf.path: leaf for leaf in ObservationCodec(spec.observation_space, spec.reading).leaves
    }
    theirs = dict(leaves(model.observation_space))
    if ours.keys() != theirs.keys():
        raise Misfit
    counts = {_frames(ours[path], space, frame_stack) for path, space in theirs.items()}
    if len(counts) > 1:
        raise Misfit
    frames, normaliser = counts.pop(), _Normaliser(statistics, spec.parts)
    if normaliser.known.keys() - theirs.keys():
        raise Misfit("--vec-normalize is for other observations than the model is.")
    names, keys = [part.name for part in spec.parts], []
    for path, space in theirs.items():
        leaf = ours[path]
        index = names.index(leaf.part)
        places = _places(leaf, spec.parts[index], frames, space)
        factor = normaliser.match(leaf, index, frames)
        divisor = _PIXEL_SCALE if model.divides_images and is_image(space) else 1
        keys.append(ModelInput(path, index, places, factor / divisor))
    return Inputs(keys, frames, normaliser.state_dict())


def is_image(space: spaces.Space[Any]) -> bool:
    """Return whether Stable-Baselines3 takes this space for an image."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == _PIXEL_SCALE).all())


def same_choices(ours: spaces.Space[Any], theirs: spaces.Space[Any]) -> bool:
    """Return whether two discrete spaces have the same options, whatever their integer types."""
    return type(ours) is type(theirs) and all(
        np.array_equal(getattr(ours, name, 0), getattr(theirs, name, 0))
        for name in ("shape", "n", "nvec", "start")
    )


def _frames(leaf: Leaf, theirs: spaces.Space[Any], given: int | None) -> int:
    ours = leaf.space
    if not (isinstance(ours, spaces.Box) and isinstance(theirs, spaces.Box)):
        if not same_choices(ours, theirs):
            raise Misfit
        return 1
    frames, rest = divmod(math.prod(theirs.shape), math.prod(ours.shape))
    if rest:
        raise Misfit
    if frames not in (1, given):  # or another task's observation is a multiple of this one's
        for end in ("low", "high"):
            one, stacked = (
                np.sort(getattr(space, end).astype(float), None).clip(-_UNBOUNDED, _UNBOUNDED)
                for space in (ours, theirs)
            )
            if not np.allclose(one.repeat(frames), stacked):
                raise Misfit(f"If it saw this task's last {frames} frames, add --frame-stack.")
    return frames


def _places(leaf: Leaf, part: ObservationPart, frames: int, theirs: Any) -> np.ndarray:
    """Return, in the model's shape, where each of its numbers lies in our flattened part.

    The indices are stacked and transposed as ``VecFrameStack`` and ``VecTransposeImage`` would.
    """
    shape = (frames, part.shape[-1], *part.shape[:-1])
    places = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), 1, -1)
    if not isinstance(theirs, spaces.Box):
        return places[0, leaf.columns]
    each = leaf.view_of(places)
    if frames == 1 and 1 in (each.ndim - 1, len(theirs.shape)) and not is_image(theirs):
        return each.reshape(theirs.shape)  # a wrapper flattens it, here or there
    if each.ndim == len(theirs.shape) == 3:  # our Atari frames have no axis for the channel
        each = each[..., None]
    channels_first = is_image(theirs) and np.argmin(each.shape[1:]) == 0
    for axis in (0, -1) if channels_first else (-1, 0):
        stack = np.concatenate(each, axis)
        if is_image(theirs) and stack.ndim == 3 and np.argmin(stack.shape) != 0:
            stack = stack.transpose(2, 0, 1)
        if stack.shape == theirs.shape:
            return stack
    raise Misfit


class _Normaliser:
    """Builds our statistics. We always clip at 10, so another limit becomes another deviation."""

    def __init__(self, statistics: Statistics | None, parts: tuple[ObservationPart, ...]) -> None:
        self._statistics, self._parts = statistics, parts
        self.known: dict[Any, Moments] = statistics.observations if statistics else {}
        normalised = [i for i, part in enumerate(parts) if self.known and part.scale is None]
        self._means = {index: np.zeros(parts[index].shape[-1]) for index in normalised}
        self._deviations = {index: np.ones(parts[index].shape[-1]) for index in normalised}

    def match(self, leaf: Leaf, index: int, frames: int) -> float:
        """Set a leaf's statistics, and return the model's number over ours."""
        if self._statistics and leaf.path in self.known:
            mean, variance, _ = self.known[leaf.path]
            _require_one_frame(leaf, mean, frames)
            deviation, limit = np.sqrt(variance + self._statistics.epsilon), self._statistics.limit
        elif index in self._means:
            mean, deviation = np.zeros(1), np.ones(1)
            bounds = (np.abs(getattr(leaf.space, end, 1.0), dtype=float) for end in ("low", "high"))
            limit = max(NORMALISED_LIMIT, *map(np.max, bounds))
        else:
            return self._parts[index].scale or 1
        if limit > _WIDEST_LIMIT:
            warn(f"Here {leaf.name} reaches the network clipped to ±{_WIDEST_LIMIT:,}.")
        factor, columns = min(limit, _WIDEST_LIMIT) / NORMALISED_LIMIT, leaf.columns or slice(None)
        self._means[index][columns] = mean.ravel()
        self._deviations[index][columns] = deviation.ravel() * factor
        return float(factor)

    def state_dict(self) -> dict[str, Tensor]:
        count = max((each.count for each in self.known.values()), default=0.0)
        state: dict[str, Tensor] = {}
        for index, mean in self._means.items():
            variance = self._deviations[index] ** 2 - VARIANCE_EPSILON
            state |= Moments(mean, variance, count).state_dict(f"scaler.moments.{index}.")
        return state


def _require_one_frame(leaf: Leaf, mean: np.ndarray, frames: int) -> None:
    size = math.prod(leaf.space.shape)
    if frames > 1 and mean.size == frames * size:
        raise Misfit(
            "Its VecNormalize wrapped its VecFrameStack, and our statistics are those of one "
            "frame. Stack in the environment: --wrapper 'gymnasium.wrappers:FrameStackObservation "
            f"""{{"stack_size": {frames}, "padding_type": "zero"}}'"""
        )
    if mean.size != size or not isinstance(leaf.space, spaces.Box):
        raise Misfit(f"--vec-normalize has statistics of shape {mean.shape} for {leaf.name}.")
    if leaf.columns is None:
        raise Misfit(
            f"--vec-normalize has statistics for each cell of {leaf.name}, and ours for a grid "
            "are per channel. For an MlpPolicy, add --wrapper gymnasium.wrappers:FlattenObservation"
        )
