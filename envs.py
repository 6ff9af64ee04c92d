"""Upstream's ``make_vec_envs``, on the worker pool. Run alone, this is ``a2c-ppo check-env``."""

import os
import sys
from typing import TYPE_CHECKING

from a2c_ppo_acktr import Config
from a2c_ppo_acktr.cli.main import main

if TYPE_CHECKING:
    import torch

    from a2c_ppo_acktr.compat.vec_env import VecEnv


def make_vec_envs(
    env_name: str,
    seed: int,
    num_processes: int,
    gamma: float | None,
    log_dir: str | os.PathLike[str] | None,
    device: "torch.device | str",
    allow_early_resets: bool,
    num_frame_stack: int | None = None,
) -> "VecEnv":
    """Start the environments. Vectors are normalised, and rewards too unless ``gamma`` is None."""
    from a2c_ppo_acktr.compat.vec_env import VecEnv  # workers import this file, but not torch

    config = Config(
        algo="a2c",
        read_by_shape=True,
        env_name=env_name,
        seed=seed,
        num_processes=num_processes,
        frame_stack=num_frame_stack,
        gamma=Config.gamma if gamma is None else gamma,
        normalize_reward=False if gamma is None else None,
        log_dir=None if log_dir is None else os.fspath(log_dir),
        engine="torch",
    )
    return VecEnv(config, device, allow_early_resets)


if __name__ == "__main__":
    sys.exit(main(["check-env", *sys.argv[1:]]))
