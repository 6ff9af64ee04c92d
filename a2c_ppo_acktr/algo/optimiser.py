"""A gradient step with clipping, whose saved state is the same for every engine."""

import math
from collections.abc import Iterable, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.algo.muon import Muon
from a2c_ppo_acktr.config.views import AlgorithmConfig
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.types import (
    State,
    Stateful,
)

ADAM_BETAS = (0.9, 0.999)
MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "rmsprop": ("square_avg",)}


class Optimiser(Stateful, Protocol):
    def step(self, loss: Tensor, lr: float | Tensor) -> Tensor:
        """Optimise the loss, and return the norm of its gradient."""


def trainable(policy: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in policy.named_parameters() if p.requires_grad and p.numel()}


class TorchOptimiser:
    """Adam, RMSprop, or Muon beside Adam."""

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
        self._moments = MOMENTS["adam" if kind == "muon" else kind]
        self.max_norm, self.weight_decay = max_norm, weight_decay
        self._decayed = [p for p in self._parameters.values() if weight_decay and _is_matrix(p)]
        hidden = _hidden_weights(self._parameters) if kind == "muon" else []
        rest = [p for p in self._parameters.values() if not any(p is each for each in hidden)]
        self._optimisers: list[torch.optim.Optimizer] = [
            torch.optim.RMSprop(rest, alpha=alpha, eps=eps)
            if kind == "rmsprop"
            else torch.optim.Adam(rest, betas=ADAM_BETAS, eps=eps, fused=not rest[0].is_meta)
        ]
        self._optimisers += [Muon(hidden)] if hidden else []

    def step(self, loss: Tensor, lr: float | Tensor) -> Tensor:
        """Optimise the loss, and return the gradient's norm before clipping."""
        for optimiser in self._optimisers:
            optimiser.zero_grad()
        loss.backward()
        average_gradients(self._parameters.values())
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), self.max_norm)
        for weight in self._decayed:
            if weight.grad is not None:
                weight.detach().mul_(1 - lr * self.weight_decay)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = lr
            optimiser.step()
        return norm

    def prepare_for_capture(self) -> list[Tensor]:
        """Keep all state on the device from now on. Returns the tensors that a step changes."""
        if not self._optimisers[0].param_groups[0]["capturable"]:
            for optimiser in self._optimisers:
                optimiser.param_groups[0]["capturable"] = True
            self.load_state_dict(self.state_dict())
        state = [tensor for each in self._state().values() for tensor in each.values()]
        return [parameter.detach() for parameter in self._parameters.values()] + state

    def state_dict(self) -> State:
        state = self._state()
        moments = {
            moment: {
                name: state[p][moment] if moment in state.get(p, ()) else torch.zeros_like(p)
                for name, p in self._parameters.items()
            }
            for moment in self._moments
        }
        counts = {
            n: int(state[p]["step"]) if p in state else 0 for n, p in self._parameters.items()
        }
        steps = max(counts.values())
        fewer = {name: count for name, count in counts.items() if count != steps}
        return {"steps": steps, "moments": moments} | ({"fewer_steps": fewer} if fewer else {})

    def load_state_dict(self, state: State) -> None:
        names, fewer = {p: n for n, p in self._parameters.items()}, state.get("fewer_steps", {})
        for optimiser in self._optimisers:
            saved, parameters = optimiser.state_dict(), optimiser.param_groups[0]["params"]
            saved["state"] = {
                index: {"step": torch.tensor(float(fewer.get(names[p], state["steps"])))}
                | {
                    m: torch.empty_like(p).copy_(state["moments"][m][names[p]])
                    for m in self._moments
                }
                for index, p in enumerate(parameters)
            }
            optimiser.load_state_dict(saved)

    def _state(self) -> dict[Tensor, dict[str, Tensor]]:
        return {p: own for each in self._optimisers for p, own in each.state.items()}


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Over the ranks."""
    distributed.average_in_place([p.grad for p in parameters if p.grad is not None])


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.dim() >= 2


def _hidden_weights(parameters: Mapping[str, nn.Parameter]) -> list[nn.Parameter]:
    """All weight matrices but the last of the actor and of the critic."""
    weights = {n: p for n, p in parameters.items() if _is_matrix(p) and "weight" in n}
    heads = {name.partition(".")[0]: name for name in weights}
    return [
        p for name, p in weights.items() if name not in (heads.get("actor"), heads.get("critic"))
    ]
