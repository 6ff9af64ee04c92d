"""Which settings may differ when a run is resumed."""

import dataclasses
from typing import Any

import torch

from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.config.schema import OBJECT, Config, stored_settings
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.runs.manifest import CONSENTS

# These say how to start, or were folded into another setting when the run was resolved.
_NOT_COMPARED = {"log_dir", "resume", "overwrite", "cuda", "use_linear_lr_decay", *CONSENTS}
_HARMLESS = {
    *("gail_experts", "gail_experts_dir"),  # the checkpoint knows their contents
    *("num_workers", "env_timeout", "log_interval", "log_info", "tensorboard", "tracker"),
    *("quiet", "best_by", "stop_at", "eval_env_kwargs"),
    *("save_interval", "keep_checkpoints", "save_dir"),
    *("eval_interval", "eval_episodes", "eval_deterministic", "eval_max_steps"),
}
_CHANGE_ROUNDING = {
    *("device", "engine", "num_threads", "num_lanes"),
    *("cuda_deterministic", "cuda_graphs", "precision"),
}
_OF_EVALUATION = ("eval_env_kwargs", "eval_episodes", "eval_deterministic", "eval_max_steps")
_OF_CALLBACKS = {"callback", "callback_kwargs"}
CHANGE_METRICS = {"log_info", *(name for name in _HARMLESS if name.startswith("eval_"))}


def keep_machine_choices(config: Config, stored: Config) -> Config:
    """Keep the stored run's automatic choices: another machine or version might make others."""
    names = {name for name in ("num_threads", "num_lanes") if getattr(config, name) is None}
    names |= config.automatic - {"use_linear_lr_decay"}
    if "use_linear_lr_decay" in config.given:
        names -= {"lr_schedule"}
    kept: dict[str, Any] = {name: getattr(stored, name) for name in names}
    has_gpu = config.cuda and stored.device == "cuda" and torch.cuda.is_available()
    if config.device == "auto" and (stored.device == "cpu" or has_gpu):
        kept["device"] = stored.device
    if config.engine == "auto" and (
        stored.engine == "torch" or config.device in ("auto", stored.device)
    ):
        kept["engine"] = stored.engine
    return dataclasses.replace(config, **kept)


def list_changes(stored: Config, config: Config) -> dict[str, list[Any]]:
    """Return the old and the new value of what differs, or refuse it."""
    old, new = stored_settings(stored), stored_settings(config)
    changes = {n: [old[n], new[n]] for n in old if n not in _NOT_COMPARED and old[n] != new[n]}
    allowed = _HARMLESS | _CHANGE_ROUNDING | _OF_CALLBACKS
    allowed |= {name for name, pair in changes.items() if _only_objects_differ(*pair)}
    if config.total_steps >= stored.total_steps:
        allowed |= {"num_env_steps"}
    if refused := changes.keys() - allowed:
        listed = [f"  {_line(n, changes)}{' (refused)' * (n in refused)}" for n in changes]
        advice = "Put the refused ones back, or start a new run in another --log-dir."
        raise UsageError("\n".join(["These settings differ from the run's:", *listed, advice]))
    return changes


def announce_changes(
    stored: Config, config: Config, changes: dict[str, list[Any]], is_portable: bool
) -> list[str]:
    """Warn of each changed setting, and return the lines of those that change the result."""
    felt = changes.keys() - _HARMLESS - {"num_env_steps"}
    if is_portable:  # the run is all machine code, which gives the same bits on any threads
        felt.discard("num_threads")
    for name in changes:
        outcome = ", so the result will differ from an unbroken run's." if name in felt else ""
        warn(_line(name, changes) + outcome)
    extended = config.total_steps > stored.total_steps
    if extended:
        warn(f"Extending the run to {config.total_steps:,} steps; schedules follow the new total.")
        felt.add("num_env_steps")
    return [_line(name, changes) for name in changes if name in felt]


def measure_of_best(config: Config) -> list[Any]:
    """Return the settings on which the scores that choose ``best.pt`` depend."""
    names = ["best_by", *(_OF_EVALUATION if config.eval_interval else ())]
    return [stored_settings(config)[name] for name in names]


def _line(name: str, changes: dict[str, list[Any]]) -> str:
    return "{}: {!r} -> {!r}".format(flag(name), *changes[name])


def _only_objects_differ(old: Any, new: Any) -> bool:
    """Equal objects may pickle differently, so another digest is no ground for refusing."""
    if not (isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys()):
        return False
    pairs = [(old[key], new[key]) for key in old if old[key] != new[key]]
    return all(isinstance(each, dict) and OBJECT in each for pair in pairs for each in pair)
