"""The standard workloads, and how long one timed run of each is."""

from typing import Any, NamedTuple

from a2c_ppo_acktr.config.schema import Config


class Workload(NamedTuple):
    title: str
    settings: dict[str, Any]
    # Both sides run for some seconds; a rate does not depend on the length.
    our_updates: int
    peer_updates: int

    def config(self, updates: int, **settings: Any) -> Config:
        steps = updates * self.settings["num_steps"] * self.settings["num_processes"]
        return Config(**self.settings | settings, num_env_steps=steps)


def _ppo(env_name: str, num_processes: int, num_steps: int, **settings: Any) -> dict[str, Any]:
    sizes = {"num_processes": num_processes, "num_steps": num_steps}
    return {"algo": "ppo", "use_gae": True, "env_name": env_name} | sizes | settings


_SHORT = {"ppo_epoch": 4, "num_mini_batch": 4, "lr": 2.5e-4}
_LONG = {"ppo_epoch": 10, "num_mini_batch": 32, "lr": 3e-4, "entropy_coef": 0}

WORKLOADS = {
    "W1": Workload("PPO, 8 CartPoles", _ppo("CartPole-v1", 8, 128, **_SHORT), 200, 30),
    "W2": Workload("PPO, 1 HalfCheetah", _ppo("HalfCheetah-v5", 1, 2048, **_LONG), 25, 4),
    "W3": Workload("PPO, 16 HalfCheetahs", _ppo("HalfCheetah-v5", 16, 128, **_LONG), 40, 6),
    "W3-batch": Workload(
        "PPO, 16 HalfCheetahs in one MuJoCo batch",
        _ppo("HalfCheetah-v5", 16, 128, **_LONG, env_backend="mujoco-batch"),
        40,
        6,
    ),
    "W4": Workload(
        "PPO, 8 Pongs",
        _ppo("PongNoFrameskip-v4", 8, 128, **_SHORT, clip_param=0.1, cnn="nature"),
        5,
        4,
    ),
    "W5": Workload(
        "A2C, 16 CartPoles",
        {"algo": "a2c", "env_name": "CartPole-v1", "num_processes": 16, "num_steps": 5},
        3000,
        600,
    ),
    "W6": Workload(
        "PPO, 4,096 tensor CartPoles",
        _ppo("CartPole-v1", 4096, 32, ppo_epoch=2, num_mini_batch=8, env_backend="tensor"),
        20,
        3,
    ),
}
