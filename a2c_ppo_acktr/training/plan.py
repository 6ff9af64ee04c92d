"""Settles every automatic setting, from the environment's spaces and from the machine."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from a2c_ppo_acktr.config.defaults import task_defaults, task_kind
from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.config.schema import Config, for_one_of, settings_of, with_given
from a2c_ppo_acktr.config.usage import unused_settings, warn_of_unused
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.core.plugins import given_object, is_local
from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.base import EnvSource
from a2c_ppo_acktr.envs.robot_simulators import ROBOT_SIMULATORS
from a2c_ppo_acktr.training.devices import pick_device
from a2c_ppo_acktr.training.plugins import with_classes
from a2c_ppo_acktr.training.policy_mapping import PolicyMapping, anchored, map_policies
from a2c_ppo_acktr.training.transfer import inherit_network

_MOST_THREADS = 8
_LIMITS = {  # where a huge value would take for ever, and not run out of memory
    **dict.fromkeys(("ppo_epoch", "gail_epoch", "gail_warmup_epoch", "gail_bc_epochs"), 10_000),
    "frame_stack": 1024,
    "num_threads": 1024,
    "warmup_steps": 10_000_000,
}


class RunPlan(NamedTuple):
    """A run that has been checked, and has started nothing."""

    config: Config  # resolved, and for the whole job
    source: EnvSource  # this rank's share
    mapping: PolicyMapping
    unused: dict[str, str]  # the settings that it does not read, and why


def plan(requested: Config, is_new: bool = True) -> RunPlan:
    """Check the settings, probe the environment, and resolve every automatic setting."""
    config = _anchored(with_classes(requested))
    if is_new:
        _require_limits(config)
        config = inherit_network(config) if config.init_from else config
    share = for_one_of(config, distributed.world_size())
    envs = env_view(share, first_env_index=distributed.rank() * share.num_processes)
    device = pick_device(config)
    source = make_envs(envs, str(device))
    mapping = map_policies(config, source.groups)
    specs = [team.spec for team in mapping.teams.values()]
    # One set of settings serves every team, so it follows the one that asks the least.
    spec = min(specs, key=lambda each: (each.has_images, each.slots))
    # A source on the device has been made for it, so screens can no longer change the choice.
    has_screens = not config.on_device and any(each.has_screens for each in specs)
    device = pick_device(config, has_screens) if has_screens else device
    is_the_users = given_object(config.env_name) is not None or is_local(config.env_name)
    name = config.env_name if is_the_users else source.name
    resolved = resolve(dataclasses.replace(share, env_name=name, device=str(device)), spec)
    unused = unused_settings(resolved, specs)
    if is_new:
        warn_of_unused(requested, unused)
    whole = dataclasses.replace(resolved, num_processes=config.num_processes)
    return RunPlan(whole, source, mapping, unused)


def resolve(config: Config, spec: GroupSpec) -> Config:
    """Return the settings with a value for each automatic one.

    None of them depends on the workers or on timing, since all can change the result.
    """
    given, config = config.given, _with_task_defaults(config, spec)
    device = pick_device(config)
    has_lanes = config.num_processes > 1 and not (config.on_device or config.multi_agent)
    is_stacked = any(leaf.is_stack for part in spec.parts for leaf in part.leaves)
    automatic: dict[str, Any] = {
        "frame_stack": 4 if spec.has_screens and not is_stacked else 1,
        "normalize_reward": config.gail or not (spec.has_screens or spec.atari),
        "clip_rewards": spec.atari and not config.gail,
        "lr_schedule": "linear" if config.use_linear_lr_decay else "constant",
        "hidden_sizes": () if spec.has_images else (64, 64),
        **config.traits.defaults,
        "num_lanes": 2 if device.type == "cuda" and has_lanes else 1,
        "num_threads": min(usable_cores(), _MOST_THREADS) if spec.has_screens else 1,
    }
    if config.opponent_pool:  # scores in self-play show no progress, and those of evaluations do
        automatic["eval_interval"] = 10 * config.pool_interval
    if config.minibatch_size:
        slots = min(spec.slots, config.learn_slots) if config.multi_agent else spec.slots
        rows = config.num_steps * slots
        count = min(-(-rows * distributed.world_size() // config.minibatch_size), rows)
        config = dataclasses.replace(config, num_mini_batch=count)
    if config.recurrent_policy:
        sequences_per_slot = -(-config.minibatches // spec.slots)
        automatic["chunk_length"] = max(config.num_steps // sequences_per_slot, 1)
        automatic["recurrent_size"] = 512 if spec.has_screens else 64
    unset = {name: value for name, value in automatic.items() if getattr(config, name) is None}
    settled: dict[str, Any] = settings_of(config) | unset | {"device": str(device)}
    if config.engine == "auto":
        settled["engine"] = (
            "torch" if device.type == "cuda" and not config.cuda_graphs else "compiled"
        )
    return with_given(Config(**settled), given)


def _with_task_defaults(config: Config, spec: GroupSpec) -> Config:
    """Give the settings that nobody chose their values for this kind of task."""
    upstream = {name: getattr(Config, name) for name in config.automatic}
    values = upstream | task_defaults(config.traits, task_kind(spec), config.gail)
    sequences = -(-config.num_steps // (config.chunk_length or 1)) * config.num_processes
    values["num_mini_batch"] = min(values.get("num_mini_batch", 1), sequences)
    if "recompute_advantages" not in config.traits.own_settings:  # it would be refused
        values["recompute_advantages"] = False
    values["scale_actions"] = config.env_name.partition("/")[0] not in ROBOT_SIMULATORS
    kept = {"num_processes", "num_steps"}  # the environments have been made for them
    if "use_linear_lr_decay" not in config.automatic:
        kept |= {"lr_schedule"}
    return dataclasses.replace(config, **{name: values[name] for name in config.automatic - kept})


def _anchored(config: Config) -> Config:
    """Make the paths of other runs absolute, so that any working folder finds them."""
    start = config.init_from and str(Path(config.init_from).expanduser().absolute())
    opponents = tuple(map(anchored, config.group_policy))
    return dataclasses.replace(config, init_from=start, group_policy=opponents)


def _require_limits(config: Config) -> None:
    for name, limit in _LIMITS.items():
        if (getattr(config, name) or 0) > limit:
            raise UsageError(
                f"{flag(name)} {getattr(config, name)} is past its limit, {limit:,}. Lower it."
            )
