"""Trains Stable-Baselines3's default PPO on one thread, and prints its evaluation return.

python scripts/sb3_defaults.py Pendulum-v1 200000 1
"""

import argparse

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

_EPISODES, _COPIES, _FIRST_EVALUATION_SEED = 50, 10, 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env_name")
    parser.add_argument("steps", type=int)
    parser.add_argument("seed", type=int)
    given = parser.parse_args()
    torch.set_num_threads(1)
    model = PPO("MlpPolicy", given.env_name, seed=given.seed, device="cpu").learn(given.steps)
    envs = make_vec_env(given.env_name, _COPIES, seed=_FIRST_EVALUATION_SEED + given.seed)
    print(evaluate_policy(model, envs, _EPISODES, deterministic=True)[0])


if __name__ == "__main__":
    main()
