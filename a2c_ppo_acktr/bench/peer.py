"""Stable-Baselines3, or its JAX form sbx, with the network and settings of one of our runs."""

import time
from importlib import import_module
from typing import Any

import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from a2c_ppo_acktr.config.algorithms import A2CTraits
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.machine import usable_cores

_WORTH_THREADS = 4096  # rows in a minibatch of an MLP


def build_peer(config: Config, jax: bool = False) -> OnPolicyAlgorithm:
    """Its fastest set-up on few cores: in-process environments, and threads for large batches.

    It has no batched backend, so it always steps Gymnasium's own environment of that name.
    """
    envs: VecEnv
    is_atari = "NoFrameskip" in config.env_name
    if is_atari:
        name = f"ale_py:{config.env_name}"
        envs = VecFrameStack(make_atari_env(name, config.num_processes, config.seed), 4)
    else:
        envs = make_vec_env(config.env_name, config.num_processes, config.seed)
        envs = VecNormalize(envs, gamma=config.gamma)
    is_large = is_atari or config.rollout_size // config.minibatches >= _WORTH_THREADS
    torch.set_num_threads(usable_cores() if is_large else 1)
    common: dict[str, Any] = {
        "policy": "CnnPolicy" if is_atari else "MlpPolicy",
        "env": envs,
        "learning_rate": config.lr,
        "n_steps": config.num_steps,
        "gamma": config.gamma,
        "gae_lambda": config.effective_gae_lambda,
        "ent_coef": config.entropy_coef,
        "vf_coef": config.value_loss_coef,
        "max_grad_norm": config.max_grad_norm,
        "seed": config.seed,
        "device": config.device,
    }
    if config.traits is A2CTraits:
        return A2C(**common, rms_prop_eps=config.eps)
    kind: type[PPO] = import_module("sbx").PPO if jax else PPO
    return kind(
        **common,
        batch_size=config.rollout_size // config.num_mini_batch,
        n_epochs=config.ppo_epoch,
        clip_range=config.clip_param,
        clip_range_vf=config.clip_param if config.clip_value_loss else None,
    )


def peer_rate(config: Config, jax: bool = False) -> float:
    """Steps per second over whole iterations, after the first."""
    clock = _Clock()
    model = build_peer(config, jax).learn(config.total_steps, callback=clock)
    return (model.num_timesteps - config.rollout_size) / (time.perf_counter() - clock.starts[1])


class _Clock(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.starts: list[float] = []

    def _on_rollout_start(self) -> None:
        self.starts.append(time.perf_counter())

    def _on_step(self) -> bool:
        return True
