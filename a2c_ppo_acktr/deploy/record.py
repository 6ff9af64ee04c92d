"""Plays a saved policy, and keeps its episodes as demonstrations."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from a2c_ppo_acktr.algo.gail.recorded import recording
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.seeding import Stream
from a2c_ppo_acktr.core.types import MAIN_GROUP, Trajectory
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.policy.action_scale import ActionScale
from a2c_ppo_acktr.runs.checkpoints import serialise
from a2c_ppo_acktr.runs.outputs import named_output
from a2c_ppo_acktr.training.evaluation import saved_evaluator


def record(
    run: str | os.PathLike[str], out: str, best: bool, settings: Mapping[str, Any]
) -> dict[str, Any]:
    output = named_output(out, "--out", (".pt",), "record")
    chunks: list[list[Tensor]] = []

    def keep() -> None:
        storage = evaluator.players[MAIN_GROUP].storage
        columns = (
            storage.live & torch.tensor(evaluator.counts, device=storage.device),
            storage.first,
            storage.actions,
            storage.rewards,
            *storage.obs.values(),
        )
        chunks.append([column[: storage.steps].to("cpu", copy=True) for column in columns])

    # Not evaluation's seeds, or an imitator would be judged from the very starts that it was shown.
    with saved_evaluator(run, best, settings, stream=Stream.RECORDING) as evaluator:
        if evaluator.config.multi_agent:
            raise UsageError(f"{run} trained groups of agents, and only a single agent records.")
        episodes, spec, config = evaluator.run(keep), evaluator.source.spec, evaluator.config
    live, *columns = map(torch.cat, zip(*chunks, strict=True))
    columns[1] = ActionScale(spec, config.scale_actions).to_env(columns[1])
    low, high = torch.from_numpy(ActionCodec(spec.action_space).continuous_bounds())
    columns[1][..., len(spec.actions.choices) :].clamp_(low, high)  # as the environment got them
    trajectories, taken = [], [0] * spec.slots
    for _, length, slot, _ in episodes:
        steps = live[:, slot].nonzero()[taken[slot] : taken[slot] + length, 0]
        taken[slot] += length
        first, actions, rewards, *frames = (column[steps, slot] for column in columns)
        named = {part.name: each for part, each in zip(spec.parts, frames, strict=True)}
        trajectories.append(Trajectory(named, first, actions, rewards))
    output.write(serialise(recording(trajectories, spec, config.env_name)))
    return evaluator.results(episodes)
