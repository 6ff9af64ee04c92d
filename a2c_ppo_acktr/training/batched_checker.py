"""``check-env`` for a tensor environment: steps one batch as training would."""

import time
from contextlib import closing
from typing import Any, cast

import numpy as np
import torch

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.base import EnvBatch
from a2c_ppo_acktr.rollout.on_device import DeviceEpisodeLog
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.training.env_checker import (
    COMPARED_STEPS,
    Findings,
    action_warnings,
    no_episode_warning,
)


def check_batched(config: Config, device: str, steps: int) -> Findings:
    """``steps`` is for each row. It builds one instance, since some simulators allow no more."""
    findings = Findings(config.env_name)
    try:
        source = make_envs(env_view(config), device)
        findings.name, findings.spec = source.name, source.spec
        findings.warnings += action_warnings(source.spec)
        with closing(source.open(config.seed, 1)) as envs:
            trial = _Trial(envs, torch.device(device))
            trial.reset()
            opening = trial.play(steps, findings)
            findings.warnings += _repeatability_warnings(trial, opening)
    except EnvError as error:
        findings.errors.append(str(error))
        return findings
    if trial.episode_log.lacked_finals:
        findings.warnings.append('Truncated episodes have no info["final_obs"] to bootstrap from.')
    if not findings.scores:
        findings.warnings.append(no_episode_warning(steps))
    return findings


class _Trial:
    def __init__(self, envs: EnvBatch, device: torch.device) -> None:
        spec = envs.groups[MAIN_GROUP]
        self.envs, self._storage = envs, RolloutStorage(spec, 1, device)
        self.episode_log = DeviceEpisodeLog(self._storage)
        self._codec = ActionCodec(spec.action_space, spec.actions.masked)

    def reset(self) -> None:
        self._packet = cast(Any, self.envs.reset()[0][MAIN_GROUP])
        self.episode_log.add(self._packet, 0)

    def play(self, steps: int, findings: Findings | None = None) -> list[int]:
        """Take the same random actions every time; return a digest of each of the first steps."""
        generator, digests = np.random.default_rng(0), []
        for step in range(steps):
            masks = self._packet.action_mask.cpu().numpy()
            rows = np.array([self._codec.random_row(generator, mask) for mask in masks])
            actions = torch.from_numpy(rows).to(self._storage.device)
            start = time.perf_counter()
            self.envs.send(0, {MAIN_GROUP: actions})
            self.envs.recv(0)
            records = self._packet.records.cpu()  # waits for the device
            seconds = time.perf_counter() - start
            self.episode_log.add(self._packet, 1)
            episodes = self.episode_log.settle(1)
            self._storage.after_update()
            if step < COMPARED_STEPS:
                digests.append(hash(records.numpy().tobytes()))
            if findings:
                findings.step_seconds.append(seconds / len(rows))
                findings.scores += (episode.score for episode in episodes)
        return digests


def _repeatability_warnings(trial: _Trial, opening: list[int]) -> list[str]:
    trial.reset()
    if trial.play(len(opening)) != opening:
        return [
            "The same seed and actions gave another course, so runs cannot be repeated. Let "
            "reset(seed=...) start everything again, and seed a torch.Generator of your own there."
        ]
    state = trial.envs.state_dict()
    unbroken = trial.play(len(opening))
    reason = trial.envs.load_state_dict(state)
    if reason or trial.play(len(opening)) != unbroken:
        reason = reason or "state_dict() leaves something out"
        return [f"A run could not be resumed exactly: {reason}."]
    return []
