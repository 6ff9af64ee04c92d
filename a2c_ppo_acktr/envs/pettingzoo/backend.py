"""Checks a PettingZoo game on one throw-away instance, and offers pools of it."""

import dataclasses
import math
import time
from functools import partial
from typing import Any

import numpy as np

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import MultiAgentEpisode, State
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.base import EnvBatch, EnvSource
from a2c_ppo_acktr.envs.faults import Heartbeat
from a2c_ppo_acktr.envs.infos import InfoReader, info_keys
from a2c_ppo_acktr.envs.instance.instance import Instance
from a2c_ppo_acktr.envs.pettingzoo.factory import GameFactory, make_game_factory, make_groups
from a2c_ppo_acktr.envs.pettingzoo.stepper import Worlds, WorldStepper
from a2c_ppo_acktr.envs.pettingzoo.world import begin_round, stats_width
from a2c_ppo_acktr.envs.pool.layout import plan_workers
from a2c_ppo_acktr.envs.pool.pool import Pool
from a2c_ppo_acktr.envs.single.repeatability import Course, Examination


class WorldPool(Pool):
    def __init__(self, work: Worlds, **options: Any) -> None:
        self._infos = InfoReader(work.info_keys)
        super().__init__(work, **options)
        self._rounds: list[MultiAgentEpisode] = []

    def finished_rounds(self) -> list[MultiAgentEpisode]:
        rounds, self._rounds = self._rounds, []
        return rounds

    def picture(self) -> np.ndarray:
        """Return world 0 as ``[height, width, 3]`` bytes."""
        stepper = self._own_steppers.get(0)
        if self.workers or not isinstance(stepper, WorldStepper):
            raise RuntimeError("Only a pool without workers can draw its worlds.")
        image = stepper.render()
        picture = np.asarray(image)
        if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] not in (3, 4):
            found = f"{picture.dtype} of shape {picture.shape}" if picture.ndim else repr(image)
            raise UsageError(
                f"{self._name} cannot render: render() returned {found:.40}. It must take "
                "render_mode='rgb_array', and then return uint8 of shape (height, width, 3)."
            )
        return picture[..., :3].copy()

    def _reset(self) -> None:
        self._rounds.clear()
        super()._reset()

    def _restore(self, state: State) -> str | None:
        self._rounds.clear()
        return super()._restore(state)

    def _finish_step(self, lane: int) -> None:
        super()._finish_step(lane)
        episode_stats = self._buffers[lane].episode_stats
        for row in episode_stats[:, 0].nonzero()[0].tolist():
            world = sum(len(buffers.episode_stats) for buffers in self._buffers[:lane]) + row
            figures, infos = np.split(episode_stats[row], [stats_width(len(self.groups), 0)])
            result = _read_round(world, list(self.groups), figures)
            self._rounds.append(result._replace(infos=self._infos.read(infos)))

    def _close(self) -> None:
        super()._close()
        self._infos.close()


def _read_round(world: int, groups: list[str], episode_stats: np.ndarray) -> MultiAgentEpisode:
    returns = dict(zip(groups, episode_stats[1::3].tolist(), strict=True))
    survivors, steps = (
        dict(zip(groups, map(int, episode_stats[at::3]), strict=True)) for at in (2, 3)
    )
    rivals = [name for name in groups if steps[name] or returns[name]]
    best = max(returns[name] for name in rivals)
    # A mean of equal rewards may round differently in groups of different sizes.
    leaders = [name for name in rivals if math.isclose(returns[name], best, rel_tol=1e-12)]
    winner = leaders[0] if len(leaders) == 1 < len(rivals) else None
    return MultiAgentEpisode(world, int(episode_stats[0]), returns, survivors, steps, winner)


def make_pettingzoo(config: EnvConfig) -> EnvSource:
    timeout, describe = config.env_timeout, partial(_describe, config)
    examination = Examination(make_game_factory(config), timeout, describe, _play, Worlds.noun)
    layout = plan_workers(examination, config)
    work = dataclasses.replace(examination.spec, factory=examination.factory)

    def open_pool(seed: int, lanes: int) -> EnvBatch:
        return WorldPool(work, seed=seed, layout=layout, lanes=lanes, timeout=timeout)

    return EnvSource(work.factory.name, work.groups, open_pool)


def _describe(config: EnvConfig, factory: GameFactory, instance: Instance) -> Worlds:
    count, keys = config.num_processes, info_keys(config)
    groups = make_groups(factory, instance.env, begin_round(instance, 0)[1], config)
    specs = {name: group.spec for name, group in groups.items()}
    width = stats_width(len(groups), len(keys))
    return Worlds(factory, specs, count, width, keys, agent_groups=groups)


def _play(factory: GameFactory, work: Worlds, instance: Instance, heartbeat: Heartbeat) -> Course:
    """Step one world with the same random actions every time. Yield seconds and records."""
    buffers = work.buffers(1, bytearray(work.bytes_needed(1)))
    stepper = WorldStepper(work, buffers, range(1), 0, heartbeat, [instance])
    codecs = {n: ActionCodec(s.action_space, s.actions.masked) for n, s in work.groups.items()}
    generator, advance = np.random.default_rng(0), stepper.reset
    while True:
        start = time.perf_counter()
        advance()
        seconds = time.perf_counter() - start
        yield seconds, b"".join(packet.records.tobytes() for packet in buffers.packets.values())
        for name, packet in buffers.packets.items():
            packet.actions[:] = [codecs[name].random_row(generator, m) for m in packet.action_mask]
        advance = stepper.step
