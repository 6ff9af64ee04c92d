"""An entry of RL Baselines3 Zoo as a layer of our settings, with Stable-Baselines3's meaning.

What an entry leaves out gets Stable-Baselines3's default, not ours.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.config.zoo_entry import Keys, is_atari, read_entry
from a2c_ppo_acktr.config.zoo_policy import network_settings, optimiser_settings
from a2c_ppo_acktr.core.errors import UsageError, naming, warn

_ALGORITHMS = ("ppo", "a2c")
_OTHERS = ("ars", "crossq", "ddpg", "dqn", "her", "qrdqn", "sac", "td3", "tqc", "trpo")
_TELLING_KEYS = {
    "ppo": ("batch_size", "n_epochs", "clip_range"),
    "a2c": ("use_rms_prop", "rms_prop_eps"),
}
_KL_MARGIN = 1.5  # it stops at this multiple of target_kl
_ATARI_ARGUMENTS = {
    "noop_max": "noop_max",
    "frame_skip": "frameskip",
    "action_repeat_probability": "repeat_action_probability",
}


def zoo_settings(
    path: str | os.PathLike[str], env_name: str, algo: str | None = None
) -> dict[str, Any]:
    """Translate the environment's entry, and warn of each key that is not honoured.

    ``algo`` is the user's choice, if they made one.
    """
    path = Path(path)
    named = _named_algorithm(path, algo)
    name, values = read_entry(path, env_name)
    with naming(f"--from-zoo: {path}, {name}"):
        entry = Keys(values)
        settings = _translate(entry, named or _told_algorithm(entry, algo), env_name)
    if lines := entry.unhonoured():
        warn("\n  ".join([f"{path}, {name}: these are not honoured.", *lines]))
    return settings


def _named_algorithm(path: Path, algo: str | None) -> str | None:
    """Return the algorithm that the file is named after, and refuse one that does not fit."""
    if path.stem.lower() in _OTHERS:
        raise UsageError(
            f"--from-zoo: {path} is for {path.stem.upper()}, which is not offered here. "
            "Use ppo.yml, ppo_lstm.yml or a2c.yml."
        )
    named = set(_ALGORITHMS).intersection(re.split(r"[\W_]+", path.stem.lower()))
    kind = named.pop() if len(named) == 1 else None
    if algo and ":" not in algo and algo not in ((kind,) if kind else _ALGORITHMS):
        meant = kind.upper() if kind else "PPO or A2C"
        raise UsageError(f"--from-zoo: {path} is for {meant}, not for --algo {algo}. Drop one.")
    return kind


def _told_algorithm(entry: Keys, algo: str | None) -> str:
    if algo in _ALGORITHMS:
        return algo
    if "buffer_size" in entry or "train_freq" in entry:
        raise UsageError("it is for an off-policy algorithm, and none is offered here.")
    for kind, keys in _TELLING_KEYS.items():
        if any(key in entry for key in keys):
            return kind
    raise UsageError("it could be for PPO or A2C. Add --algo, or put one in the file's name.")


def _translate(entry: Keys, kind: str, env_name: str) -> dict[str, Any]:
    options = entry.inner("policy_kwargs")
    settings = {
        "algo": kind,
        "use_gae": True,
        "use_proper_time_limits": True,
        "gamma": entry.setting("gamma", "gamma", 0.99),
        "entropy_coef": entry.setting("ent_coef", "entropy_coef", 0),
        "value_loss_coef": entry.setting("vf_coef", "value_loss_coef", 0.5),
        "max_grad_norm": entry.setting("max_grad_norm", "max_grad_norm", 0.5),
        **_environment(entry, env_name),
        **network_settings(entry, options),
    }
    settings |= _ppo(entry, options, settings) if kind == "ppo" else _a2c(entry, options)
    if (seed := entry.take("seed")) is not None:
        settings["seed"] = entry.checked("seed", "seed", seed)
    if "n_timesteps" in entry:  # it finishes the last rollout, where we would drop it
        rollout = settings["num_steps"] * settings["num_processes"]
        steps = entry.setting("n_timesteps", "num_env_steps")
        settings["num_env_steps"] = -(-steps // rollout) * rollout
    return settings


def _ppo(entry: Keys, options: Keys, common: dict[str, Any]) -> dict[str, Any]:
    steps, rows = (128, 128) if common.get("recurrent_policy") else (2048, 64)
    if (value_clip := entry.take("clip_range_vf", -1)) != -1:
        entry.refuse("clip_range_vf", value_clip, "values are not clipped; see --clip-value-loss")
    target_kl = entry.setting("target_kl", "target_kl")
    return {
        "num_steps": entry.setting("n_steps", "num_steps", steps),
        "minibatch_size": entry.setting("batch_size", "minibatch_size", rows),
        "ppo_epoch": entry.setting("n_epochs", "ppo_epoch", 10),
        "gae_lambda": entry.setting("gae_lambda", "gae_lambda", 0.95),
        "advantage_norm": "minibatch" if entry.switch("normalize_advantage", True) else "none",
        "value_loss_coef": 2 * common["value_loss_coef"],  # our PPO halves the squared error
        "clip_value_loss": False,
        "target_kl": target_kl and _KL_MARGIN * target_kl,
        **_scheduled(entry, "learning_rate", 3e-4, "lr", "lr_schedule"),
        **_scheduled(entry, "clip_range", 0.2, "clip_param", "clip_schedule"),
        **optimiser_settings(options),
    }


def _a2c(entry: Keys, options: Keys) -> dict[str, Any]:
    eps = entry.setting("rms_prop_eps", "eps", 1e-5)
    return {
        "num_steps": entry.setting("n_steps", "num_steps", 5),
        "gae_lambda": entry.setting("gae_lambda", "gae_lambda", 1),
        "advantage_norm": "rollout" if entry.switch("normalize_advantage", False) else "none",
        **_scheduled(entry, "learning_rate", 7e-4, "lr", "lr_schedule"),
        **optimiser_settings(options, eps if entry.switch("use_rms_prop", True) else None),
    }


def _scheduled(entry: Keys, key: str, default: float, name: str, schedule: str) -> dict[str, Any]:
    value = entry.take(key, default)
    falls = isinstance(value, str) and value.startswith("lin_")
    start = entry.checked(key, name, value.removeprefix("lin_") if falls else value)
    return {name: start, schedule: "linear" if falls else "constant"}


def _environment(entry: Keys, env_name: str) -> dict[str, Any]:
    settings = {
        "num_processes": entry.setting("n_envs", "num_processes", 1),
        "frame_stack": entry.setting("frame_stack", "frame_stack", 1),
        "action_masks": False,
        "scale_actions": False,
        "robust_stats": False,
        **_normalisation(entry),
        **_wrappers(entry, env_name),
    }
    settings["env_kwargs"] |= entry.setting("env_kwargs", "env_kwargs", {})
    monitor = entry.inner("monitor_kwargs")
    if logged := monitor.setting("info_keywords", "log_info", ()):
        settings["log_info"] = logged
    for key, instead in (("callback", "--callback"), ("vec_env_wrapper", "--wrapper")):
        if value := entry.take(key):
            entry.refuse(key, value, f"see {instead}")
    return settings


def _normalisation(entry: Keys) -> dict[str, Any]:
    given = entry.take("normalize", False)
    options = entry.inner("normalize", {} if isinstance(given, bool) else given)
    for key, ours in (("clip_obs", 10), ("clip_reward", 10), ("epsilon", 1e-8)):
        options.only(key, ours, f"it is {ours}")
    return {
        "normalize_obs": options.switch("norm_obs", given is not False),
        "normalize_reward": options.switch("norm_reward", given is not False),
    }


def _wrappers(entry: Keys, env_name: str) -> dict[str, Any]:
    """Translate ``env_wrapper``, whose items are dotted names or map one to its arguments."""
    given = entry.take("env_wrapper", [])
    wrappers, atari = [], None
    for item in given if isinstance(given, list) else [given]:
        is_pair = isinstance(item, dict) and len(item) == 1
        path, arguments = next(iter(item.items())) if is_pair else (item, None)
        if not isinstance(path, str) or not re.fullmatch(r"[\w.]+\.\w+", path):
            raise UsageError(
                f"env_wrapper must name module.Class, with any arguments indented below it, "
                f"not {item!r:.100}."
            )
        module, _, name = path.rpartition(".")
        if path == "stable_baselines3.common.atari_wrappers.AtariWrapper":
            atari = entry.inner("AtariWrapper", arguments or {})
            continue
        keywords = entry.checked(name, "env_kwargs", arguments or {})
        try:
            wrappers.append(f"{module}:{name} {json.dumps(keywords) if keywords else ''}".strip())
        except (TypeError, ValueError):
            raise UsageError(f"{name}'s arguments must be numbers, text or lists.") from None
    settings = {"wrapper": tuple(wrappers), "clip_rewards": False, "env_kwargs": {}}
    if atari is None:
        if is_atari(env_name):
            entry.refuse("env_wrapper", given, "Atari games always get AtariWrapper's treatment")
        return settings
    atari.only("terminal_on_life_loss", True, "a lost life ends the episode")
    atari.only("screen_size", 84, "screens are 84x84")
    arguments = {ours: atari.take(key) for key, ours in _ATARI_ARGUMENTS.items() if key in atari}
    return settings | {"clip_rewards": atari.switch("clip_reward", True), "env_kwargs": arguments}
