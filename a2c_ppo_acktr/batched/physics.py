"""What you need to write a task for ``--env-backend mujoco-batch`` or ``motrix``.

A task is torch code over named views of the simulation's state, whichever simulator fills them.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from a2c_ppo_acktr.core.errors import EnvError, UsageError, did_you_mean

__all__ = ["Plan", "Start", "State", "Task", "jitter"]

_View = TypeVar("_View")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a task reads from the simulator and sets at a reset, by the names in the MJCF file."""

    fields: tuple[str, ...] = ("qpos", "qvel")
    sensors: tuple[str, ...] = ()
    bodies: tuple[str, ...] = ()  # whose pose and velocity are read
    masses: tuple[str, ...] = ()  # bodies whose mass a reset sets
    frictions: tuple[str, ...] = ()  # geoms whose sliding friction a reset sets
    goal_size: int = 0  # numbers that a reset sets and the episode keeps

    def __post_init__(self) -> None:
        for kind in ("fields", "sensors", "bodies", "masses", "frictions"):
            names = getattr(self, kind)
            if not isinstance(names, tuple | list) or not all(isinstance(n, str) for n in names):
                raise UsageError(f"Plan: {kind} must be a tuple of names, not {names!r}.")
            if len(set(names)) < len(names):
                raise UsageError(f"Plan: {kind} has a name twice: {names!r}.")
            object.__setattr__(self, kind, tuple(names))
        if not isinstance(self.goal_size, int) or self.goal_size < 0:
            raise UsageError(f"Plan: goal_size must be 0 or more, not {self.goal_size!r}.")


class Body(NamedTuple):
    """A body's pose and velocity, in the world's frame."""

    position: Tensor
    quaternion: Tensor  # w, x, y, z
    linear_velocity: Tensor
    angular_velocity: Tensor


class State:
    """The simulation's state, as float64 tensors with a row for each environment.

    Do not change them, and copy what you keep: later steps reuse the memory.
    """

    def __init__(
        self,
        dt: float,
        goal: Tensor,
        steps: Tensor,
        fields: Mapping[str, Tensor],
        sensors: Mapping[str, Tensor],
        bodies: Mapping[str, Tensor],
    ) -> None:
        self.dt = dt  # seconds in one step of the task
        self.goal = goal
        self.steps = steps  # since the row's reset
        self._fields, self._sensors = fields, sensors
        self._bodies = {name: Body(*each.split([3, 4, 3, 3], 1)) for name, each in bodies.items()}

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
        raise EnvError(f"{name!r} is not among the {kind} of the task's plan.{hint}")
    return views[name]


class Start(NamedTuple):
    """The state in which episodes begin, with a row for each episode."""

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
    """A robot's observations, rewards and starting states, for a batch of environments.

    Keep nothing from step to step, so that a resume is exact. ``--env-kwargs`` go to the
    constructor.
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
