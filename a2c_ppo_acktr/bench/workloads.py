"""The standard workloads, and what each is compared with."""

from typing import Any, NamedTuple

from a2c_ppo_acktr.config.files import load_config
from a2c_ppo_acktr.config.schema import Config

ENDLESS = 10**6  # updates: the clock ends a timed run


class Workload(NamedTuple):
    title: str
    settings: dict[str, Any]
    peers: tuple[str, ...] = ("sb3",)
    peers_run: str | None = None  # the workload that they run, if not this one
    busy: bool = False  # with an endless loop on each core

    def config(self, updates: int = ENDLESS, **settings: Any) -> Config:
        steps = updates * self.settings["num_steps"] * self.settings["num_processes"]
        return load_config(**{"preset": "upstream"} | self.settings | settings, num_env_steps=steps)


def _ppo(env_name: str, num_processes: int, num_steps: int, **settings: Any) -> dict[str, Any]:
    sizes = {"num_processes": num_processes, "num_steps": num_steps}
    return {"algo": "ppo", "use_gae": True, "env_name": env_name} | sizes | settings


_SHORT = {"ppo_epoch": 4, "num_mini_batch": 4, "lr": 2.5e-4}
_LONG = {"ppo_epoch": 10, "num_mini_batch": 32, "lr": 3e-4, "entropy_coef": 0}
_OWN = {"algo": f"{__package__}.user_loss:Decayed", "activation": "elu", "layer_norm": True}
_W1 = _ppo("CartPole-v1", 8, 128, **_SHORT)
_W3 = _ppo("HalfCheetah-v5", 16, 128, **_LONG)
_W4 = _ppo("PongNoFrameskip-v4", 8, 128, **_SHORT, clip_param=0.1, cnn="nature")
_W7 = _ppo("Pendulum-v1", 4, 1024, ppo_epoch=2, num_mini_batch=16, env_backend="tensor")
_W7 |= {"activation": "relu", "gamma": 0.9}
_W8 = _ppo("MinAtar/Breakout-v1", 16, 128, ppo_epoch=4, num_mini_batch=8)
_CONTROL = {"preset": "control", "num_processes": 16, "num_steps": 128}
_BOTH = ("sb3", "sbx")  # sbx has no A2C, and no recurrent PPO

WORKLOADS = {
    "W1": Workload("PPO, 8 CartPoles", _W1, _BOTH),
    "W1-own": Workload("W1 with an own loss, ELU and LayerNorm", _W1 | _OWN, _BOTH, "W1"),
    "W1-tensor": Workload(
        "W1 on tensor CartPoles", _W1 | {"env_backend": "tensor"}, ("sb3", "rejax"), "W1"
    ),
    "W1-lstm": Workload(
        "W1 with an LSTM", _W1 | {"recurrent_policy": True, "recurrent_cell": "lstm"}
    ),
    "W1-busy": Workload("W1 on a busy machine", _W1, ("no-workers",), busy=True),
    "W2": Workload("PPO, 1 HalfCheetah", _ppo("HalfCheetah-v5", 1, 2048, **_LONG), _BOTH),
    "W3": Workload("PPO, 16 HalfCheetahs", _W3, _BOTH),
    "W3-own": Workload("W3 with an own loss, ELU and LayerNorm", _W3 | _OWN, _BOTH, "W3"),
    "W3-batch": Workload(
        "W3 in one MuJoCo batch", _W3 | {"env_backend": "mujoco-batch"}, _BOTH, "W3"
    ),
    "W3-wide": Workload(
        "W3 with layers of 512, 256 and 128", _W3 | {"hidden_sizes": (512, 256, 128)}, _BOTH
    ),
    "W3-busy": Workload("W3 on a busy machine", _W3, ("no-workers",), busy=True),
    "W4": Workload("PPO, 8 Pongs", _W4),
    "W4-bf16": Workload("W4 in bfloat16", _W4 | {"precision": "bf16"}, peers_run="W4"),
    "W5": Workload(
        "A2C, 16 CartPoles",
        {"algo": "a2c", "env_name": "CartPole-v1", "num_processes": 16, "num_steps": 5},
    ),
    "W6": Workload(
        "PPO, 4,096 tensor CartPoles",
        _ppo("CartPole-v1", 4096, 32, ppo_epoch=2, num_mini_batch=8, env_backend="tensor"),
        ("sb3", "rejax"),
    ),
    "W7": Workload("PPO, 4 tensor Pendulums", _W7, ()),
    "W8": Workload("PPO, 16 MinAtar Breakouts", _W8, ()),
    "control": Workload("that preset on HalfCheetah", _CONTROL, ()),
}
