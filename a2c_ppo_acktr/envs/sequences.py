"""Gives a ``Sequence`` a fixed size: its items, padded, and a mask of those that are there."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.envs.casts import BadValue
from a2c_ppo_acktr.envs.spaces import Path, assemble, leaves, path_name, pick


def has_sequences(space: spaces.Space[Any]) -> bool:
    return any(isinstance(leaf, spaces.Sequence) for _, leaf in leaves(space))


def refuse_sequences(space: spaces.Space[Any], env_name: str) -> None:
    """Refuse them for a backend that hands over the observations of a batch as arrays."""
    if has_sequences(space):
        raise UsageError(
            f"{env_name} observes a Sequence, and a batch of those is no array. "
            "Use --env-backend gymnasium, or pad it to a Box."
        )


def padded_space(space: spaces.Space[Any], length: int) -> spaces.Space[Any]:
    """Return the space with a Dict of ``items`` and ``mask`` in place of each Sequence."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, padded_space(child, length)) for key, child in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(padded_space(child, length) for child in space)
    if isinstance(space, spaces.Sequence):
        items = batch_space(space.feature_space, length)
        return spaces.Dict(items=items, mask=spaces.Box(0, 1, (length,), bool))
    return space


def padded(space: spaces.Space[Any], value: Any, length: int, path: Path = ()) -> Any:
    """Turn a member of ``space`` into one of ``padded_space(space, length)``."""
    try:
        if isinstance(space, spaces.Dict):
            present = (key for key in space if key in value)
            return {key: padded(space[key], value[key], length, (*path, key)) for key in present}
        if isinstance(space, spaces.Tuple):
            return tuple(padded(x, value[i], length, (*path, i)) for i, x in enumerate(space))
        return _pad(space, value, length, path) if isinstance(space, spaces.Sequence) else value
    except BadValue:
        raise
    except (LookupError, TypeError, ValueError):
        name = path_name("observation", path)
        raise BadValue(f"returned {name} as {value!r:.60}, which is not in {space}") from None


def _pad(space: spaces.Sequence, value: Any, length: int, path: Path) -> dict[str, Any]:
    arrays, count = [], 0
    for inner, leaf in leaves(space.feature_space):
        items = pick(value, inner) if space.stack else [pick(item, inner) for item in value]
        if (count := len(items)) > length:
            raise BadValue(
                f"returned {path_name('observation', path)} with {count:,} items, which is more "
                f"than --max-items {length}. Raise that"
            )
        array = np.full((length, *(leaf.shape or ())), getattr(leaf, "start", 0), float)
        if count and not isinstance(leaf, spaces.Text):
            array[:count] = items
        arrays.append(array)
    return {"items": assemble(space.feature_space, iter(arrays)), "mask": np.arange(length) < count}
