"""Per-row losses. All arguments and results are ``[B]``."""

from typing import Any

import torch
from torch import Tensor

Scalar = Any  # a float, or a tensor of one where a CUDA graph must see it change


def clipped_surrogate(ratios: Tensor, advantages: Tensor, clip: Scalar) -> Tensor:
    """Return ``-min(r A, clip(r, 1 - c, 1 + c) A)`` (Schulman et al. 2017, equation 7)."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def spo_surrogate(ratios: Tensor, advantages: Tensor, clip: Scalar) -> Tensor:
    """Return ``-r A + |A| (r - 1)² / 2c``, least at ``r = 1 + c sign(A)`` (Xie et al. 2025)."""
    return advantages.abs() * (ratios - 1).square() / (2 * clip) - ratios * advantages


SURROGATES = {"clip": clipped_surrogate, "spo": spo_surrogate}


def clipped_value_error(
    values: Tensor, old_values: Tensor, returns: Tensor, clip: Scalar
) -> Tensor:
    """Return the larger squared error: of the value, or of it clipped to ``old ± clip``."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square())


def kl_estimate(log_ratios: Tensor) -> Tensor:
    """Return ``r - 1 - log r``, an unbiased estimate of KL(old || new) that is never negative."""
    return log_ratios.expm1() - log_ratios
