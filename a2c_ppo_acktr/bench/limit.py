"""The speed that a workload would have if only its simulator and its matrix products took time."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch.utils.flop_counter import FlopCounterMode

from a2c_ppo_acktr.bench import physics
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import PolicyConfig, env_view, view
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.single.factory import make_factory
from a2c_ppo_acktr.policy.actor_critic import torch_threads
from a2c_ppo_acktr.policy.build import build_policy
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.training.plan import plan

_SIDE = 512  # of the matrices that are timed
_TRIES, _SECONDS_A_TRY = 5, 0.2


def limit(config: Config) -> float:
    """Steps per second. Every part is timed at its best, and spread perfectly over the cores."""
    cores = usable_cores()
    arithmetic = flops_per_step(config) / (_matrix_rate() * cores)
    return 1 / (_simulator_seconds(config) / min(cores, config.num_processes) + arithmetic)


def flops_per_step(config: Config) -> float:
    """One forward pass to act, then a forward and a backward pass in each epoch."""
    config, source, *_ = plan(config)
    policy = build_policy(view(config, PolicyConfig), source.spec)
    storage = RolloutStorage(
        source.spec, 1, torch.device("cpu"), policy.frame_stack, policy.memory_size
    )
    with FlopCounterMode(display=False) as counter:
        result = policy.evaluate(storage.inputs(torch.arange(1)), storage.actions[0, :1])
        forward = counter.get_total_flops()
        torch.autograd.backward((result.log_probs + result.entropy + result.values).sum())
    return forward + counter.get_total_flops() * config.traits.epochs(config)


def _matrix_rate() -> float:
    """Floating-point operations per second on one core, by the faster of numpy and torch."""
    left, right = torch.rand(2, _SIDE, _SIDE)
    with torch_threads(1), threadpool_limits(1, "blas"):
        seconds = min(_best(lambda: left @ right), _best(lambda: left.numpy() @ right.numpy()))
    return 2 * _SIDE**3 / seconds


def _simulator_seconds(config: Config) -> float:
    """For one environment's step, on one core."""
    if config.env_backend == "mujoco-batch":
        sizes = {"num_processes": config.num_processes, "num_steps": config.num_steps}
        result = physics.measure(_TRIES, env_backend="mujoco-batch", num_workers=0, **sizes)
        return 1 / max(result.bare_rates)
    if config.on_device:
        batch: Any = make_envs(env_view(config)).open(config.seed, 1)
        with closing(batch), torch_threads(1):
            batch.reset()
            zeros = torch.zeros(config.num_processes, dtype=torch.long)
            return _best(lambda: batch.env.step(zeros)) / config.num_processes
    with closing(make_factory(env_view(config)).make()) as env:
        env.reset(seed=config.seed)
        env.action_space.seed(config.seed)
        actions = [env.action_space.sample() for _ in range(100)]

        def play() -> None:
            for action in actions:
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()

        return _best(play) / len(actions)


def _best(work: Callable[[], object]) -> float:
    """Seconds a call, in the fastest of a few tries."""
    tries = []
    for _ in range(_TRIES):
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _SECONDS_A_TRY:
            work()
            calls += 1
        tries.append(elapsed / calls)
    return min(tries)
