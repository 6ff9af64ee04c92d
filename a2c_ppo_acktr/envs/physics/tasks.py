"""Gymnasium's v5 tasks, with its models, arguments and defaults."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import gymnasium
import torch
from torch import Tensor

from a2c_ppo_acktr.batched.physics import Start, State, Task, jitter
from a2c_ppo_acktr.core.errors import UsageError

_MODELS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"
_FASTEST_OBSERVED = 10.0
_ANYWHERE = (-math.inf, math.inf)
_Range = tuple[float, float]


@dataclass(kw_only=True)
class _Stock(Task):
    xml_file: str
    reset_noise_scale: float
    max_episode_steps: int = 1000

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if wanted := _unmet(field.type, value):
                raise UsageError(f"--env-kwargs: {field.name} must be {wanted}, not {value!r}.")
        if self.xml_file.startswith((".", "/", "~")):  # as Gymnasium tells a path from a name
            self.xml_file = str(Path(self.xml_file).expanduser())
        else:
            self.xml_file = str(_MODELS / self.xml_file)

    def start(self, rest: Start, generator: torch.Generator) -> Start:
        qpos, qvel = (jitter(each, self.reset_noise_scale, generator) for each in rest[:2])
        return rest._replace(qpos=qpos, qvel=qvel)


@dataclass(kw_only=True)
class InvertedPendulum(_Stock):
    xml_file: str = "inverted_pendulum.xml"
    frame_skip: int = 2
    reset_noise_scale: float = 0.01

    def observe(self, state: State) -> Tensor:
        return torch.cat([state.qpos, state.qvel], 1)

    def outcome(self, before: State, after: State, actions: Tensor) -> tuple[Tensor, Tensor]:
        fallen = after.qpos[:, 1].abs() > 0.2
        return (~fallen).double(), fallen


@dataclass(kw_only=True)
class _Runner(_Stock):
    forward_reward_weight: float = 1.0
    ctrl_cost_weight: float = 1e-3
    exclude_current_positions_from_observation: bool = True

    def info(self, before: State, after: State, actions: Tensor) -> dict[str, Tensor]:
        position = after.qpos[:, 0]
        velocity = (position - before.qpos[:, 0]) / after.dt
        return {
            "x_position": position,
            "x_velocity": velocity,
            "reward_forward": self.forward_reward_weight * velocity,
            "reward_ctrl": -self.ctrl_cost_weight * actions.square().sum(1),
        }

    def _positions(self, state: State) -> Tensor:
        return state.qpos[:, 1:] if self.exclude_current_positions_from_observation else state.qpos

    def _running_reward(self, before: State, after: State, actions: Tensor) -> Tensor:
        progress = (after.qpos - before.qpos)[:, 0] * (self.forward_reward_weight / after.dt)
        return progress.sub_((actions * actions).sum(1), alpha=self.ctrl_cost_weight)


@dataclass(kw_only=True)
class HalfCheetah(_Runner):
    xml_file: str = "half_cheetah.xml"
    frame_skip: int = 5
    reset_noise_scale: float = 0.1
    ctrl_cost_weight: float = 0.1

    def start(self, rest: Start, generator: torch.Generator) -> Start:
        qpos = jitter(rest.qpos, self.reset_noise_scale, generator)
        noise = rest.qvel.new_empty(rest.qvel.shape).normal_(generator=generator)
        return rest._replace(qpos=qpos, qvel=noise * self.reset_noise_scale)

    def observe(self, state: State) -> Tensor:
        return torch.cat([self._positions(state), state.qvel], 1)

    def outcome(self, before: State, after: State, actions: Tensor) -> tuple[Tensor, None]:
        return self._running_reward(before, after, actions), None


@dataclass(kw_only=True)
class _Upright(_Runner):
    """A robot that is healthy while its height, angle and perhaps other state are in range."""

    frame_skip: int = 4
    reset_noise_scale: float = 5e-3
    healthy_reward: float = 1.0
    terminate_when_unhealthy: bool = True
    healthy_z_range: _Range
    healthy_angle_range: _Range

    def prepare(self, state: State) -> None:
        low, high = getattr(self, "healthy_state_range", _ANYWHERE)
        angle = max(low, self.healthy_angle_range[0]), min(high, self.healthy_angle_range[1])
        others = [(low, high)] * (state.qpos.shape[1] + state.qvel.shape[1] - 3)
        ranges = state.qpos.new_tensor([_ANYWHERE, self.healthy_z_range, angle, *others])
        self._lowest, self._highest = ranges.T.contiguous()

    def observe(self, state: State) -> Tensor:
        velocities = state.qvel.clamp(-_FASTEST_OBSERVED, _FASTEST_OBSERVED)
        return torch.cat([self._positions(state), velocities], 1)

    def outcome(self, before: State, after: State, actions: Tensor) -> tuple[Tensor, Tensor | None]:
        values = torch.cat([after.qpos, after.qvel], 1)
        healthy = ((values > self._lowest) & (values < self._highest)).all(1)
        rewards = self._running_reward(before, after, actions)
        rewards.add_(healthy, alpha=self.healthy_reward)
        return rewards, ~healthy if self.terminate_when_unhealthy else None


@dataclass(kw_only=True)
class Hopper(_Upright):
    xml_file: str = "hopper.xml"
    healthy_state_range: _Range = (-100.0, 100.0)
    healthy_z_range: _Range = (0.7, math.inf)
    healthy_angle_range: _Range = (-0.2, 0.2)


@dataclass(kw_only=True)
class Walker2d(_Upright):
    xml_file: str = "walker2d_v5.xml"
    healthy_z_range: _Range = (0.8, 2.0)
    healthy_angle_range: _Range = (-1.0, 1.0)


TASKS = {f"{task.__name__}-v5": task for task in (InvertedPendulum, HalfCheetah, Hopper, Walker2d)}


def _unmet(kind: Any, value: Any) -> str | None:
    """Return what a value of this type must be, if it is not."""
    if kind is _Range:
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        return None if is_pair and all(type(x) in (int, float) for x in value) else "two numbers"
    if kind is float:
        return None if type(value) in (int, float) and math.isfinite(value) else "a number"
    words = {int: "a whole number", bool: "true or false", str: "text"}
    return None if type(value) is kind else words[kind]
