"""Converts the settings of format 1, wherever they are stored."""

import copy
from typing import Any

# Settings that a run of format 1 may lack, each with the value that does what that run did.
_ADDED: dict[str, Any] = {
    "algo_kwargs": {},
    "best_by": None,
    "callback": [],
    "callback_kwargs": {},
    "cnn_features": None,
    "critic_hidden_sizes": None,
    "critic_state": False,
    "cuda_graphs": True,
    "desired_kl": 0.01,
    "distribution": "gaussian",
    "drop_callbacks": False,
    "env_index_kwarg": None,
    "eval_env_kwargs": {},
    "freeze_obs_stats": False,
    "group_epsilon": None,
    "group_policy": [],
    "init_from": None,
    "layer_norm": False,
    "learn_slots": 65536,
    "log_info": [],
    "image_keys": [],
    "max_items": 32,
    "minibatch_size": None,
    "vector_keys": [],
    "network": None,
    "network_kwargs": {},
    "opponent_pool": 0,
    "optimiser": None,
    "pool_interval": 10,
    "precision": "float32",
    "quiet": False,
    "reset_log_std": False,
    "reward_transform": [],
    "reward_transform_kwargs": {},
    "sde_sample_freq": None,
    "share_policy": [],
    "step_info": [],
    "stop_at": None,
    "surrogate": "clip",
    "tracker": [],
    "train_groups": [],
    "trust": False,
    "weight_decay": 0.0,
}
# What every run of format 1 did, where the default now differs.
FORMER_BEHAVIOUR = {"scale_actions": False, "robust_stats": False, "read_by_shape": True}


def former_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Return what a suite of format 1 gave to the settings that are not among these."""
    is_gail = settings.get("gail") or settings.get("preset") == "gail"
    former: dict[str, Any] = FORMER_BEHAVIOUR | ({"gail_reward": "logit"} if is_gail else {})
    former |= {"state_std_gain": 1.0} if settings.get("distribution") == "state-std" else {}
    if settings.keys() & {"preset", "from_zoo"}:
        return former
    minibatches = {} if "minibatch_size" in settings else {"num_mini_batch": 32}
    slots = {} if "num_envs" in settings else {"num_processes": 16}
    return former | {"preset": "upstream", "num_steps": 5} | minibatches | slots


def convert_config(data: dict[str, Any]) -> None:
    """Complete and convert ``data["config"]``, which holds all the settings of one run."""
    config = data["config"]
    for name, value in (_ADDED | FORMER_BEHAVIOUR).items():
        config.setdefault(name, copy.copy(value))
    config.setdefault("state_std_gain", 1.0 if config["distribution"] == "state-std" else 0.1)
    convert_settings(config)


def convert_settings(settings: dict[str, Any]) -> None:
    """Convert the names and values that have changed. ``settings`` may hold only a few of them."""
    if settings.get("engine") == "fused":
        settings["engine"] = "compiled"
