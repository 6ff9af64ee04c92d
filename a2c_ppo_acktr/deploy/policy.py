"""A saved policy as a function from an observation to an action, and the network behind it."""

import dataclasses
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from a2c_ppo_acktr.config.fields import resolved
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.observations import BadValue, ObservationCodec, find_non_finite
from a2c_ppo_acktr.maths.distributions import ActionDistribution, draw_noise
from a2c_ppo_acktr.rollout.frames import push_frame
from a2c_ppo_acktr.runs.policies import SavedPolicy, read_policy, rebuild_policy


class ActingNetwork(nn.Module):
    """The caller keeps the frame stacks and the memory. Both are zeros when an episode starts."""

    def __init__(self, saved: SavedPolicy) -> None:
        super().__init__()
        whole = rebuild_policy(saved).requires_grad_(False)
        self.scaler, self.encoder, self.memory = whole.scaler, whole.encoder, whole.memory
        self.actor, self.log_std = whole.actor, whole.log_std
        # A mask that is given is obeyed, whether or not the training had one.
        self.layout = dataclasses.replace(whole.layout, masked=True)
        self.parts = {part.name: part for part in saved.spec.parts if not part.critic_only}
        self.codec = ObservationCodec(saved.spec.observation_space, saved.config.private_keys)
        self.codec.leaves = [leaf for leaf in self.codec.leaves if leaf.part in self.parts]
        self.frame_stack, self.memory_size = resolved(saved.config.frame_stack), whole.memory_size
        self.eval()

    def empty_stacks(self, rows: int) -> dict[str, Tensor]:
        return {
            name: torch.zeros(rows, self.frame_stack, *part.shape, dtype=getattr(torch, part.dtype))
            for name, part in self.parts.items()
        }

    def push(self, stacks: dict[str, Tensor], frames: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.frame_stack == 1:
            return {name: frame[:, None] for name, frame in frames.items()}
        return {name: push_frame(stacks[name], frame) for name, frame in frames.items()}

    def forward(
        self, stacks: dict[str, Tensor], memory: Tensor, mask: Tensor | None, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return flat action rows, not yet clipped, and the next memory."""
        features = self.encoder(self.scaler(stacks))
        if self.memory is not None:
            features, memory = self.memory.step(features, memory)
        distribution = ActionDistribution(self.layout, self.actor(features), self.log_std, mask)
        return distribution.sample(noise), memory


class Policy:
    """Acts in one environment, on the CPU. ``load_policy`` makes one."""

    def __init__(self, saved: SavedPolicy, deterministic: bool, seed: int | None) -> None:
        self.observation_space = saved.spec.observation_space
        self.action_space = saved.spec.action_space
        self._network = ActingNetwork(saved)
        self._actions = ActionCodec(self.action_space, saved.spec.actions.masked)
        self._frames = {
            name: np.zeros((1, *part.shape), part.dtype)
            for name, part in self._network.parts.items()
        }
        self._write = self._network.codec.writer(self._frames)
        self._noise = torch.zeros(1, self._actions.layout.outputs)
        self._generator = None
        if not deterministic:
            self._generator = torch.Generator()
            self._generator.manual_seed(self._generator.seed() if seed is None else int(seed))
        self.reset()

    def reset(self) -> None:
        """Forget the frame stack and the recurrent state. Call it at every ``env.reset()``."""
        self._stacks = self._network.empty_stacks(1)
        self._memory = torch.zeros(1, self._network.memory_size)

    @torch.no_grad()
    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """Return a member of the action space, for one observation as the environment gave it."""
        try:
            frames, mask = self._read(observation), self._flat_mask(action_mask)
        except BadValue as error:
            raise UsageError(f"The policy cannot act: the environment {error}.") from None
        if self._generator is not None:
            draw_noise(self._noise, self._actions.layout, self._generator)
        self._stacks = self._network.push(self._stacks, frames)
        rows, self._memory = self._network(self._stacks, self._memory, mask, self._noise)
        return self._actions.decode(rows.numpy())[0]

    def _read(self, observation: Any) -> dict[str, Tensor]:
        self._write(0, observation)
        if found := find_non_finite(self._frames):
            raise BadValue(found[1])
        return {name: torch.from_numpy(frame) for name, frame in self._frames.items()}

    def _flat_mask(self, mask: Any) -> Tensor | None:
        layout = self._actions.layout
        if mask is None and layout.masked:
            raise UsageError(
                "This policy was trained with action masks, and would choose forbidden actions "
                'without one. Call policy(observation, info["action_mask"]).'
            )
        if mask is None:
            return None
        if not layout.choices:
            raise UsageError(f"{self.action_space} has no options to mask. Leave out action_mask.")
        return torch.from_numpy(self._actions.flat_mask(mask))[None]


def load_policy(
    run: str | os.PathLike[str],
    *,
    best: bool = False,
    deterministic: bool = True,
    seed: int | None = None,
    group: str | None = None,
) -> Policy:
    """Load a run folder's latest or ``best`` policy, or a checkpoint or policy file.

    It takes the likeliest action. With ``deterministic=False`` it samples, from ``seed``.
    If the run trained several groups of agents, ``group`` names one.
    """
    return Policy(read_policy(run, best, group), deterministic, seed)
