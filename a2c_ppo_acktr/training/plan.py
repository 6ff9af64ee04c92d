"""Settles every automatic setting, from the environment's spaces and from the machine."""

import dataclasses
from typing import Any, NamedTuple

import torch

from a2c_ppo_acktr.config.fields import is_unset
from a2c_ppo_acktr.config.schema import Config, for_one_of
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.engines.fused.support import why_not_fused
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.base import EnvSource
from a2c_ppo_acktr.training.policy_mapping import PolicyMapping, anchored, map_policies

_MOST_THREADS = 8


class RunPlan(NamedTuple):
    """A run that has been checked, and has started nothing."""

    config: Config  # resolved, and for the whole job
    source: EnvSource  # this rank's share
    mapping: PolicyMapping


def plan(config: Config) -> RunPlan:
    config = dataclasses.replace(config, group_policy=tuple(map(anchored, config.group_policy)))
    share = for_one_of(config, distributed.world_size())
    source = make_envs(env_view(share), str(pick_device(config)))
    mapping = map_policies(config, source.groups)
    # One set of settings serves every team, so it follows the one that asks the least.
    spec = min(
        (team.spec for team in mapping.teams.values()), key=lambda s: (s.has_images, s.slots)
    )
    resolved = resolve(dataclasses.replace(share, env_name=source.name), spec)
    return RunPlan(
        dataclasses.replace(resolved, num_processes=config.num_processes), source, mapping
    )


def resolve(config: Config, spec: GroupSpec) -> Config:
    """None of this depends on the workers or on timing, since all of it can change the result."""
    device = pick_device(config)
    has_lanes = config.num_processes > 1 and not (config.on_device or config.multi_agent)
    automatic: dict[str, Any] = {
        "frame_stack": 4 if spec.has_screens else 1,
        "normalize_reward": config.gail or not (spec.has_screens or spec.atari),
        "clip_rewards": spec.atari and not config.gail,
        "lr_schedule": "linear" if config.use_linear_lr_decay else "constant",
        **config.traits.defaults,
        "hidden_sizes": () if spec.has_images else (64, 64),
        "num_lanes": 2 if device.type == "cuda" and has_lanes else 1,
        "num_threads": min(usable_cores(), _MOST_THREADS) if spec.has_screens else 1,
    }
    if config.recurrent_policy:
        sequences_per_slot = -(-config.minibatches // spec.slots)
        automatic["chunk_length"] = max(config.num_steps // sequences_per_slot, 1)
        automatic["recurrent_size"] = 512 if spec.has_screens else 64
    unset = {name: value for name, value in automatic.items() if is_unset(getattr(config, name))}
    engine = _pick_engine(config, spec, device)
    return dataclasses.replace(config, device=str(device), engine=engine, **unset)


def pick_device(config: Config) -> torch.device:
    if config.device == "auto":
        use_gpu = config.cuda and config.engine != "fused" and torch.cuda.is_available()
        return torch.device("cuda" if use_gpu else "cpu")
    device = torch.device(config.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"--device {config.device}: torch {torch.__version__} finds "
            f"{torch.cuda.device_count() or 'no'} CUDA GPU(s) here. Use --device cpu, or auto."
        )
    return device


def _pick_engine(config: Config, spec: GroupSpec, device: torch.device) -> Any:
    if config.engine == "torch":
        return "torch"
    reason = why_not_fused(config, spec, device)
    if reason and config.engine == "fused":
        raise UsageError(f"--engine fused cannot run this: {reason}. Use --engine auto.")
    if reason:
        warn(f"Using the torch engine, not the fused one: {reason}.")
    return "torch" if reason else "fused"
