"""GAIL copies a behaviour, not just a score: ``python examples/imitate_a_script.py [X [SEED]]``.

A script balances CartPole with the cart parked at X. Staying up anywhere would earn a positive
imitation reward, so an imitator that parks there too has learned it from the demonstrations.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

import a2c_ppo_acktr

Episode = tuple[np.ndarray, np.ndarray]  # observations and actions


def play(policy: Callable[[np.ndarray], Any], seed: int) -> Episode:
    env = gymnasium.make("CartPole-v1")
    observations, actions, ended = [env.reset(seed=seed)[0]], [], False
    while not ended:
        actions.append(policy(observations[-1]))
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        observations.append(observation)
        ended = terminated or truncated
    return np.array(observations[:-1]), np.array(actions)


def describe(name: str, episodes: list[Episode]) -> None:
    length = np.mean([len(actions) for _, actions in episodes])
    position = np.mean([observations[-100:, 0].mean() for observations, _ in episodes])
    print(f"{name:<9} return {length:.0f}, cart at {position:+.2f} over the last 100 steps")


def main(target: str = "1.0", seed: str = "1", steps: str = "200_000") -> None:
    def script(observation: np.ndarray) -> int:
        return int(np.dot(observation - [float(target), 0, 0, 0], [1, 1.5, 15, 3]) > 0)

    shown = [play(script, index) for index in range(4)]
    states, actions = (torch.tensor(np.array(column)) for column in zip(*shown, strict=True))
    rewards = torch.ones(actions.shape)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "script.pt")
        padded = {"states": states, "actions": actions, "rewards": rewards}
        torch.save(padded | {"lengths": rewards.sum(1).long()}, file)
        config = a2c_ppo_acktr.load_config(
            preset="gail",
            env_name="CartPole-v1",
            gail_experts=file,
            num_env_steps=steps,
            seed=seed,
        )
        imitator = a2c_ppo_acktr.load_policy(a2c_ppo_acktr.train(config).run_dir)
    describe("Script:", shown)
    describe("Imitator:", [play(imitator, 100 + index) for index in range(10)])


if __name__ == "__main__":
    main(*sys.argv[1:])
