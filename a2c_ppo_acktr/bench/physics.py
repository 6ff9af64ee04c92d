"""Times the collection of HalfCheetah rollouts, and the simulator alone on the same actions."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.training.build import assemble
from a2c_ppo_acktr.training.plan import plan

_Replay = Callable[[np.ndarray, np.ndarray, np.ndarray], None]  # from qpos and qvel, these actions


class Result(NamedTuple):
    backend: str
    num_envs: int
    threads: int
    device: str
    engine: str
    collection_rates: list[float]
    bare_rates: list[float]
    ratio: float  # the median over the rounds
    transfers_per_step: float


def measure(repeats: int, **settings: Any) -> Result:
    """The sides take turns, so that a machine's changing moods fall on both."""
    rollout = settings["num_steps"] * settings["num_processes"]
    planned = plan(Config(env_name="HalfCheetah-v5", num_env_steps=rollout, **settings))
    config = planned.config
    with ExitStack() as stack:
        trainer = assemble(planned, stack)
        envs: Any = trainer.collector.envs
        bridge, storage = envs.env.bridge, trainer.learners[MAIN_GROUP].player.storage
        replay = (_bare_motrix if config.env_backend == "motrix" else _bare_mujoco)(bridge)
        trainer.collector.reset()
        ours, bare, transfers = [], [], []
        for _ in range(1 + repeats):  # the first round warms both up
            start = [each.cpu().numpy().copy() for each in (bridge.state.qpos, bridge.state.qvel)]
            before = _transfers(envs)
            ours.append(rollout / _seconds(trainer.collector.collect, config.num_steps))
            transfers.append((_transfers(envs) - before) / config.num_steps)
            actions = storage.actions.clamp(-1, 1).cpu().numpy()
            bare.append(rollout / _seconds(replay, *start, actions))
            storage.after_update()
    ratio = statistics.median(a / b for a, b in zip(ours[1:], bare[1:], strict=True))
    set_up = (config.env_backend, bridge.count, bridge.threads, config.device, config.engine)
    return Result(*set_up, ours[1:], bare[1:], ratio, statistics.mean(transfers[1:]))


def _transfers(envs: Any) -> float:
    return sum(envs.counters()[name] for name in ("uploads", "downloads"))


def _seconds(work: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def _bare_mujoco(bridge: Any) -> _Replay:
    batch = import_module("mujoco.batch").Batch(bridge.model.mj, bridge.count, bridge.threads)
    controls = batch.ctrl

    def replay(qpos: np.ndarray, qvel: np.ndarray, actions: np.ndarray) -> None:
        batch.qpos, batch.qvel = qpos, qvel
        for each in actions:
            controls[:] = each
            batch.step(nstep=bridge.model.frame_skip)

    return replay


def _bare_motrix(bridge: Any) -> _Replay:
    motrix = import_module("motrixsim")
    scene = motrix.load_model(bridge.model.path)
    data = motrix.SceneData(scene, batch=[bridge.count])

    def replay(qpos: np.ndarray, qvel: np.ndarray, actions: np.ndarray) -> None:
        data.reset(scene, qpos.astype(np.float32), qvel.astype(np.float32))
        for each in actions:
            data.actuator_ctrls = each
            scene.step_n(data, bridge.model.frame_skip)

    return replay
