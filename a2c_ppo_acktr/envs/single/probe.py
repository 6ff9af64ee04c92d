"""Learns an environment's spaces and speed from one throw-away instance."""

import time
from typing import Any

import gymnasium
import numpy as np

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import ACTION_MASK, GroupSpec
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.faults import Heartbeat
from a2c_ppo_acktr.envs.instance.instance import Instance
from a2c_ppo_acktr.envs.observations import BadValue, ObservationCodec
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.single.repeatability import Course, Examination
from a2c_ppo_acktr.envs.single.stepper import Stepper, mask_method
from a2c_ppo_acktr.transport.packet import Packet


def describe(
    factory: EnvFactory, observation_space: Any, action_space: Any, slots: int, has_mask: bool
) -> GroupSpec:
    """Return the spec of slots with these unbatched spaces, or refuse the spaces."""
    for space in (observation_space, action_space):
        if callable(space):
            raise UsageError(
                f"{factory.name} has a space for each agent. Add --env-backend pettingzoo."
            )
        if not isinstance(space, gymnasium.Space):
            raise UsageError(
                f"{factory.name} must have an observation_space and an action_space from "
                f"gymnasium.spaces, but has {space!r}."
            )
    reading = factory.reading
    observations = ObservationCodec(observation_space, reading)
    observations.announce_dropped()
    entries = [leaf for leaf in observations.leaves if leaf.path[:1] == (ACTION_MASK,)]
    is_observed = bool(entries) and not has_mask and not reading.by_shape
    actions = ActionCodec(action_space, (has_mask or is_observed) and factory.use_masks)
    actions.check_bounds()
    spaces = observation_space, action_space
    spec = GroupSpec(
        slots, *spaces, observations.parts, actions.layout, factory.atari, reading=reading
    )
    if is_observed and actions.layout.masked and not spec.observed_mask:
        raise UsageError(
            f"The observation's {ACTION_MASK} is {observation_space[ACTION_MASK]}, but "
            f"{action_space} needs a flag for each of its {actions.layout.logits} options. "
            "Give it that width, or add --no-action-masks."
        )
    return spec


def probe(factory: EnvFactory, slots: int, timeout: float) -> GroupSpec:
    """Return the spec of ``slots`` copies of the environment."""
    examination = examine(factory, slots, timeout)
    examination.run(timed=False, workers=None, compare=False)
    return examination.spec


def examine(factory: EnvFactory, slots: int, timeout: float) -> Examination[EnvFactory, GroupSpec]:
    def describe_instance(factory: EnvFactory, instance: Instance) -> GroupSpec:
        env = instance.env
        spaces = [getattr(env, f"{kind}_space", None) for kind in ("observation", "action")]
        return describe(factory, spaces[0], spaces[1], slots, _has_mask(instance))

    return Examination(factory, timeout, describe_instance, _play)


def _play(factory: EnvFactory, spec: GroupSpec, instance: Instance, heartbeat: Heartbeat) -> Course:
    """Take the same random actions every time."""
    codec, packet = ActionCodec(spec.action_space, spec.actions.masked), Packet.over(spec, 1)
    stepper = Stepper(factory, spec, packet, range(1), 0, heartbeat, [instance])
    generator, advance = np.random.default_rng(0), stepper.reset
    while True:
        start = time.perf_counter()
        advance()
        yield time.perf_counter() - start, packet.records.tobytes()
        packet.actions[0] = codec.random_row(generator, packet.action_mask[0])
        advance = stepper.step


def _has_mask(instance: Instance) -> bool:
    result = instance.reset(0)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise BadValue(f"must return (observation, info) from reset, not {result!r:.80}")
    return "action_mask" in result[1] or mask_method(instance.env) is not None
