"""Turns the policy's flat action rows into members of any action space, and reads masks."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces

from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.types import ActionLayout
from a2c_ppo_acktr.envs.casts import BadValue
from a2c_ppo_acktr.envs.spaces import assemble, leaves, path_name, pick

_Decoder = Callable[[np.ndarray], np.ndarray]


class ActionCodec:
    """Maps rows in the order of ``layout`` to the environment's own actions."""

    def __init__(self, space: spaces.Space[Any], masked: bool = False) -> None:
        self._space = space
        self.leaves: list[tuple[Any, slice]] = []  # each leaf's space, and its columns in a row
        found = [
            (path, leaf, _options(leaf, path_name("action", path))) for path, leaf in leaves(space)
        ]
        choices = [count for _, _, options in found for count in options]
        self._choice_paths = [path for path, _, options in found if options]
        self._choice_names = [
            path_name("action", path) + (f"[{index}]" if len(options) > 1 else "")
            for path, _, options in found
            for index in range(len(options))
        ]
        next_column = {True: 0, False: len(choices)}
        for _, leaf, options in found:
            start = next_column[bool(options)]
            next_column[bool(options)] += math.prod(leaf.shape or ())
            self.leaves.append((leaf, slice(start, next_column[bool(options)])))
        continuous = next_column[False] - len(choices)
        self.layout = ActionLayout(tuple(choices), continuous, masked and bool(choices))
        if not self.layout.width:
            raise UsageError(f"The action space {space} is empty, so there is nothing to learn.")
        self._decoders = [_decoder(*leaf, self.layout.width) for leaf in self.leaves]
        self._is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self.first_options = np.cumsum([0, *choices[:-1]])  # each choice's place in a mask

    def check_bounds(self) -> None:
        """Refuse reversed bounds, and name the values whose equal bounds leave no choice."""
        for path, box in leaves(self._space):
            name = path_name("action", path)
            if not isinstance(box, spaces.Box):
                continue
            if len(places := np.argwhere(~(box.low <= box.high))):
                raise UsageError(
                    f"The bounds of {name}{places[0].tolist()} are reversed or NaN, in {box}. "
                    "Give the space a low that is under its high."
                )
            if len(places := np.argwhere(box.low == box.high)):
                equal = f"The bounds of {name}{places[0].tolist()} are equal, in {box}"
                if len(places) == self.layout.width:
                    raise UsageError(f"{equal}, so there is nothing to learn. Widen them.")
                warn(f"{equal}, so the policy cannot change that value.")

    def decode(self, rows: np.ndarray) -> Sequence[Any]:
        """Return one action per row, clipped to its bounds, sharing no memory with ``rows``."""
        if not self._is_nested:
            return self._decoders[0](rows)  # type: ignore[return-value]
        columns = [decode(rows) for decode in self._decoders]
        return [assemble(self._space, iter(values)) for values in zip(*columns, strict=True)]

    def decode_batch(self, rows: np.ndarray) -> Any:
        """Return the actions as a vector environment takes them: each leaf is one array."""
        return assemble(self._space, (decode(rows) for decode in self._decoders))

    def encode(self, leaf_arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Return the rows that decode to these ``[steps, *shape]`` values of each leaf."""
        rows = np.zeros((len(leaf_arrays[0]), self.layout.width), np.float32)
        for (space, columns), values in zip(self.leaves, leaf_arrays, strict=True):
            rows[:, columns] = (values.astype(float) - getattr(space, "start", 0)).reshape(
                len(rows), -1
            )
        return rows

    def continuous_bounds(self) -> np.ndarray:
        """Return the lowest and the highest of each continuous value, as ``[2, continuous]``."""
        boxes = [space for space, _ in self.leaves if isinstance(space, spaces.Box)]
        bounds = [np.stack([box.low.ravel(), box.high.ravel()]) for box in boxes]
        return np.concatenate([np.zeros((2, 0)), *bounds], 1).astype(np.float32)

    def allows(self, mask: np.ndarray, row: np.ndarray) -> bool:
        return bool(mask[self.first_options + row[: len(self.layout.choices)].astype(int)].all())

    def random_row(self, generator: np.random.Generator, mask: np.ndarray) -> np.ndarray:
        """Return an action that the flat mask allows, as an untrained policy would choose it."""
        scores = generator.random(self.layout.logits) + (mask if mask.size else 0)
        options = np.split(scores, self.first_options[1:]) if self.layout.choices else []
        values = generator.standard_normal(self.layout.continuous)
        return np.array([*map(np.argmax, options), *values], np.float32)

    def flat_mask(self, mask: Any) -> np.ndarray:
        """Return one flag per option, from a flat mask or from one nested like the space."""
        if mask is None:
            raise BadValue("gave an action mask at first, but none now")
        try:
            if isinstance(mask, dict):
                mask = [pick(mask, path) for path in self._choice_paths]
            flat = _flatten(mask).astype(bool)
        except (KeyError, IndexError, TypeError, ValueError):
            raise BadValue(f"gave an action mask that does not fit {self._space}") from None
        if flat.size != self.layout.logits:
            raise BadValue(
                f"gave an action mask of {flat.size} entries, "
                f"but {self._space} has {self.layout.logits} options"
            )
        allowed = np.logical_or.reduceat(flat, self.first_options)
        if not allowed.all():
            raise BadValue(
                f"gave a mask that allows no value of {self._choice_names[allowed.argmin()]}. "
                "Allow one, or end the episode"
            )
        return flat


def _flatten(mask: Any) -> np.ndarray:
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        return np.concatenate([_flatten(item) for item in mask if item is not None])
    return np.ravel(mask)


def _options(space: spaces.Space[Any], name: str) -> list[int]:
    """Return the number of options of each choice in a leaf; a Box has none."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    if isinstance(space, spaces.Box):
        return []
    raise UsageError(
        f"{name} is a {type(space).__name__} space, which has no fixed numeric form. "
        "Turn it into a Discrete or a Box with --wrapper module:Class."
    )


def _decoder(space: Any, columns: slice, width: int) -> _Decoder:
    shape, dtype = (-1, *space.shape), space.dtype
    if isinstance(space, spaces.Box):
        whole, is_the_row = dtype.kind != "f", space.shape == (width,)

        @cache
        def bounds(count: int) -> tuple[np.ndarray, ...]:
            """Numpy is several times faster on small arrays when it need not broadcast."""
            return tuple(np.repeat(bound[None], count, 0) for bound in (space.low, space.high))

        def decode_box(rows: np.ndarray) -> np.ndarray:
            values = rows if is_the_row else rows[:, columns].reshape(shape)
            low, high = bounds(len(rows))
            values = np.minimum(np.maximum(np.rint(values) if whole else values, low), high)
            return values if values.dtype is dtype else values.astype(dtype)

        return decode_box
    start = getattr(space, "start", 0)
    if np.any(start):
        return lambda rows: (rows[:, columns].reshape(shape).astype(np.int64) + start).astype(dtype)
    if not space.shape:
        return lambda rows: rows[:, columns.start].astype(dtype)
    return lambda rows: rows[:, columns].reshape(shape).astype(dtype)
