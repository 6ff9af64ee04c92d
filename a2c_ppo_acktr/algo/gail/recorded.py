"""The file that ``a2c-ppo record`` writes: episodes as the storage holds them, one frame a step."""

import re
from pathlib import Path

from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.types import GroupSpec, State, Trajectory
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.envs.spaces import form_of, space_from_data, space_to_data
from a2c_ppo_acktr.migrations import migrate


def recording(
    trajectories: list[Trajectory], spec: GroupSpec, env_name: str, critic_keys: tuple[str, ...]
) -> State:
    return {
        "env_name": env_name,
        "observation_space": space_to_data(spec.observation_space),
        "action_space": space_to_data(spec.action_space),
        "critic_keys": critic_keys,
        "episodes": [each._asdict() for each in trajectories],
    }


def read_recording(data: State, path: Path, spec: GroupSpec, env_name: str) -> list[Trajectory]:
    if "episodes" not in data:
        raise UsageError(f"{path} holds no demonstrations. To make some: a2c-ppo record {path}")
    data = migrate(data, "demonstrations", path)
    observations, actions = (space_from_data(data[f"{k}_space"]) for k in ("observation", "action"))
    parts = ObservationCodec(observations, data["critic_keys"]).parts
    keys = f", --critic-keys {' '.join(data['critic_keys'])}" if data["critic_keys"] else ""
    found = f"{data['env_name']}, observations {observations}, actions {actions}{keys}"
    # The user's own environments may go by any name, so only two registered ids can disagree.
    other_task = _task(data["env_name"]) != _task(env_name)
    if (parts, form_of(actions)) != (spec.parts, form_of(spec.action_space)) or (
        other_task and ":" not in data["env_name"] + env_name
    ):
        raise mismatch(path, found, spec)
    if other_task:
        warn(f"{path} was recorded in {data['env_name']}, and this is {env_name}.")
    episodes = [Trajectory(**episode) for episode in data["episodes"]]
    for frames, first, taken, _ in episodes:
        shapes = [frames[part.name].shape for part in parts] + [taken.shape]
        widths = [part.shape for part in parts] + [(spec.actions.width,)]
        if shapes != [(len(first), *width) for width in widths]:
            raise mismatch(
                path, f"{len(first)} steps in arrays of {list(map(tuple, shapes))}", spec
            )
    return episodes


def _task(env_name: str) -> str:
    """``ALE/Pong-v5`` and ``PongNoFrameskip-v4`` are one task."""
    return re.sub(r"^ALE/|(NoFrameskip)?-v\d+$", "", env_name)


def mismatch(source: object, found: str, spec: GroupSpec) -> UsageError:
    return UsageError(
        f"The demonstrations in {source} do not fit this environment.\n"
        f"  demonstrations: {found}\n"
        f"  environment: observations {spec.observation_space}, actions {spec.action_space}"
    )
