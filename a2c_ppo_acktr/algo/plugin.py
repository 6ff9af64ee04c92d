"""The base of algorithms and reward transforms, which finds the modules that they hold."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from logging import Logger
from typing import Any

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.algo.optimiser import average_gradients
from a2c_ppo_acktr.config.views import AlgorithmConfig
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.state import kinds


class Plugin:
    """A checkpoint holds its attributes, except those that its class names in ``never_saved``."""

    never_saved: tuple[str, ...] = ()

    def __init__(
        self,
        policy: ActorCritic,
        storage: RolloutStorage,
        config: AlgorithmConfig,
        generator: torch.Generator,
    ) -> None:
        self.policy, self.storage, self.config = policy, storage, config
        self.generator = generator

    def finish_building(self) -> None:
        """Move this object's tensors to the device, and make its optimisers average over ranks."""
        _move_tensors(vars(self), self.storage.device)
        for _, value in self._held():
            _move_tensors(value, self.storage.device)
            if isinstance(value, nn.Module):
                value.to(self.storage.device)
            elif isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
                value.data = value.data.to(self.storage.device)  # an optimiser may hold it
            elif isinstance(value, torch.optim.Optimizer) and distributed.world_size() > 1:
                value.register_step_pre_hook(lambda own, *_: average_gradients(_parameters(own)))

    def own_parameters(self) -> dict[str, nn.Parameter]:
        """Return this object's parameters, except the policy's and those that it steps itself."""
        taken, found = set(self.policy.parameters()), {}
        for _, value in self._held():
            taken |= set(_parameters(value)) if isinstance(value, torch.optim.Optimizer) else set()
        for name, value in self._held():
            inner = (
                value.named_parameters(name) if isinstance(value, nn.Module) else [(name, value)]
            )
            for path, each in inner:
                if isinstance(each, nn.Parameter) and each.requires_grad and each not in taken:
                    taken.add(each)
                    found[f"own.{path}"] = each
        return {name: each for name, each in found.items() if each.numel()}

    def state_dict(self) -> State:
        """Return any state that is not in an attribute. Override both methods, or neither."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Take back what ``state_dict`` gave. The attributes have been restored already."""

    def _held(self) -> Iterator[tuple[str, Any]]:
        """Yield its attributes, and what their containers and plain objects hold, each once."""
        seen = set(map(id, (self, self.policy, self.storage, self.config)))
        queue = [item for item in vars(self).items() if item[0] != "optimiser"]
        for name, value in queue:
            if id(value) not in seen and not kinds.is_never_saved(value):
                seen.add(id(value))
                yield name, value
                queue += [(f"{name}.{key}", each) for key, each in _contents(value)]


@contextmanager
def naming_hidden_methods(part: Any) -> Iterator[None]:
    """Say so when an attribute such as ``step`` hides a method, since that fails in our code."""
    try:
        yield
    except TypeError as error:
        for name, value in vars(part).items():
            if callable(getattr(type(part), name, None)) and not callable(value):
                error.add_note(f"self.{name} hides a method of {type(part).__name__}. Rename it.")
        raise


def _move_tensors(holder: Any, device: torch.device) -> None:
    """Replace the plain tensors that a list, a dictionary or an object holds, in tuples too."""

    def moved(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(moved, value)) if any(map(torch.is_tensor, value)) else value
        return value.to(device) if isinstance(value, Tensor) and not value.requires_grad else value

    for key, value in list(_contents(holder)) if not isinstance(holder, tuple) else ():
        if (new := moved(value)) is not value:
            is_container = isinstance(holder, list | dict)
            (operator.setitem if is_container else object.__setattr__)(holder, key, new)


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    is_leaf = isinstance(value, nn.Module | torch.optim.Optimizer | Logger)
    return (
        kinds.attributes(value).items() if kinds.is_plain_class(type(value)) and not is_leaf else ()
    )


def _parameters(optimiser: torch.optim.Optimizer) -> Iterator[nn.Parameter]:
    return (each for group in optimiser.param_groups for each in group["params"])
