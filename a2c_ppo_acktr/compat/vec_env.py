"""A vector environment with upstream's interface: tensors in and out, scaled at every step."""

import time
from typing import Any, cast

import gymnasium
import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.algo.rewards import ReturnScaling, RewardSign, Transform
from a2c_ppo_acktr.config.fields import resolved
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.policy.normaliser import ObservationNormaliser
from a2c_ppo_acktr.rollout.collector import Collector
from a2c_ppo_acktr.rollout.player import RolloutPlayer
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.logs import MonitorFile
from a2c_ppo_acktr.training.plan import resolve
from a2c_ppo_acktr.transport.device import HostLink


class VecEnv:
    """A collector of one-step rollouts, whose actor is the caller."""

    def __init__(
        self, config: Config, device: torch.device | str, allow_early_resets: bool
    ) -> None:
        source = make_envs(env_view(config))
        spec, config = source.spec, resolve(config, source.spec)
        if len(spec.parts) > 1:
            raise UsageError(f"{source.name}'s observation does not fit in one tensor.")
        self.num_envs, self.action_space = spec.slots, spec.action_space
        self._part, self._device = spec.parts[0], device
        self._may_reset, self._allow_early_resets = True, allow_early_resets
        frames = resolved(config.frame_stack)
        self._storage = RolloutStorage(spec, 1, torch.device("cpu"), frames)
        self._scaler = ObservationNormaliser(spec.parts, frames, normalize=not self._part.is_image)
        self.observation_space = gymnasium.spaces.Box(
            -np.inf, np.inf, self._scaler.shape(self._part)
        )
        self._rewards: list[Transform] = []
        if config.clip_rewards:
            self._rewards.append(RewardSign(self._storage))
        if config.normalize_reward:
            self._rewards.append(ReturnScaling(self._storage, config.gamma))
        self._monitor = _new_monitor(config.log_dir, source.name) if config.log_dir else None
        self._started = time.perf_counter()
        self._actions = np.zeros((spec.slots, spec.actions.width), np.float32)
        player = RolloutPlayer(
            self._storage, HostLink(self._storage.records), cast(Any, _Caller(self._actions)), None
        )
        self._collector = Collector(source.open(config.seed, 1), {MAIN_GROUP: player})

    def reset(self) -> Tensor:
        """Start every environment from its seed."""
        if not self._may_reset:
            raise RuntimeError(
                "Episodes are under way. To reset now, pass allow_early_resets=True."
            )
        self._may_reset = self._allow_early_resets
        self._collector.reset()
        return self._observe()

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, np.ndarray, list[dict[str, Any]]]:
        """Return observations, ``[N, 1]`` rewards, dones and infos, as upstream does."""
        storage, given = self._storage, torch.as_tensor(actions).detach().cpu().numpy()
        if given.size != self._actions.size or given.shape[:1] != (self.num_envs,):
            raise ValueError(f"Expected actions of shape {self._actions.shape}, not {given.shape}.")
        self._actions[...] = given.reshape(self._actions.shape)
        episodes = self._collector.collect(1).episodes
        seconds = time.perf_counter() - self._started
        infos: list[dict[str, Any]] = [
            {"bad_transition": True, "TimeLimit.truncated": True} if truncated else {}
            for truncated in storage.truncated[0].tolist()
        ]
        for score, length, slot, _ in episodes:
            infos[slot]["episode"] = {"r": score, "l": length, "t": seconds}
        if self._monitor:
            self._monitor.add(episodes, seconds)
            self._monitor.flush()
        for transform in self._rewards:
            transform.apply()
        rewards = storage.rewards[0, :, None].clone()
        done = (storage.terminated[0] | storage.truncated[0]).numpy()
        storage.after_update()
        return self._observe(), rewards, done, infos

    def close(self) -> None:
        self._collector.envs.close()
        if self._monitor:
            self._monitor.close()

    def _observe(self) -> Tensor:
        name = self._part.name
        self._scaler.observe({name: self._storage.obs[name][:1]}, self._storage.live[:1])
        stacks = self._storage.inputs(self._storage.row_numbers[0]).obs
        scaled = self._scaler(stacks)[name]
        if self._part.is_image:  # upstream's networks divide the pixels themselves
            scaled = scaled * (self._part.scale or 1)
            scaled = scaled.round() if self._part.dtype == "uint8" else scaled
        return scaled.contiguous().to(self._device)


class _Caller:
    """The actor: it passes on what was given to ``step``."""

    def __init__(self, actions: np.ndarray) -> None:
        self._actions = actions

    def act(self, step: int, columns: slice) -> np.ndarray:
        return self._actions[columns]


def _new_monitor(log_dir: str, env_name: str) -> MonitorFile:
    """Open a Monitor file with the first free number, so that earlier episodes are kept."""
    folder = RunFolder(log_dir).path
    folder.mkdir(parents=True, exist_ok=True)
    number = 0
    while (path := folder / f"{number}.monitor.csv").exists():
        number += 1
    return MonitorFile(path, env_name)
