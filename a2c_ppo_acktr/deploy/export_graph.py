"""A policy as one tensor function: raw observations and state in, actions and state out."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.core.types import PolicyInput
from a2c_ppo_acktr.deploy.acting import ActingNetwork
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.spaces import Path, leaves
from a2c_ppo_acktr.envs.tensor.codecs import leaf_decoder, leaf_reader, torch_dtype
from a2c_ppo_acktr.policy.action_scale import ActionScale
from a2c_ppo_acktr.runs.policies import SavedPolicy


class PolicyGraph(nn.Module):
    """Takes the deterministic action. Each state input ``x`` has an output ``next_x``."""

    def __init__(self, saved: SavedPolicy) -> None:
        super().__init__()
        self.network = network = ActingNetwork(saved).requires_grad_(False)
        self._spec, self._scale = saved.spec, ActionScale(saved.spec, saved.config.scale_actions)
        # The mask has an input of its own, unless a single agent finds it in its observation.
        place = None if saved.config.multi_agent else saved.spec.observed_mask
        self._masked = saved.spec.actions.masked and not (place and place[0] == "vector")
        observed, action_space = network.actor_leaves, saved.spec.action_space
        self._readers = [leaf_reader(leaf, network.parts[leaf.part]) for leaf in observed]
        cpu = torch.device("cpu")
        self._decoders = [leaf_decoder(*leaf, cpu) for leaf in ActionCodec(action_space).leaves]
        self._leaves = dict(
            zip(_names("observation", (leaf.path for leaf in observed)), observed, strict=True)
        )
        self._action_names = _names("action", (path for path, _ in leaves(action_space)))
        self._parts = [name for name, part in network.parts.items() if not part.critic_only]
        stacked = self._parts if network.module.frame_stack > 1 else []
        paths = [(part,) if len(stacked) > 1 else () for part in stacked]
        self._stack_names = dict(zip(stacked, _names("frames", paths), strict=True))
        self.eval()

    def blank_inputs(self, rows: int) -> dict[str, Tensor]:
        network = self.network
        inputs = {
            name: torch.zeros(rows, *leaf.space.shape, dtype=torch_dtype(leaf.space))
            for name, leaf in self._leaves.items()
        }
        if self._masked:
            inputs["action_mask"] = torch.ones(rows, network.module.layout.logits, dtype=torch.bool)
        stacks = network.empty_stacks(rows)
        inputs |= {name: stacks[part] for part, name in self._stack_names.items()}
        if network.module.memory_size:
            inputs["memory"] = torch.zeros(rows, network.module.memory_size)
        return inputs

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        network, batch = self.network, next(iter(inputs.values())).shape[0]
        pieces: dict[str, list[Tensor]] = {part: [] for part in self._parts}
        for (name, leaf), read in zip(self._leaves.items(), self._readers, strict=True):
            dtype = getattr(torch, network.parts[leaf.part].dtype)
            pieces[leaf.part].append(read(inputs[name]).to(dtype))
        # The critic gets zeros for what only it sees. No output needs it, so it is left out.
        stacks = network.empty_stacks(batch) | network.push(
            {part: inputs[name] for part, name in self._stack_names.items()},
            {part: torch.cat(columns, 1) for part, columns in pieces.items()},
        )
        # The reshape tells the tracer that there are as many memories as rows, so one step.
        memory = inputs.get("memory", torch.zeros(batch, 0))
        memory = memory.reshape(batch, network.module.memory_size)
        first = ~memory.any(1) if "memory" in inputs else torch.zeros(batch, dtype=torch.bool)
        newest = {name: stack[:, -1] for name, stack in stacks.items()}
        mask = inputs["action_mask"] if self._masked else self._spec.mask_in(newest)
        mask = torch.zeros(batch, 0, dtype=torch.bool) if mask is None else mask
        rows, _, _, memory = network.module.act(
            PolicyInput(stacks, first, mask, memory),
            torch.zeros(batch, network.module.noise_layout.noise_width),
        )
        rows = self._scale.to_env(rows)
        outputs = dict(
            zip(self._action_names, (each(rows) for each in self._decoders), strict=True)
        )
        outputs |= {f"next_{name}": stacks[part] for part, name in self._stack_names.items()}
        return outputs | ({"next_memory": memory} if "memory" in inputs else {})


def _names(root: str, paths: Iterable[Path]) -> list[str]:
    """Return distinct identifiers, since a ``.pt2`` program takes its inputs as keywords."""
    names: list[str] = []
    for path in paths:
        name = re.sub(r"\W", "_", "_".join([root, *map(str, path)]), flags=re.ASCII)
        while name in names or name == "action_mask":
            name += "_"
        names.append(name)
    return names
