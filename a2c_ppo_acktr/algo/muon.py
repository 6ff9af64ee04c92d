"""Muon (Jordan et al. 2024): momentum whose singular values are all brought near 1.

Torch's own iterates in bfloat16, which many processors only emulate, and takes no convolutions.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMS_SIZE = (
    0.2  # the root mean square of Adam's step, so that one rate suits both (Liu et al. 2025)
)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Roughly ``U Vᵀ`` of ``U S Vᵀ``, by ``X <- a X + (b G + c G²) X`` with ``G = X Xᵀ``."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), result = _QUINTIC, matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = result @ result.T
        result = torch.addmm(result, torch.addmm(gram, gram, gram, beta=b, alpha=c), result, beta=a)
    return result


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, {"lr": 0.0, "capturable": False})

    def _init_group(self, group: dict[str, Any]) -> None:
        """Named as in torch's optimisers, so that a tracer can make the state before a step."""
        for weight in group["params"]:
            if weight.grad is not None and not self.state[weight]:
                self.state[weight] |= {"step": torch.zeros(()), "exp_avg": torch.zeros_like(weight)}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        self._init_group(group)
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            state["step"] += 1
            momentum = state["exp_avg"].lerp_(weight.grad, 1 - _MOMENTUM)
            step = orthogonalised(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))  # Nesterov's
            size = _ADAMS_SIZE * max(step.shape) ** 0.5
            weight.sub_(group["lr"] * size * step.reshape(weight.shape))
