"""A policy as one tensor function: raw observations and state in, actions and state out.

It does in torch what ``envs.observations`` and ``envs.actions`` do in numpy, so it can be traced.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from a2c_ppo_acktr.deploy.policy import ActingNetwork
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.observations import Leaf
from a2c_ppo_acktr.envs.spaces import Path, leaves
from a2c_ppo_acktr.runs.policies import SavedPolicy


class PolicyGraph(nn.Module):
    """Takes the likeliest action. Each state input ``x`` has an output ``next_x``."""

    def __init__(self, saved: SavedPolicy) -> None:
        super().__init__()
        self.network = network = ActingNetwork(saved)
        self._masked = saved.spec.actions.masked
        observed, action_space = network.codec.leaves, saved.spec.action_space
        self.readers = nn.ModuleList(_Reader(leaf, network) for leaf in observed)
        self.writers = nn.ModuleList(_Writer(*leaf) for leaf in ActionCodec(action_space).leaves)
        self._leaves = dict(
            zip(_names("observation", (leaf.path for leaf in observed)), observed, strict=True)
        )
        self._action_names = _names("action", (path for path, _ in leaves(action_space)))
        stacked = list(network.parts) if network.frame_stack > 1 else []
        paths = [(part,) if len(stacked) > 1 else () for part in stacked]
        self._stack_names = dict(zip(stacked, _names("frames", paths), strict=True))
        self.eval()

    def blank_inputs(self, rows: int) -> dict[str, Tensor]:
        network = self.network
        inputs = {
            name: torch.zeros(rows, *leaf.space.shape, dtype=_torch_type(leaf.space.dtype))
            for name, leaf in self._leaves.items()
        }
        if self._masked:
            inputs["action_mask"] = torch.ones(rows, network.layout.logits, dtype=torch.bool)
        stacks = network.empty_stacks(rows)
        inputs |= {name: stacks[part] for part, name in self._stack_names.items()}
        if network.memory_size:
            inputs["memory"] = torch.zeros(rows, network.memory_size)
        return inputs

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        pieces: dict[str, list[Tensor]] = {part: [] for part in self.network.parts}
        for (name, leaf), read in zip(self._leaves.items(), self.readers, strict=True):
            pieces[leaf.part].append(read(inputs[name]))
        stacks = self.network.push(
            {part: inputs[name] for part, name in self._stack_names.items()},
            {part: torch.cat(columns, 1) for part, columns in pieces.items()},
        )
        batch = next(iter(inputs.values())).shape[0]
        rows, memory = self.network(
            stacks,
            inputs.get("memory", torch.zeros(batch, 0)),
            inputs.get("action_mask"),
            torch.zeros(batch, self.network.layout.outputs),
        )
        outputs = {
            name: write(rows) for name, write in zip(self._action_names, self.writers, strict=True)
        }
        outputs |= {f"next_{name}": stacks[part] for part, name in self._stack_names.items()}
        return outputs | ({"next_memory": memory} if "memory" in inputs else {})


class _Reader(nn.Module):
    """From a batch of one raw leaf to its image, or to its columns of the vector."""

    owners: Tensor
    options: Tensor

    def __init__(self, leaf: Leaf, network: ActingNetwork) -> None:
        super().__init__()
        self._leaf, self._part, space = leaf, network.parts[leaf.part], leaf.space
        self._one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        if self._one_hot:  # a column is 1 where the entry that owns it equals its option
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            owners = np.repeat(np.arange(len(counts)), counts.tolist())
            offsets = np.concatenate([np.arange(int(count)) for count in counts])
            options = np.ravel(space.start).astype(np.int64)[owners] + offsets
            self.register_buffer("owners", torch.tensor(owners))
            self.register_buffer("options", torch.tensor(options))

    def forward(self, value: Tensor) -> Tensor:
        if self._leaf.channels_first:
            value = value.permute(0, 2, 3, 1)
        elif self._part.is_image:
            value = value.reshape(-1, *self._part.shape)
        else:
            value = value[..., None].flatten(1)
        if self._one_hot:
            value = value.long().index_select(1, self.owners) == self.options
        return value.to(getattr(torch, self._part.dtype))


class _Writer(nn.Module):
    """From flat action rows to a batch of members of one leaf of the action space."""

    low: Tensor
    high: Tensor
    start: Tensor

    def __init__(self, space: Any, columns: slice) -> None:
        super().__init__()
        self._space, self._columns = space, columns
        if isinstance(space, spaces.Box):
            exact = np.promote_types(space.dtype, np.float32)
            self.register_buffer("low", torch.tensor(space.low.astype(exact)))
            self.register_buffer("high", torch.tensor(space.high.astype(exact)))
        else:
            start = np.asarray(getattr(space, "start", 0), np.int64)
            self.register_buffer("start", torch.tensor(start))

    def forward(self, rows: Tensor) -> Tensor:
        values = rows[:, self._columns].reshape(-1, *self._space.shape)
        if isinstance(self._space, spaces.Box):
            values = values if self._space.dtype.kind == "f" else values.round()
            values = values.to(self.low.dtype).maximum(self.low).minimum(self.high)
        else:
            values = values.long() + self.start
        return values.to(_torch_type(self._space.dtype))


def _torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def _names(root: str, paths: Iterable[Path]) -> list[str]:
    """Distinct identifiers, since a ``.pt2`` program takes its inputs as keyword arguments."""
    names: list[str] = []
    for path in paths:
        name = re.sub(r"\W", "_", "_".join([root, *map(str, path)]), flags=re.ASCII)
        while name in names or name == "action_mask":
            name += "_"
        names.append(name)
    return names
