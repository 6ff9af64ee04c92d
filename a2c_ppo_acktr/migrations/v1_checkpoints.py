"""Converts the torch files of format 1: checkpoints, policy files and demonstrations."""

from typing import Any

from a2c_ppo_acktr.migrations.v1_settings import convert_config
from a2c_ppo_acktr.migrations.v1_state import convert_state


def _complete_training(checkpoint: dict[str, Any]) -> None:
    """Add the keys that the earliest checkpoints lack. A policy file has no training."""
    if "trainer" not in checkpoint:
        return
    checkpoint.setdefault("callbacks", [])
    checkpoint.setdefault("stopped", False)
    checkpoint["steered_updates"] = 0
    checkpoint["history"].setdefault("groups", {})
    checkpoint["records"].setdefault("metrics", [])
    checkpoint["records"].setdefault("unwritten", {})
    checkpoint["trainer"].setdefault("warmup_env_steps", None)


def _add_outcomes(checkpoint: dict[str, Any]) -> None:
    """No agent of a PettingZoo game used to have a step under way."""
    for world in checkpoint.get("trainer", {}).get("envs", {}).get("slots", ()):
        if "seats" in world:
            world["outcomes"] = [None] * len(world["seats"])


def _add_wrapper_statistics(checkpoint: dict[str, Any]) -> None:
    """Those of a user's normalising wrapper were not saved with the policy."""
    for policy in checkpoint["policies"].values():
        policy["wrapper_statistics"] = None


def _add_engines(checkpoint: dict[str, Any]) -> None:
    """The engines of that time rounded by the processor."""
    trainer = checkpoint.get("trainer", {})
    for rank in (trainer, *trainer.get("other_ranks", ())):
        for learner in rank.get("learners", {}).values():
            learner["engine"] = {"failures": {}, "is_portable": False}


def _add_return_statistics(checkpoint: dict[str, Any]) -> None:
    """Copy the rewards' scale to each policy. Only an imported policy used to have it there."""
    for name, learner in checkpoint.get("trainer", {}).get("learners", {}).items():
        for transform in learner["rewards"]:
            for group in name.split("+") if transform.keys() == {"sums", "moments"} else ():
                checkpoint["policies"][group]["return_statistics"] = transform["moments"]
    for policy in checkpoint["policies"].values():
        policy.setdefault("return_statistics", None)


def _add_reading(recording: dict[str, Any]) -> None:
    """Images used to be told from other arrays by their shape."""
    recording["reading"] = {"critic_keys": recording.pop("critic_keys"), "by_shape": True}


CHECKPOINT = [
    convert_config,
    _complete_training,
    _add_outcomes,
    convert_state,
    _add_wrapper_statistics,
    _add_return_statistics,
    _add_engines,
]
DEMONSTRATIONS = [_add_reading]
