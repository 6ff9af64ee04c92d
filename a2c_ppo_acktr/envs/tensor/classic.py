"""Gymnasium's CartPole, Pendulum and Acrobot as tensor environments, in float32.

No step branches on a value, so none waits for the device. States are ``[variables, rows]``,
which keeps each variable contiguous.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.tensor.protocol import Info
from a2c_ppo_acktr.state.rebuild import NotRestored


class _Control(ABC):
    """Episodes, their time limit and their uniformly random starts."""

    graphable = True
    time_limit: int
    start_spread: tuple[float, ...]  # each variable starts within this of zero
    observation_limit: tuple[float, ...]

    def __init__(self, num_envs: int, device: str, max_episode_steps: int | None = None) -> None:
        if max_episode_steps is not None:
            if type(max_episode_steps) is not int or max_episode_steps < 1:
                raise UsageError(
                    f"max_episode_steps must be a whole number above 0, not {max_episode_steps!r}."
                )
            self.time_limit = max_episode_steps
        limit = np.array(self.observation_limit, np.float32)
        self.num_envs = num_envs
        self.single_observation_space: spaces.Space = spaces.Box(-limit, limit)
        self.single_action_space = self._action_space()
        self.state = torch.zeros(len(self.start_spread), num_envs, device=device)
        self.steps = torch.zeros(num_envs, dtype=torch.int32, device=device)
        self._spread = torch.tensor(self.start_spread, device=device)[:, None]
        self._generator = torch.Generator(device if self.state.is_cuda else "cpu")
        self._one = self.steps.new_ones(())
        self._prepare()

    def reset(self, *, seed: int) -> tuple[Tensor, Info]:
        self._generator.manual_seed(seed)
        self.state = self._starts()
        self.steps.zero_()
        return self._observe(self.state), {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Info]:
        after, reward, terminated = self._advance(self.state, actions)
        truncated = self.steps.add_(self._one).ge(self.time_limit)
        ended = terminated | truncated
        self.steps.masked_fill_(ended, 0)
        self.state = torch.where(ended, self._starts(), after)
        info = {"final_obs": self._observe(after)}
        return self._observe(self.state), reward, terminated, truncated, info

    def state_dict(self) -> State:
        generator = {self._generator.device.type: self._generator.get_state()}
        return {"state": self.state, "steps": self.steps, "generator": generator}

    def load_state_dict(self, state: State) -> None:
        if self._generator.device.type not in state["generator"]:
            raise NotRestored("was saved on another kind of device")
        self._generator.set_state(state["generator"][self._generator.device.type])
        self.state = torch.empty_like(self.state).copy_(state["state"])
        self.steps.copy_(state["steps"])

    def _starts(self) -> Tensor:
        draws = torch.empty_like(self.state).uniform_(-1, 1, generator=self._generator)
        return draws.mul_(self._spread)

    def _prepare(self) -> None:  # noqa: B027
        """Make constants. A call takes twice as long with a Python number as with a tensor."""

    @abstractmethod
    def _action_space(self) -> spaces.Space: ...

    @abstractmethod
    def _advance(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next state, the reward, and whether the task has ended."""

    @abstractmethod
    def _observe(self, state: Tensor) -> Tensor: ...


