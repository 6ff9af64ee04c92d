"""Turns stored frame stacks into the numbers that the networks take."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.core.types import ObservationPart
from a2c_ppo_acktr.maths.moments import NORMALISED_LIMIT, RobustMeanStd, RunningMeanStd


class ObservationNormaliser(nn.Module):
    """Scales ``[B, frames, *shape]`` stacks, and merges their frames, oldest first.

    Vectors become ``[B, frames * D]``, and images ``[B, frames * C, H, W]``. The statistics change
    only in ``observe``, so a rollout is collected and learned from under the same ones.
    """

    def __init__(
        self,
        parts: Sequence[ObservationPart],
        frame_stack: int,
        normalize: bool,
        robust: bool = False,
    ) -> None:
        super().__init__()
        self.parts, self._frame_stack = parts, frame_stack
        self.moments = nn.ModuleDict(
            {
                str(index): RobustMeanStd(_flags(part))
                if robust
                else RunningMeanStd(part.shape[-1])
                for index, part in enumerate(parts)
                if normalize and part.scale is None
            }
        )

    def shape(self, part: ObservationPart) -> tuple[int, ...]:
        """Return the shape of one row of a part after scaling."""
        return (self._frame_stack * part.shape[-1], *part.shape[:-1])

    def normalised_parts(self) -> Iterator[tuple[ObservationPart, RunningMeanStd]]:
        for index, moments in self.moments.items():
            assert isinstance(moments, RunningMeanStd)
            yield self.parts[int(index)], moments

    def forward(self, obs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Scale the parts that are given. Acting alone needs none of the critic's."""
        obs = dict(obs)
        for part, moments in self.normalised_parts():
            if part.name not in obs:
                continue
            scores = moments.standardise(obs[part.name])
            if self._frame_stack > 1:  # the zeros before an episode's start stay zeros
                is_real = (obs[part.name] != 0).flatten(2).any(2)
                is_real = torch.cat([is_real[:, :-1], torch.ones_like(is_real[:, -1:])], 1)
                scores = scores * is_real.view(*is_real.shape, *[1] * len(part.shape))
            obs[part.name] = scores.clamp(-NORMALISED_LIMIT, NORMALISED_LIMIT)
        return {
            part.name: _as_channels(obs[part.name], part.scale or 1)
            if part.is_image
            else obs[part.name].flatten(1)
            for part in self.parts
            if part.name in obs
        }

    def observe(self, frames: dict[str, Tensor], live: Tensor) -> None:
        """Add ``[T, N, *shape]`` frames to the statistics; an image has one per channel."""
        for part, moments in self.normalised_parts():
            moments.add(*_as_rows(frames[part.name], live))


def _flags(part: ObservationPart) -> Tensor:
    """Mark the columns of a vector that hold a flag or a one-hot code."""
    flags = torch.zeros(part.shape[-1], dtype=torch.bool)
    for leaf in part.leaves:
        if leaf.columns is not None:
            flags[leaf.columns] = leaf.is_binary
    return flags


def _as_rows(frames: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``[rows, features]`` and a weight for each row. Every pixel is a row."""
    rows = frames.reshape(live.numel(), -1, frames.shape[-1])
    return rows.flatten(0, 1), live.reshape(-1, 1).expand(rows.shape[:2]).flatten()


def _as_channels(stacks: Tensor, scale: float) -> Tensor:
    """Return ``[B, frames * C, H, W]``, channels-last in memory, where convolutions are fastest."""
    pixels = torch.cat(stacks.unbind(1), -1).float()
    return (pixels if scale == 1 else pixels.div_(scale)).permute(0, 3, 1, 2)
