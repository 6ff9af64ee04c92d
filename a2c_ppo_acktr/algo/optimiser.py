"""The gradient step: differentiate, clip, and update the weights."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.algo.muon import muon_step
from a2c_ppo_acktr.config.views import AlgorithmConfig
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.types import State, Stateful

_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0}
_ADAM |= {"amsgrad": False, "maximize": False}
_MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "rmsprop": ("square_avg",)}


class Optimiser(Stateful, Protocol):
    def step(self, loss: Tensor, lr: float | Tensor) -> Tensor:
        """Optimise the loss, and return the norm of its gradient."""


def trainable(policy: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in policy.named_parameters() if p.requires_grad and p.numel()}


class TorchOptimiser:
    """Adam, RMSprop, or Muon for the hidden layers beside Adam for the rest.

    All its state is in tensors that exist from the start, so every step can be the same recording.
    """

    def __init__(
        self,
        network: nn.Module | Mapping[str, nn.Parameter],
        kind: str,
        eps: float,
        max_norm: float = math.inf,
        alpha: float = AlgorithmConfig.alpha,
        weight_decay: float = 0.0,
    ) -> None:
        self._parameters = trainable(network) if isinstance(network, nn.Module) else dict(network)
        self._kind, self._eps, self._alpha = kind, eps, alpha
        self.max_norm, self.weight_decay = max_norm, weight_decay
        self._hidden = _hidden_weights(self._parameters) if kind == "muon" else set()
        self._moments = {
            moment: {name: torch.zeros_like(each) for name, each in self._parameters.items()}
            for moment in _MOMENTS["adam" if kind == "muon" else kind]
        }
        self._one = torch.ones((), device=next(iter(self._parameters.values())).device)
        self._counts = {name: torch.zeros_like(self._one) for name in self._parameters}

    def step(self, loss: Tensor, lr: float | Tensor) -> Tensor:
        """Optimise the loss, and return the gradient's norm before clipping."""
        for parameter in self._parameters.values():
            parameter.grad = None
        loss.backward()
        found = ((name, parameter.grad) for name, parameter in self._parameters.items())
        gradients = {name: gradient for name, gradient in found if gradient is not None}
        with torch.no_grad():
            distributed.average_in_place(list(gradients.values()))
            norm = _clip(list(gradients.values()), self.max_norm)
            self._descend(gradients, self._one * lr)
        return norm

    def _descend(self, gradients: dict[str, Tensor], lr: Tensor) -> None:
        """Take a step for each parameter that has a gradient."""
        weights, moments = self._parameters, self._moments
        torch._foreach_add_([self._counts[name] for name in gradients], 1)
        decayed: list[Tensor] = [
            weights[x] for x in gradients if self.weight_decay and _is_matrix(weights[x])
        ]
        if decayed:
            torch._foreach_mul_(decayed, 1 - lr * self.weight_decay)
        for name in (name for name in gradients if name in self._hidden):
            muon_step(weights[name], gradients[name], moments["exp_avg"][name], lr)
        if not (names := [name for name in gradients if name not in self._hidden]):
            return

        def rest(table: Mapping[str, Tensor]) -> list[Tensor]:
            return [table[name] for name in names]

        if self._kind == "rmsprop":
            squares = rest(moments["square_avg"])
            _rmsprop(rest(weights), rest(gradients), squares, lr, self._alpha, self._eps)
        else:
            state = rest(moments["exp_avg"]), rest(moments["exp_avg_sq"]), (), rest(self._counts)
            torch._fused_adam_(
                rest(weights), rest(gradients), *state, lr=lr, eps=self._eps, **_ADAM
            )

    def state_dict(self) -> State:
        counts = dict(
            zip(self._counts, torch.stack([*self._counts.values()]).long().tolist(), strict=True)
        )
        steps = max(counts.values())
        fewer = {name: count for name, count in counts.items() if count != steps}
        moments = {moment: dict(tensors) for moment, tensors in self._moments.items()}
        return {"steps": steps, "moments": moments} | ({"fewer_steps": fewer} if fewer else {})

    def load_state_dict(self, state: State) -> None:
        for name, count in self._counts.items():
            count.fill_(state.get("fewer_steps", {}).get(name, state["steps"]))
            for moment, tensors in self._moments.items():
                tensors[name].copy_(state["moments"][moment][name])


def _clip(gradients: list[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients down to a joint norm of at most ``max_norm``. Returns the norm before."""
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    if max_norm < math.inf:
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm


def _rmsprop(
    weights: list[Tensor],
    gradients: list[Tensor],
    squares: list[Tensor],
    lr: Tensor,
    alpha: float,
    eps: float,
) -> None:
    """``s = alpha s + (1 - alpha) g²``, and then ``w -= lr g / (sqrt(s) + eps)``."""
    torch._foreach_mul_(squares, alpha)
    torch._foreach_addcmul_(squares, gradients, gradients, 1 - alpha)
    sizes = torch._foreach_add(torch._foreach_sqrt(squares), eps)
    torch._foreach_addcdiv_(weights, torch._foreach_mul(gradients, lr), sizes, -1)


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Average the gradients over the ranks."""
    distributed.average_in_place([p.grad for p in parameters if p.grad is not None])


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.dim() >= 2


def _hidden_weights(parameters: Mapping[str, nn.Parameter]) -> set[str]:
    """Name all weight matrices but the last of the actor and the last of the critic."""
    weights = [name for name, each in parameters.items() if _is_matrix(each) and "weight" in name]
    heads = {name.partition(".")[0]: name for name in weights}
    return {name for name in weights if name not in (heads.get("actor"), heads.get("critic"))}
