"""Reads observations and decodes actions in torch, for tensor environments and exported files.

Only shapes and types are looked at, so it never waits for a device, and it can be traced.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.core.types import GroupSpec, Leaf, ObservationPart, permuted
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.casts import BadValue
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.envs.spaces import assemble, pick

_RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


def unpacked(result: Any, method: str) -> tuple[Any, ...]:
    """Return the result of ``reset`` or ``step``, once it is known to have the right parts."""
    names = _RESULTS[method]
    if not isinstance(result, tuple) or len(result) != len(names):
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise BadValue(f"must return ({', '.join(names)}) from {method}, not {found}")
    if type(result[-1]) is not dict and not isinstance(result[-1], Mapping):
        raise BadValue(
            f"returned a {type(result[-1]).__name__} as the info of {method}, not a dict"
        )
    return result


def checker(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, like: Any
) -> Callable[[Any], Any]:
    """Return what checks a tensor, and gives it as the same kind of array as ``like``.

    Any float type does for another.
    """
    if isinstance(like, Tensor):
        return lambda value: _checked(value, name, shape, dtype, like.device)
    sample, device = torch.zeros(0, dtype=dtype).numpy(), torch.device("cpu")

    def check_on_host(value: Any) -> Any:
        try:  # numpy answers these questions several times faster than torch does
            array = Tensor.numpy(value)
            if array.shape == shape and array.dtype is sample.dtype:
                return array
        except (TypeError, RuntimeError):
            pass
        return _checked(value, name, shape, dtype, device).numpy()

    return check_on_host


def _checked(
    value: Any, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Any:
    if not isinstance(value, Tensor):
        raise BadValue(f"returned a {type(value).__name__} as {name}, not a torch tensor")
    if value.shape != shape:
        raise BadValue(f"returned {name} with shape {tuple(value.shape)}, not {shape}")
    if value.dtype is not dtype:
        if not (value.is_floating_point() and dtype.is_floating_point):
            raise BadValue(f"returned {name} as {value.dtype}, not {dtype}")
        value = value if value.dtype.itemsize >= 4 else value.float()  # numpy has no bfloat16
    if value.device != device:
        raise BadValue(f"returned {name} on the device {value.device}, not on {device}")
    return value.detach() if value.requires_grad else value


def observation_writer(
    spec: GroupSpec, parts: dict[str, Any], label: str = ""
) -> Callable[[Any], None]:
    """Return ``write(observations)`` into ``[slots, *shape]`` arrays, one for each part."""
    targets = []
    for leaf in ObservationCodec(spec.observation_space, spec.reading).leaves:
        rows, part = parts[leaf.part], next(p for p in spec.parts if p.name == leaf.part)
        form = (len(rows), *leaf.space.shape), torch_dtype(leaf.space), rows
        place = rows if leaf.columns is None else rows[:, leaf.columns]
        name = label + leaf.name
        targets.append((leaf.path, name, checker(name, *form), leaf_reader(leaf, part), place))

    def write(observations: Any) -> None:
        for path, name, check, read, target in targets:
            try:
                value = pick(observations, path)
            except (KeyError, IndexError, TypeError):
                raise BadValue(f"returned no {name}, which the space declares") from None
            target[...] = read(check(value))

    return write


def action_decoder(
    spec: GroupSpec, device: torch.device, on_host: bool = False
) -> Callable[[Any], Any]:
    """Return a function from ``[slots, width]`` action rows to new tensors for the environment."""
    codec = ActionCodec(spec.action_space)
    if on_host and codec.leaves[0][0] is spec.action_space:
        return lambda rows: torch.from_numpy(codec.decode(rows))
    decoders = [leaf_decoder(space, columns, device) for space, columns in codec.leaves]
    return lambda rows: assemble(
        spec.action_space, (decode(torch.as_tensor(rows)) for decode in decoders)
    )


def leaf_reader(leaf: Leaf, part: ObservationPart) -> Callable[[Any], Any]:
    """Return a function from a batch of one raw leaf to its image, or its part of the vector."""
    space = leaf.space
    if list(leaf.axes) != sorted(leaf.axes):
        return lambda value: permuted(value, leaf.axes).reshape(-1, *part.shape)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        shape = part.shape if part.is_image else (spaces.flatdim(space),)
        if space.shape == shape:
            return lambda value: value
        return lambda value: value.reshape(-1, *shape)
    # One-hot: a column is 1 where the entry that owns it equals its option.
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    starts = np.ravel(space.start).tolist()
    owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    options = torch.cat([torch.arange(n) + start for n, start in zip(counts, starts, strict=True)])
    return lambda value: value.reshape(-1, len(counts)).long().index_select(1, owners) == options


def torch_dtype(space: Any) -> torch.dtype:
    return getattr(torch, space.dtype.name)


def leaf_decoder(space: Any, columns: slice, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function from ``[B, width]`` action rows to one leaf of the action space."""
    shape, dtype = (-1, *space.shape), torch_dtype(space)
    if isinstance(space, spaces.Box):
        # Float32 would round some bounds outwards.
        exact = torch.float32 if dtype == torch.float32 else torch.float64
        low, high = (torch.tensor(end, dtype=exact).to(device) for end in (space.low, space.high))

        def decode_box(rows: Tensor) -> Tensor:
            values = rows[:, columns].reshape(shape).to(exact)
            values = values if dtype.is_floating_point else values.round()
            return values.clamp(low, high).to(dtype)

        return decode_box
    if np.any(getattr(space, "start", 0)):
        start = torch.tensor(space.start, dtype=torch.int64).to(device)
        return lambda rows: (rows[:, columns].reshape(shape).long() + start).to(dtype)
    return lambda rows: rows[:, columns].reshape(shape).to(dtype)
