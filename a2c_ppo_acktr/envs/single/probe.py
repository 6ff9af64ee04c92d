"""Learns an environment's spaces and speed from one throw-away instance."""

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.base import Env
from a2c_ppo_acktr.envs.faults import probing
from a2c_ppo_acktr.envs.observations import BadValue, ObservationCodec
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.single.stepper import Stepper, mask_method
from a2c_ppo_acktr.transport.packet import Packet

_TIMED_STEPS = 8
_TIMING_SECONDS = 0.05


class Probe(NamedTuple):
    spec: GroupSpec
    step_seconds: float | None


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
    observations = ObservationCodec(observation_space, factory.critic_keys)
    observations.announce_dropped()
    actions = ActionCodec(action_space, has_mask and factory.use_masks)
    return GroupSpec(
        slots, observation_space, action_space, observations.parts, actions.layout, factory.atari
    )


def probe(factory: EnvFactory, slots: int, timeout: float, timed: bool = True) -> Probe:
    """Describe the environment and, if ``timed``, take a few steps in it."""
    with (
        closing(factory.make_or_explain()) as env,
        probing(factory.name, timeout) as heartbeat,
        noticing_global_randomness(factory.name),
    ):
        spaces = [getattr(env, f"{kind}_space", None) for kind in ("observation", "action")]
        spec = describe(factory, spaces[0], spaces[1], slots, _has_mask(env))
        if not timed:
            return Probe(spec, None)
        packet = Packet.over(spec, 1)
        stepper = Stepper(factory, spec, packet, range(1), 0, heartbeat, [env])
        stepper.reset()
        return Probe(spec, typical_seconds(random_steps(stepper, spec, packet)))


def typical_seconds(steps: Iterator[float]) -> float:
    times: list[float] = []
    for seconds in steps:
        times.append(seconds)
        if len(times) == _TIMED_STEPS or sum(times) > _TIMING_SECONDS:
            break
    return statistics.median(times)


def random_steps(stepper: Stepper, spec: GroupSpec, packet: Packet) -> Iterator[float]:
    """Step one slot with the same random actions every time, and yield each step's seconds."""
    codec = ActionCodec(spec.action_space, spec.actions.masked)
    generator = np.random.default_rng(0)
    while True:
        packet.actions[0] = codec.random_row(generator, packet.action_mask[0])
        start = time.perf_counter()
        stepper.step()
        yield time.perf_counter() - start


def _has_mask(env: Env) -> bool:
    result = env.reset(seed=0)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise BadValue(f"must return (observation, info) from reset, not {result!r:.80}")
    return "action_mask" in result[1] or mask_method(env) is not None


def global_random_states() -> Any:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


@contextmanager
def noticing_global_randomness(env_name: str) -> Iterator[None]:
    before = global_random_states()
    yield
    if global_random_states() != before:
        warn(
            f"{env_name} uses the global random or np.random, so this run cannot be repeated "
            "or resumed exactly. Use self.np_random in the environment."
        )
