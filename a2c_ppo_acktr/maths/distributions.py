"""The distribution over any action: independent categoricals, then a diagonal Gaussian."""

import math

import torch
from torch import Tensor

from a2c_ppo_acktr.core.types import ActionLayout

MASKED_LOGIT = -1e9  # finite, so that 0 * log(0) in the entropy is 0 and not NaN
LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


def draw_noise(noise: Tensor, layout: ActionLayout, generator: torch.Generator) -> None:
    """Fill ``[..., outputs]`` with Gumbel noise for the logits and normal noise for the means."""
    if layout.logits:
        uniform = noise[..., : layout.logits].uniform_(1e-20, 1, generator=generator)
        uniform.log_().neg_().log_().neg_()
    if layout.continuous:
        noise[..., layout.logits :].normal_(generator=generator)


class ActionDistribution:
    """From the actor's ``[B, outputs]``; a mask has one flag per logit."""

    def __init__(
        self, layout: ActionLayout, outputs: Tensor, log_std: Tensor, mask: Tensor | None
    ) -> None:
        self._layout = layout
        logits = outputs[:, : layout.logits]
        if layout.masked and mask is not None:
            logits = logits.masked_fill(~mask, MASKED_LOGIT)
        choices = logits.split(list(layout.choices), 1) if layout.choices else ()
        self.log_probabilities = [choice.log_softmax(1) for choice in choices]
        self.mean = outputs[:, layout.logits :]
        self._log_std = log_std

    def sample(self, noise: Tensor) -> Tensor:
        """Return ``[B, width]`` actions. Zero noise gives the likeliest one.

        The largest of log-probability plus Gumbel noise is a draw from a categorical.
        """
        *gumbels, normal = noise.split([*self._layout.choices, self._layout.continuous], 1)
        columns = [
            (log_probabilities + gumbel).argmax(1, keepdim=True).to(noise.dtype)
            for log_probabilities, gumbel in zip(self.log_probabilities, gumbels, strict=True)
        ]
        if self._layout.continuous:
            columns.append(self.mean + self._log_std.exp() * normal)
        return torch.cat(columns, 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        terms = [
            log_probabilities.gather(1, actions[:, column, None].long())
            for column, log_probabilities in enumerate(self.log_probabilities)
        ]
        if self._layout.continuous:
            scores = (actions[:, len(terms) :] - self.mean) / self._log_std.exp()
            terms.append(-0.5 * scores.square() - self._log_std - LOG_SQRT_TWO_PI)
        return torch.cat(terms, 1).sum(1)

    def entropy(self) -> Tensor:
        terms = [-each.exp() * each for each in self.log_probabilities]
        if self._layout.continuous:
            terms.append((self._log_std + 0.5 + LOG_SQRT_TWO_PI).expand_as(self.mean))
        return torch.cat(terms, 1).sum(1)
