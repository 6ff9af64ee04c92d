"""Between an environment's tensors and the packet's. Only shapes and types are looked at."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.observations import BadValue, Leaf, ObservationCodec
from a2c_ppo_acktr.envs.spaces import assemble, pick
from a2c_ppo_acktr.transport.device import numpy_view


def checked(
    value: Any, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Any:
    """Return the tensor's ``numpy_view`` view. Any floating type does for another."""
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
    return numpy_view(value.detach() if value.requires_grad else value)


def observation_writer(
    spec: GroupSpec, critic_keys: Sequence[str], parts: dict[str, Any], label: str = ""
) -> Callable[[Any], None]:
    """Return ``write(observations)`` into ``[slots, *shape]`` tensors, one for each part."""
    targets = []
    for leaf in ObservationCodec(spec.observation_space, critic_keys).leaves:
        place = _place_of(leaf, parts[leaf.part])
        form = tuple(place.shape), _torch_dtype(leaf.space), place.device
        targets.append((leaf.path, label + leaf.name, form, numpy_view(place)))

    def write(observations: Any) -> None:
        for path, name, form, target in targets:
            try:
                value = pick(observations, path)
            except (KeyError, IndexError, TypeError):
                raise BadValue(f"returned no {name}, which the space declares") from None
            target[...] = checked(value, name, *form)

    return write


def action_decoder(spec: GroupSpec, device: torch.device) -> Callable[[Tensor], Any]:
    """Return ``ActionCodec.decode_batch`` for tensors. Its results share no memory with rows."""
    codec = ActionCodec(spec.action_space)
    on_host = isinstance(numpy_view(torch.zeros(0, device=device)), np.ndarray)
    if on_host and codec.leaves[0][0] is spec.action_space:
        return lambda rows: torch.from_numpy(codec.decode(rows.numpy()))
    decoders = [_leaf_decoder(space, columns, device) for space, columns in codec.leaves]
    return lambda rows: assemble(spec.action_space, (decode(rows) for decode in decoders))


def _place_of(leaf: Leaf, part: Tensor) -> Tensor:
    if leaf.channels_first:
        return part.permute(0, 3, 1, 2)
    place = part if leaf.columns is None else part[:, leaf.columns]
    return place.view(len(part), *leaf.space.shape)


def _torch_dtype(space: Any) -> torch.dtype:
    return getattr(torch, space.dtype.name)


def _leaf_decoder(space: Any, columns: slice, device: torch.device) -> Callable[[Tensor], Tensor]:
    shape, dtype = (-1, *space.shape), _torch_dtype(space)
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
