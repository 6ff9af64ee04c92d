"""Trains Stable-Baselines3's SAC on one thread for some seconds, and prints its evaluation return.

python scripts/sb3_sac.py HalfCheetah-v5 900 1 runs/sac/seed1

The settings are RL Zoo's for MuJoCo. The folder gets a Monitor file, which ``a2c-ppo plot`` reads.
"""

import argparse
import time

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

_EPISODES, _FIRST_EVALUATION_SEED = 20, 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env_name")
    parser.add_argument("seconds", type=float)
    parser.add_argument("seed", type=int)
    parser.add_argument("folder")
    given = parser.parse_args()
    torch.set_num_threads(1)
    envs = make_vec_env(given.env_name, seed=given.seed, monitor_dir=given.folder)
    model = SAC("MlpPolicy", envs, learning_starts=10_000, seed=given.seed, device="cpu")
    deadline = time.monotonic() + given.seconds
    model.learn(10**9, callback=lambda *_: time.monotonic() < deadline)
    envs = make_vec_env(given.env_name, _EPISODES, seed=_FIRST_EVALUATION_SEED + given.seed)
    score = evaluate_policy(model, envs, _EPISODES, deterministic=True)[0]
    print(f"{score:.1f} after {model.num_timesteps} steps")


if __name__ == "__main__":
    main()
