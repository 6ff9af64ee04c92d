"""Saves a vector environment whose state is all in plain attributes."""

from typing import Any

from gymnasium.vector import SyncVectorEnv

from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.plain_data import NotRestored
from a2c_ppo_acktr.envs.snapshot import load_attributes, save_attributes


def save_vector(env: Any, members: list[Any]) -> State:
    """``members`` are the environments of a ``SyncVectorEnv``."""
    texts = []
    for holder in (env, *members):
        text, opaque = save_attributes(holder)
        if blocking := [name for name in opaque if not _needs_no_saving(name)]:
            return {"obstacle": f"they keep state in {blocking[0]}, which is not plain data"}
        texts.append(text)
    return {"attributes": texts}


def restore_vector(env: Any, members: list[Any], state: State) -> str | None:
    if len(state.get("attributes", ())) != 1 + len(members):
        return "they were built by other code when they were saved"
    for holder, text in zip((env, *members), state["attributes"], strict=True):
        try:
            if not load_attributes(holder, text):
                return "they held objects that a reset does not bring back"
        except NotRestored as reason:
            return f"one {reason}"
    return None


def _needs_no_saving(attribute: str) -> bool:
    """Whether it is fixed at construction, saved as a member, or rewritten by every step."""
    owner, _, name = attribute.partition(".")
    if owner == SyncVectorEnv.__name__:
        return name in ("envs", "env_fns", "autoreset_mode", "_env_obs", "_observations")
    return name in ("autoreset_mode", "_autoreset_mode")
