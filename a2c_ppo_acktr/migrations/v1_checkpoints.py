"""Converts the torch files of format 1: checkpoints, policy files and demonstrations."""

from collections.abc import Callable
from typing import Any

from a2c_ppo_acktr.migrations.v1_settings import convert_config
from a2c_ppo_acktr.migrations.v1_state import convert_state


def _complete_training(checkpoint: dict[str, Any]) -> None:
    """Add the keys that the earliest checkpoints lack. A policy file has no training."""
    if "trainer" not in checkpoint:
        return
    checkpoint.setdefault("callbacks", [])
    checkpoint.setdefault("code", {})
    checkpoint.setdefault("stopped", False)
    checkpoint["history"].setdefault("groups", {})
    checkpoint["records"].setdefault("metrics", [])
    checkpoint["records"].setdefault("unwritten", {})
    checkpoint["trainer"].setdefault("warmup_env_steps", None)


def _add_outcomes(checkpoint: dict[str, Any]) -> None:
    """No agent of a PettingZoo game used to have a step under way."""
    for world in checkpoint.get("trainer", {}).get("envs", {}).get("slots", ()):
        if "seats" in world:
            world["outcomes"] = [None] * len(world["seats"])


CHECKPOINT = [convert_config, _complete_training, _add_outcomes, convert_state]
DEMONSTRATIONS: list[Callable[[dict[str, Any]], None]] = []
