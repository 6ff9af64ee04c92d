"""What a task is: torch over the named views, whichever simulator fills them."""

import os
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from a2c_ppo_acktr.batched.physics.plan import Plan
from a2c_ppo_acktr.batched.physics.state import State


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
