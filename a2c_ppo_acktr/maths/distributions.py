"""The distribution over any action: independent categoricals, then the continuous values.

It draws nothing itself. A sample is a function of noise, so acting can be traced and repeated.
"""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from a2c_ppo_acktr.core.types import ActionLayout

MASKED_LOGIT = -1e9  # finite, so that 0 * log(0) in the entropy is 0 and not NaN
LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


def draw_noise(
    noise: Tensor, layout: ActionLayout, generator: torch.Generator, step: int = 0
) -> None:
    """Fill a rollout's ``[T, N, noise_width]``, or the ``[N, noise_width]`` of its step ``step``.

    The logits get Gumbel noise, and the rest is normal. That is new every ``layout.hold`` steps.
    """
    if layout.logits:
        uniform = noise[..., : layout.logits].uniform_(1e-20, 1, generator=generator)
        uniform.log_().neg_().log_().neg_()
    normals = noise[..., layout.logits :]
    if not normals.numel() or step % layout.hold:
        return
    if layout.hold == 1 or noise.dim() == 2:
        normals.normal_(generator=generator)
        return
    for held in normals.split(min(layout.hold, len(normals))):
        held[1:] = held[0].normal_(generator=generator)


class Continuous(Protocol):
    """Independent distributions over ``[B, C]`` values. Every result is ``[B, C]`` too."""

    def sample(self, noise: Tensor) -> Tensor:
        """Draw values from standard normal numbers. Zeros give the deterministic action."""

    def log_prob(self, values: Tensor) -> Tensor: ...

    def entropy(self) -> Tensor: ...

    def kl(self, other: Any) -> Tensor: ...


class ActionDistribution:
    """The distribution of ``[B, width]`` actions: their choices, then their continuous values.

    ``logits`` is ``[B, logits]``. ``mask`` has a flag for each of those, or no columns.
    """

    def __init__(
        self,
        layout: ActionLayout,
        logits: Tensor,
        mask: Tensor | None,
        continuous: Continuous | None,
    ) -> None:
        self._layout, self._logits, self.continuous = layout, logits, continuous
        if mask is not None and mask.shape[1]:
            logits = logits.masked_fill(~mask, MASKED_LOGIT)
        choices = logits.split(list(layout.choices), 1) if layout.choices else ()
        self.log_probabilities = [choice.log_softmax(1) for choice in choices]

    def sample(self, noise: Tensor) -> Tensor:
        """Return ``[B, width]`` actions. Zero noise gives the deterministic one.

        The largest of log-probability plus Gumbel noise is a draw from a categorical.
        """
        layout = self._layout
        *gumbels, normals = noise.split([*layout.choices, noise.shape[1] - layout.logits], 1)
        columns = [
            (log_probabilities + gumbel).argmax(1, keepdim=True).to(noise.dtype)
            for log_probabilities, gumbel in zip(self.log_probabilities, gumbels, strict=True)
        ]
        if self.continuous is not None:
            columns.append(self.continuous.sample(normals))
        return torch.cat(columns, 1)

    def mode(self) -> Tensor:
        """Return the ``[B, width]`` deterministic actions, which evaluation plays by default."""
        rows = self._logits.shape[0]  # len would fix the batch size of an exported network
        return self.sample(self._logits.new_zeros(rows, self._layout.noise_width))

    def log_prob(self, actions: Tensor) -> Tensor:
        """Return the ``[B]`` log-probabilities of ``[B, width]`` actions."""
        terms = [
            log_probabilities.gather(1, actions[:, column, None].long())
            for column, log_probabilities in enumerate(self.log_probabilities)
        ]
        if self.continuous is not None:
            terms.append(self.continuous.log_prob(actions[:, len(terms) :]))
        return torch.cat(terms, 1).sum(1)

    def entropy(self) -> Tensor:
        terms = [-each.exp() * each for each in self.log_probabilities]
        if self.continuous is not None:
            terms.append(self.continuous.entropy())
        return torch.cat(terms, 1).sum(1)

    def kl(self, other: "ActionDistribution") -> Tensor:
        """Return the ``[B]`` ``KL(self || other)``. Both need the same kind and mask."""
        pairs = zip(self.log_probabilities, other.log_probabilities, strict=True)
        terms = [ours.exp() * (ours - theirs) for ours, theirs in pairs]
        if self.continuous is not None:
            terms.append(self.continuous.kl(other.continuous))
        return torch.cat(terms, 1).sum(1)
