"""The file that ``a2c-ppo record`` writes: episodes as the storage holds them, one frame a step."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.types import GroupSpec, Leaf, ObservationPart, Reading, State, Trajectory
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.envs.spaces import form_of, space_from_data, space_to_data
from a2c_ppo_acktr.migrations import migrate


def recording(trajectories: list[Trajectory], spec: GroupSpec, env_name: str) -> State:
    """Return the file's contents. The actions are in the environment's units."""
    return {
        "env_name": env_name,
        "observation_space": space_to_data(spec.observation_space),
        "action_space": space_to_data(spec.action_space),
        "reading": spec.reading._asdict(),
        "episodes": [each._asdict() for each in trajectories],
    }


def read_recording(data: State, path: Path, spec: GroupSpec, env_name: str) -> list[Trajectory]:
    if "episodes" not in data:
        raise UsageError(f"{path} holds no demonstrations. To make some: a2c-ppo record {path}")
    data = migrate(data, "demonstrations", path)
    observations, actions = (space_from_data(data[f"{k}_space"]) for k in ("observation", "action"))
    parts = ObservationCodec(observations, Reading(**data["reading"])).parts
    found = f"{data['env_name']}, observations {observations}, actions {actions}"
    # The user's own environments may go by any name, so only two registered ids can disagree.
    other_task = _task(data["env_name"]) != _task(env_name)
    if (_form(parts), form_of(actions)) != (_form(spec.parts), form_of(spec.action_space)) or (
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
    return [each._replace(frames=_rearranged(each.frames, parts, spec.parts)) for each in episodes]


def _form(parts: Sequence[ObservationPart]) -> dict[Any, Any]:
    return {x.path: (x.space.shape, x.options) for part in parts for x in part.leaves}


def _rearranged(
    frames: dict[str, Tensor], old: Sequence[ObservationPart], new: Sequence[ObservationPart]
) -> dict[str, Tensor]:
    """Move ``[steps, *shape]`` frames into other parts: this run may read its entries otherwise."""
    if [(part, _form([part])) for part in old] == [(part, _form([part])) for part in new]:
        return frames

    def place(leaf: Leaf, arrays: dict[str, Tensor]) -> Tensor:
        array = arrays[leaf.part]
        return array[:, leaf.columns] if leaf.options else leaf.view_of(array)

    steps = len(frames[old[0].name])
    moved = {p.name: torch.zeros(steps, *p.shape, dtype=getattr(torch, p.dtype)) for p in new}
    sources = {leaf.path: place(leaf, frames) for part in old for leaf in part.leaves}
    for leaf in (leaf for part in new for leaf in part.leaves):
        place(leaf, moved).copy_(sources[leaf.path])
    return moved


def _task(env_name: str) -> str:
    """Return the task that an id names: ``ALE/Pong-v5`` and ``PongNoFrameskip-v4`` are one."""
    return re.sub(r"^ALE/|(NoFrameskip)?-v\d+$", "", env_name)


def mismatch(source: object, found: str, spec: GroupSpec) -> UsageError:
    return UsageError(
        f"The demonstrations in {source} do not fit this environment.\n"
        f"  demonstrations: {found}\n"
        f"  environment: observations {spec.observation_space}, actions {spec.action_space}"
    )
