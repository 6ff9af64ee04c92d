"""What a user's algorithm or reward transform gets unasked: a device, ranks and saved state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.algo.optimiser import average_gradients
from a2c_ppo_acktr.algo.saved_values import (
    SCALARS,
    is_code,
    is_plain_object,
    loaded_value,
    saved_value,
)
from a2c_ppo_acktr.config.views import AlgorithmConfig
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.storage import RolloutStorage

_OURS = {"_given", "_constants", "_transient"}


class Plugin:
    """Its attributes are checkpointed: modules, optimisers, generators, tensors and plain data."""

    def __init__(
        self,
        policy: ActorCritic,
        storage: RolloutStorage,
        config: AlgorithmConfig,
        generator: torch.Generator,
    ) -> None:
        self.policy, self.storage, self.config = policy, storage, config
        self.generator = generator
        self._given = (policy, storage, config, generator)  # the run saves these itself
        self._constants: dict[str, Any] = {}
        self._transient: set[str] = set()  # set anew by every update

    def finish_building(self) -> None:
        """Called once, after the constructor."""
        for name, value in self._held():
            if isinstance(value, nn.Module):
                value.to(self.storage.device)
            elif isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
                value.data = value.data.to(self.storage.device)  # an optimiser may hold it
            elif isinstance(value, Tensor) and name in vars(self):
                setattr(self, name, value.to(self.storage.device))
            elif isinstance(value, torch.optim.Optimizer) and distributed.world_size() > 1:
                value.register_step_pre_hook(lambda own, *_: average_gradients(_parameters(own)))
        self._constants = {n: v for n, v in self._attributes() if isinstance(v, SCALARS)}

    def own_parameters(self) -> dict[str, nn.Parameter]:
        """Those of its attributes that neither the policy nor an optimiser of its own holds."""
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
        """A number that is still as the constructor left it is no state, so an edit to it holds."""
        own = {
            name: saved_value(value, f"{type(self).__name__}.{name}", (self, *self._given))
            for name, value in self._attributes()
            if not (isinstance(value, SCALARS) and self._constants.get(name, self) == value)
        }
        return {"attributes": own} if own else {}

    def load_state_dict(self, state: State) -> None:
        for name, saved in state.get("attributes", {}).items():
            setattr(self, name, loaded_value(getattr(self, name, None), saved, self.storage.device))

    def _attributes(self) -> list[tuple[str, Any]]:
        """Functions are code, or an engine's stand-ins; and the run saves what is its own."""
        return [
            (name, value)
            for name, value in vars(self).items()
            if name not in _OURS | self._transient
            and not any(value is each for each in self._given)
            and not is_code(value)
        ]

    def _held(self) -> Iterator[tuple[str, Any]]:
        """Its attributes, and what their containers and plain objects hold, each once."""
        seen, queue = set(map(id, (self, *self._given))), self._attributes()
        for name, value in queue:
            if id(value) not in seen and not isinstance(value, SCALARS):
                seen.add(id(value))
                yield name, value
                queue += [(f"{name}.{key}", each) for key, each in _contents(value)]


@contextmanager
def naming_hidden_methods(part: Any) -> Iterator[None]:
    """A counter named ``step`` or ``epoch`` fails in our code, where the user sees no line."""
    try:
        yield
    except TypeError as error:
        for name, value in vars(part).items():
            if callable(getattr(type(part), name, None)) and not callable(value):
                error.add_note(f"self.{name} hides a method of {type(part).__name__}. Rename it.")
        raise


def save_part(part: Any) -> State:
    """A ``state_dict`` of the user's may hold anything plain, and may forget the base's state."""
    if type(part).state_dict.__module__.startswith("a2c_ppo_acktr."):
        return part.state_dict()
    ours = part.optimiser.state_dict() if hasattr(type(part), "optimiser") else None
    rate = {name: value for name, value in vars(part).items() if name == "next_lr"}
    own = saved_value(part.state_dict(), type(part).__name__)
    return {"own": own, "optimiser": ours, "adaptive": rate}


def load_part(part: Any, state: State) -> None:
    part.load_state_dict(loaded_value(None, state["own"]) if "own" in state else state)
    if "own" in state and state["optimiser"]:
        part.optimiser.load_state_dict(state["optimiser"])
        vars(part).update(state.get("adaptive", {}))


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    is_leaf = isinstance(value, Tensor | nn.Module | torch.optim.Optimizer)
    return vars(value).items() if is_plain_object(value) and not is_leaf else ()


def _parameters(optimiser: torch.optim.Optimizer) -> Iterator[nn.Parameter]:
    return (each for group in optimiser.param_groups for each in group["params"])
