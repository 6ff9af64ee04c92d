"""A saved network outside a rollout, where the caller keeps the frame stacks and the memory."""

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.rollout.frames import push_frame
from a2c_ppo_acktr.runs.policies import SavedPolicy, rebuild_policy


class ActingNetwork(nn.Module):
    """Runs a network one step at a time. Stacks and memory are zeros when an episode starts."""

    def __init__(self, saved: SavedPolicy) -> None:
        super().__init__()
        self.module = rebuild_policy(saved)
        self.parts = {part.name: part for part in saved.spec.parts}
        self.codec = ObservationCodec(saved.spec.observation_space, saved.config.reading)
        self.actor_leaves = [
            leaf for leaf in self.codec.leaves if not self.parts[leaf.part].critic_only
        ]

    def empty_stacks(self, rows: int) -> dict[str, Tensor]:
        depth = self.module.frame_stack
        return {
            name: torch.zeros(rows, depth, *part.shape, dtype=getattr(torch, part.dtype))
            for name, part in self.parts.items()
        }

    def push(self, stacks: dict[str, Tensor], frames: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.module.frame_stack == 1:
            return {name: frame[:, None] for name, frame in frames.items()}
        return {name: push_frame(stacks[name], frame) for name, frame in frames.items()}
