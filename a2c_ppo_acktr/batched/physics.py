"""What a task is: torch over named views of the state, whichever simulator fills them."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor

from a2c_ppo_acktr.core.errors import did_you_mean
from a2c_ppo_acktr.envs.physics.plan import Plan
from a2c_ppo_acktr.envs.physics.simulator import BridgeError

if TYPE_CHECKING:
    from a2c_ppo_acktr.envs.physics.model import Model

_View = TypeVar("_View")


class Body(NamedTuple):
    """The body's own frame, in the world's."""

    position: Tensor
    quaternion: Tensor  # w, x, y, z
    linear_velocity: Tensor
    angular_velocity: Tensor


class State:
    """Float64 views, a row per environment. Read them only: later steps reuse the memory."""

    def __init__(self, model: Model, packet: Tensor) -> None:
        self.dt: float = model.dt  # seconds in one step of the task
        self.goal = packet[:, model.goal]
        self.steps = packet[:, -1]  # since the row's reset
        self._fields = {name: packet[:, columns] for name, columns in model.fields.items()}
        self._sensors = {name: packet[:, columns] for name, columns in model.sensors.items()}
        self._bodies = {
            name: Body(*packet[:, columns].split([3, 4, 3, 3], 1))
            for name, columns in model.bodies.items()
        }

    @property
    def qpos(self) -> Tensor:
        return _planned(self._fields, "qpos", "fields")

    @property
    def qvel(self) -> Tensor:
        return _planned(self._fields, "qvel", "fields")

    @property
    def ctrl(self) -> Tensor:
        return _planned(self._fields, "ctrl", "fields")

    @property
    def act(self) -> Tensor:
        return _planned(self._fields, "act", "fields")

    def sensor(self, name: str) -> Tensor:
        return _planned(self._sensors, name, "sensors")

    def body(self, name: str) -> Body:
        return _planned(self._bodies, name, "bodies")


def _planned(views: Mapping[str, _View], name: str, kind: str) -> _View:
    if name not in views:
        hint = did_you_mean(name, views) or " Add it there."
        raise BridgeError(f"{name!r} is not among the {kind} of the task's plan.{hint}")
    return views[name]


class Start(NamedTuple):
    """How episodes begin, a row for each."""

    qpos: Tensor
    qvel: Tensor
    mass: Tensor  # a column for each of the plan's masses, in kg
    friction: Tensor  # a column for each of its frictions
    goal: Tensor


def jitter(values: Tensor, spread: float | Tensor, generator: torch.Generator) -> Tensor:
    """Return the values with uniform noise of at most ``spread`` either way."""
    noise = values.new_empty(values.shape).uniform_(-1, 1, generator=generator)
    return noise.mul_(spread).add_(values)


class Task(ABC):
    """It keeps nothing from step to step, so that a resume is exact.

    ``--env-kwargs`` go to its constructor.
    """

    xml_file: str | os.PathLike[str]
    plan: Plan = Plan()
    frame_skip: int = 1  # steps of the physics in one of the task
    max_episode_steps: int = 1000

    def prepare(self, state: State) -> None:  # noqa: B027
        """Called once, with the model at rest: the place to put constants on the device."""

    @abstractmethod
    def start(self, rest: Start, generator: torch.Generator) -> Start:
        """Return ``rest``, the model's own values, changed with noise from the generator."""

    @abstractmethod
    def observe(self, state: State) -> Tensor:
        """Return ``[environments, size]``."""

    @abstractmethod
    def outcome(self, before: State, after: State, actions: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the rewards, and bools that say which episodes terminated.

        A task that never terminates returns None for those, and saves their download.
        """

    def info(self, before: State, after: State, actions: Tensor) -> Mapping[str, Tensor]:
        """Return a number for each row under each key: ``is_success``, and for ``--log-info``."""
        return {}
