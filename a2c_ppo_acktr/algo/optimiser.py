"""A gradient step with clipping, whose saved state is the same for every engine."""

import math
from typing import Protocol

import torch
from torch import Tensor, nn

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
    """Adam or RMSprop."""

    def __init__(
        self,
        network: nn.Module,
        kind: str,
        eps: float,
        max_norm: float = math.inf,
        alpha: float = AlgorithmConfig.alpha,
    ) -> None:
        self._parameters = trainable(network)
        self._moments = MOMENTS[kind]
        self._max_norm = max_norm
        parameters = list(self._parameters.values())
        self._optimiser: torch.optim.Optimizer
        if kind == "adam":
            self._optimiser = torch.optim.Adam(
                parameters, betas=ADAM_BETAS, eps=eps, fused=not parameters[0].is_meta
            )
        else:
            self._optimiser = torch.optim.RMSprop(parameters, alpha=alpha, eps=eps)

    def step(self, loss: Tensor, lr: float | Tensor) -> Tensor:
        """Optimise the loss, and return the gradient's norm before clipping."""
        self._optimiser.zero_grad()
        loss.backward()
        distributed.average_in_place(
            [p.grad for p in self._parameters.values() if p.grad is not None]
        )
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm)
        self._optimiser.param_groups[0]["lr"] = lr
        self._optimiser.step()
        return norm

    def prepare_for_capture(self) -> list[Tensor]:
        """Keep all state on the device from now on. Returns the tensors that a step changes."""
        group = self._optimiser.param_groups[0]
        if not group["capturable"]:
            group["capturable"] = True
            self.load_state_dict(self.state_dict())
        state = [tensor for each in self._optimiser.state.values() for tensor in each.values()]
        return [parameter.detach() for parameter in self._parameters.values()] + state

    def state_dict(self) -> State:
        state = self._optimiser.state
        moments = {
            moment: {
                name: state[parameter][moment]
                if parameter in state
                else torch.zeros_like(parameter)
                for name, parameter in self._parameters.items()
            }
            for moment in self._moments
        }
        steps = max((int(each["step"]) for each in state.values()), default=0)
        return {"steps": steps, "moments": moments}

    def load_state_dict(self, state: State) -> None:
        saved = self._optimiser.state_dict()
        saved["state"] = {
            index: {"step": torch.tensor(float(state["steps"]))}
            | {
                moment: torch.empty_like(parameter).copy_(state["moments"][moment][name])
                for moment in self._moments
            }
            for index, (name, parameter) in enumerate(self._parameters.items())
        }
        self._optimiser.load_state_dict(saved)