class CartPole(_Control):
    """A cart of 1 kg, and on it a pole of 0.1 kg and 1 m. One Euler step of 20 ms."""

    time_limit = 500
    start_spread = (0.05,) * 4
    _RAIL, _TILT = 2.4, math.radians(12)
    _LEVER = 0.1 * 0.5 / 1.1  # the pole's mass times half its length, over the whole mass
    observation_limit = (2 * _RAIL, math.inf, 2 * _TILT, math.inf)

    def _action_space(self) -> spaces.Space:
        return spaces.Discrete(2)

    def _prepare(self) -> None:
        constant = self.state.new_tensor
        self._pushes = constant([-0.5, 0.5]) * (20 / 1.1)
        self._gravity, self._lever, self._inertia = constant([9.8, self._LEVER, 2 / 3])
        self._limits = constant([self._RAIL, math.inf, self._TILT, math.inf])[:, None]
        self._reward = self.state.new_ones(self.num_envs)

    def _advance(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, speed, angle, spin = state.unbind()
        sin, cos = angle.sin(), angle.cos()
        push = self._pushes.index_select(0, actions).addcmul_(
            spin.mul(spin), sin, value=self._LEVER
        )
        turning = sin.mul_(self._gravity).addcmul_(cos, push, value=-1)
        turning.div_(self._inertia.sub(cos.mul(cos).mul_(self._lever)))
        moving = push.addcmul_(turning, cos, value=-self._LEVER)
        after = state.add(torch.stack([speed, moving, spin, turning]), alpha=0.02)
        return after, self._reward, after.abs().gt(self._limits).any(0)

    def _observe(self, state: Tensor) -> Tensor:
        return state.t()


class Pendulum(_Control):
    """A rod of 1 kg and 1 m, upright at an angle of 0. One semi-implicit Euler step of 50 ms."""

    time_limit = 200
    start_spread = (math.pi, 1.0)
    observation_limit = (1.0, 1.0, 8.0)

    def _action_space(self) -> spaces.Space:
        return spaces.Box(-2.0, 2.0, (1,))

    def _advance(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (angle, spin), torque = state, actions[:, 0].clamp(-2, 2)
        cost = angle.square().addcmul_(spin, spin, value=0.1).addcmul_(torque, torque, value=0.001)
        spin = spin.add(angle.sin(), alpha=0.75).add_(torque, alpha=0.15).clamp_(-8, 8)
        after = torch.stack([_wrapped(angle.add(spin, alpha=0.05)), spin])
        return after, cost.neg_(), torch.zeros_like(cost, dtype=torch.bool)

    def _observe(self, state: Tensor) -> Tensor:
        angle, spin = state
        return torch.stack([angle.cos(), angle.sin(), spin], 1)


class Acrobot(_Control):
    """Two hanging links of 1 kg and 1 m, driven at the elbow. One Runge-Kutta step of 0.2 s."""

    time_limit = 500
    start_spread = (0.1,) * 4
    observation_limit = (1.0, 1.0, 1.0, 1.0, 4 * math.pi, 9 * math.pi)

    def _action_space(self) -> spaces.Space:
        return spaces.Discrete(3)

    def _advance(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        torque, seconds = actions - 1.0, 0.2
        rates = self._rates(state, torque)
        after = state.add(rates, alpha=seconds / 6)
        for reach, weight in ((0.5, 2), (0.5, 2), (1.0, 1)):
            rates = self._rates(state.add(rates, alpha=reach * seconds), torque)
            after.add_(rates, alpha=weight * seconds / 6)
        after[:2] = _wrapped(after[:2])
        for spin, fastest in zip(after[2:], self.observation_limit[4:], strict=True):
            spin.clamp_(-fastest, fastest)
        is_up = after[:2].cumsum(0).cos().sum(0) < -1
        return after, is_up.float().sub_(1), is_up

    @staticmethod
    def _rates(state: Tensor, torque: Tensor) -> Tensor:
        """Solve ``[[whole, shared], [shared, 1.25]] @ accelerations = [-load, drive]``."""
        shoulder, elbow, shoulder_spin, elbow_spin = state
        sin, cos = elbow.sin(), elbow.cos()
        whole, shared = cos + 3.5, 0.5 * cos + 1.25
        hanging = (shoulder + elbow).sin_().mul_(4.9)
        swirl = elbow_spin.add(shoulder_spin, alpha=2).mul_(elbow_spin)
        load = hanging.add(shoulder.sin(), alpha=14.7).addcmul_(swirl, sin, value=-0.5)
        drive = (torque - hanging).addcmul_(shoulder_spin.square(), sin, value=-0.5)
        determinant = (1.25 * whole).addcmul_(shared, shared, value=-1)
        upper = (-1.25 * load).addcmul_(shared, drive, value=-1).div_(determinant)
        lower = (whole * drive).addcmul_(shared, load).div_(determinant)
        return torch.stack([shoulder_spin, elbow_spin, upper, lower])

    def _observe(self, state: Tensor) -> Tensor:
        cos, sin = state[:2].cos(), state[:2].sin()
        return torch.stack([cos[0], sin[0], cos[1], sin[1], *state[2:]], 1)


def _wrapped(angles: Tensor) -> Tensor:
    """Within half a turn of zero, where float32 is most exact."""
    return angles.sub((angles / math.tau).round_(), alpha=math.tau)


BUILT_IN: dict[str, type[CartPole | Pendulum | Acrobot]] = {
    "CartPole-v1": CartPole,
    "Pendulum-v1": Pendulum,
    "Acrobot-v1": Acrobot,
}
