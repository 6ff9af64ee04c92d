"""From ``--env-name`` to a checked tensor environment."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gymnasium import spaces

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, warn
from a2c_ppo_acktr.core.plugins import load_reference
from a2c_ppo_acktr.core.types import MAIN_GROUP, GroupSpec
from a2c_ppo_acktr.envs.base import EnvSource, layers
from a2c_ppo_acktr.envs.faults import close_env, explaining_failure, probing
from a2c_ppo_acktr.envs.infos import with_infos
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.envs.refusals import refuse_index, refuse_kwargs
from a2c_ppo_acktr.envs.sequences import refuse_sequences
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.single.probe import describe
from a2c_ppo_acktr.envs.tensor.batch import TensorBatch
from a2c_ppo_acktr.envs.tensor.classic import BUILT_IN
from a2c_ppo_acktr.envs.tensor.codecs import unpacked
from a2c_ppo_acktr.envs.tensor.protocol import TensorEnv
from a2c_ppo_acktr.envs.tensor.robots.lookup import PRIVILEGED, robot_entry_point
from a2c_ppo_acktr.envs.user_batch import UserBatch
from a2c_ppo_acktr.state.generators import RANDOM, TORCH, GlobalGenerators
from a2c_ppo_acktr.state.user_code import UserCode
from a2c_ppo_acktr.transport.device import DevicePacket

_LookUp = Callable[[EnvConfig], tuple[str, Callable[..., TensorEnv]]]  # a name, and its builder
_REQUIRED = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")


def make_batched(config: EnvConfig, device: str, look_up: _LookUp) -> EnvSource:
    """Build and check a tensor environment.

    Simulators are slow to build, so the instance that is checked is also the first to be opened.
    """
    if config.wrapper:
        raise UsageError(
            f"--env-backend {config.env_backend} steps one batch of tensors, and a --wrapper takes "
            "one Gymnasium environment. Leave it out, or use --env-backend gymnasium."
        )
    refuse_kwargs(config, ("num_envs", "device"))
    refuse_index(config)
    name, entry_point = look_up(config)

    code = UserCode([entry_point], config.env_kwargs)
    # A library's code is not read, and robot simulators seed every generator.
    sources = code.sources | {TORCH} | ({RANDOM} if "/" in name else set())
    is_stock = not (code.definitions or ":" in name or "/" in name)

    def apart(function: Callable[[], Any]) -> Any:
        """Call a function on fixed generators, so that what it draws is the same in every run."""
        return GlobalGenerators(0, sources, device).call(function)

    def build() -> TensorEnv:
        with explaining_failure(config.env_name, config.env_kwargs, config.env_backend):
            return apart(partial(entry_point, num_envs=config.num_processes, device=device))

    def open_batch(seed: int, lanes: int) -> TensorBatch:
        if lanes != 1:
            raise UsageError(f"{name} steps as one batch. Leave out --num-lanes.")
        env = unopened.pop() if close_unopened.detach() else build()
        packet = DevicePacket(spec, torch.device(device), name, getattr(env, "graphable", False))
        builders = [entry_point, *map(type, layers(getattr(env, "task", env)))]
        own = None if is_stock else UserBatch(builders, config.env_kwargs, sources, device)
        return TensorBatch(env, spec, packet, config, seed, own)

    unopened = [build()]
    close_unopened = weakref.finalize(open_batch, close_env, unopened[0], name)
    factory = EnvFactory(name, entry_point, reading=config.reading, use_masks=config.action_masks)
    try:
        spec = apart(lambda: _describe(unopened[0], factory, config))
    except BaseException:
        close_unopened()
        raise
    return EnvSource(name, {MAIN_GROUP: spec}, open_batch)


def tensor_entry_point(config: EnvConfig) -> tuple[str, Callable[..., TensorEnv]]:
    name = config.env_name
    if robot := robot_entry_point(name):
        return name, partial(robot, **config.env_kwargs)
    if ":" in name:
        return name, partial(load_reference(name, "--env-name"), **config.env_kwargs)
    for env_id, entry_point in BUILT_IN.items():
        if name in (env_id, env_id.rpartition("-v")[0]):
            return env_id, partial(entry_point, **config.env_kwargs)
    raise UsageError(
        f"--env-name: --env-backend tensor has {', '.join(BUILT_IN)}, but no {name!r}."
        f"{did_you_mean(name, BUILT_IN)} For your own, write module:factory; for a robot "
        "simulator's, mjlab/TASK, maniskill/TASK, brax/TASK or playground/TASK."
    )


def _describe(env: Any, factory: EnvFactory, config: EnvConfig) -> GroupSpec:
    name, slots = factory.name, config.num_processes
    if missing := [attribute for attribute in _REQUIRED if not hasattr(env, attribute)]:
        raise UsageError(f"{name} is not a tensor environment: it has no {', '.join(missing)}.")
    if env.num_envs != slots:
        raise UsageError(f"{name} was asked for num_envs={slots}, but made {env.num_envs}.")
    with probing(name, config.env_timeout, slots):
        has_mask = "action_mask" in unpacked(env.reset(seed=0), "reset")[1]
    spec = describe(factory, env.single_observation_space, env.single_action_space, slots, has_mask)
    refuse_sequences(spec.observation_space, name)
    for leaf in ObservationCodec(spec.observation_space, spec.reading).leaves:
        if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
            raise UsageError(
                f"The {leaf.name} of {name} is a {type(leaf.space).__name__} space, which a tensor "
                "environment cannot have. Return it one-hot, as a Box."
            )
        if leaf.path == (PRIVILEGED,) and not config.critic_keys and not config.first_env_index:
            warn(
                f"The actor sees the {leaf.name} of {name}, which a real robot could not. "
                f"To keep it for the critic, add --critic-keys {PRIVILEGED}."
            )
    return with_infos(spec, config)
