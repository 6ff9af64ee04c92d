"""Muon (Jordan et al. 2024): momentum whose singular values are all brought near 1.

Torch's own iterates in bfloat16, which many processors only emulate, and takes no convolutions.
"""

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
# The root mean square of Adam's step, so that one rate suits both (Liu et al. 2025).
_ADAMS_SIZE = 0.2


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return roughly ``U Vᵀ`` of ``U S Vᵀ``, by ``X <- a X + (b G + c G²) X`` with ``G = X Xᵀ``."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), result = _QUINTIC, matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = result @ result.T
        result = torch.addmm(result, torch.addmm(gram, gram, gram, beta=b, alpha=c), result, beta=a)
    return result


def muon_step(weight: Tensor, gradient: Tensor, momentum: Tensor, lr: Tensor) -> None:
    """Update the momentum and the weight in place. All three have the weight's shape."""
    momentum.lerp_(gradient, 1 - _MOMENTUM)
    step = orthogonalised(gradient.lerp(momentum, _MOMENTUM).flatten(1))  # Nesterov's look ahead
    size = _ADAMS_SIZE * max(step.shape) ** 0.5
    weight.sub_(lr * size * step.reshape(weight.shape))
