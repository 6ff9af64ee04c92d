"""Which settings may differ when a run is resumed."""

import dataclasses
from typing import Any

from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import UsageError, warn

# These say how to start, or were folded into another setting when the run was resolved.
_NOT_COMPARED = {"log_dir", "resume", "overwrite", "cuda", "use_linear_lr_decay"}
_HARMLESS = {
    *("gail_experts", "gail_experts_dir"),  # the checkpoint knows their contents
    *("num_workers", "env_timeout", "log_interval", "tensorboard"),
    *("save_interval", "keep_checkpoints", "save_dir"),
    *("eval_interval", "eval_episodes", "eval_deterministic", "eval_max_steps"),
}
_CHANGE_ROUNDING = {
    *("device", "engine", "num_threads", "num_lanes"),
    *("cuda_deterministic", "cuda_graphs", "precision"),
}


def keep_machine_choices(config: Config, stored: Config) -> Config:
    """Automatic choices that depend on the machine stay as they were, and so do the bits."""
    kept: dict[str, Any] = {
        name: getattr(stored, name)
        for name in ("num_threads", "num_lanes")
        if getattr(config, name) is None
    }
    if config.engine == "auto" and stored.engine == "torch":
        kept["engine"] = "torch"
    if config.device == "auto" and stored.device == "cpu":
        kept["device"] = "cpu"
    return dataclasses.replace(config, **kept)


def review_changes(stored: Config, config: Config) -> tuple[dict[str, list[Any]], bool]:
    """List what differs, or refuse it. Returns the changes, and whether the result stays exact."""
    changes = {
        field.name: [getattr(stored, field.name), getattr(config, field.name)]
        for field in dataclasses.fields(Config)
        if field.name not in _NOT_COMPARED
        and getattr(stored, field.name) != getattr(config, field.name)
    }
    allowed = _HARMLESS | _CHANGE_ROUNDING
    if config.total_steps >= stored.total_steps:
        allowed |= {"num_env_steps"}
    lines = {name: f"{flag(name)}: {old!r} -> {new!r}" for name, (old, new) in changes.items()}
    if refused := changes.keys() - allowed:
        listed = [f"  {line}{' (refused)' * (name in refused)}" for name, line in lines.items()]
        advice = "Put the refused ones back, or start a new run in another --log-dir."
        raise UsageError("\n".join(["These settings differ from the run's:", *listed, advice]))
    for name, line in lines.items():
        rounding = name in _CHANGE_ROUNDING
        warn(line + (", so the result will differ from an unbroken run's." if rounding else ""))
    extended = config.total_steps > stored.total_steps
    if extended:
        warn(f"Extending the run to {config.total_steps:,} steps; schedules follow the new total.")
    return changes, not (extended or changes.keys() & _CHANGE_ROUNDING)
