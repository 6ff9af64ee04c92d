"""``--env-backend vector``: from ``--env-name`` to a Gymnasium ``VectorEnv``."""

import dataclasses
import inspect
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import EnvError, UsageError, warn
from a2c_ppo_acktr.core.plugins import given_object, import_user_module, load_reference
from a2c_ppo_acktr.core.types import MAIN_GROUP, GroupSpec
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.faults import explaining_failure, probing
from a2c_ppo_acktr.envs.refusals import refuse_index, refuse_kwargs
from a2c_ppo_acktr.envs.sequences import refuse_sequences
from a2c_ppo_acktr.envs.single.factory import EnvFactory, make_factory
from a2c_ppo_acktr.envs.single.probe import describe
from a2c_ppo_acktr.envs.vector.batch import LaneContext, VectorBackend, VectorBatch
from a2c_ppo_acktr.envs.vector.gymnasium_driver import (
    GymnasiumDriver,
    batch_mask_method,
    close_vector,
    seeded_reset,
)
from a2c_ppo_acktr.envs.vector.members import guard_members, make_in_worker
from a2c_ppo_acktr.envs.vector.user_driver import UserDriver, builders_of
from a2c_ppo_acktr.state.generators import global_states, sources_used_since
from a2c_ppo_acktr.state.user_code import UserCode

_Builder = Callable[[range], Any]  # from a lane's slots to its vector environment
_MODES = ("sync", "async", "vector_entry_point")
_TRIAL_STEPS, _TRIAL_SECONDS = 8, 1.0


def make_vector(config: EnvConfig) -> VectorBackend:
    refuse_kwargs(config, ["num_envs"])
    entry_point = _user_factory(config.env_name)
    inner, outer = _split_wrappers(config, has_factory=entry_point is not None)
    factory, build_bare = (
        _from_factory(config, entry_point) if entry_point else _from_id(config, inner)
    )

    def build(slots: range) -> Any:
        env = build_bare(slots)
        _require_vector(env, len(slots), factory.name)
        try:
            for wrapper in outer:
                env = wrapper(env)
            _require_vector(env, len(slots), "--wrapper")
        except BaseException:
            if isinstance(env, VectorEnv):
                close_vector(env)
            raise
        return env

    spec, sources = _probe(config, factory, build)

    def open_driver(context: LaneContext) -> GymnasiumDriver:
        if sources is not None:
            return UserDriver(build, factory, sources, context)
        return GymnasiumDriver(build(context.slots), factory.name, context)

    backend = VectorBackend(factory, spec, open_driver).logging(config)
    if sources is not None and (reason := _why_unrepeatable(backend, config.env_timeout)):
        warn(reason)
        return backend._replace(why_unrepeatable=reason)
    return backend


def _user_factory(name: str) -> Callable[..., Any] | None:
    """Return what builds a whole batch. What takes no ``num_envs`` builds one environment."""
    module_name, _, attribute = name.rpartition(":")
    found = given_object(name)
    if found is None and module_name and attribute not in gymnasium.registry:
        found = getattr(import_user_module(module_name, "--env-name"), attribute, None)
    if not callable(found) or gymnasium.Env in getattr(found, "__mro__", ()):
        return None
    try:
        with suppress(ValueError):  # native code does not say
            inspect.signature(found).bind_partial(num_envs=1)
    except TypeError:
        return None
    return found


def _split_wrappers(config: EnvConfig, has_factory: bool) -> tuple[tuple[str, ...], list[Any]]:
    """Return the references of the wrappers of each environment, and the wrappers of the batch."""
    inner: list[str] = []
    outer: list[Any] = []
    for reference in config.wrapper:
        wrapper = load_reference(reference, "--wrapper")
        bases = getattr(wrapper, "__mro__", ())
        is_too_late = has_factory or bool(outer)
        if VectorWrapper in bases or (is_too_late and gymnasium.Env not in bases):
            outer.append(wrapper)
        elif is_too_late:
            maker = config.env_name if has_factory else "an earlier --wrapper"
            raise UsageError(
                f"--wrapper {reference} wraps one environment, but {maker} gives a vector "
                "environment. Apply it before they are batched, or use a VectorWrapper."
            )
        else:
            inner.append(reference)
    return tuple(inner), outer


def _from_factory(
    config: EnvConfig, entry_point: Callable[..., Any]
) -> tuple[EnvFactory, _Builder]:
    refuse_index(config, config.env_name)
    factory = EnvFactory(
        config.env_name,
        entry_point,
        config.env_kwargs,
        reading=config.reading,
        use_masks=config.action_masks,
    )
    return factory, lambda slots: entry_point(num_envs=len(slots), **config.env_kwargs)


def _from_id(config: EnvConfig, wrappers: tuple[str, ...]) -> tuple[EnvFactory, _Builder]:
    kwargs = dict(config.env_kwargs)
    mode, options = kwargs.pop("vectorization_mode", None), kwargs.pop("vector_kwargs", {})
    if mode not in (None, *_MODES):
        raise UsageError(
            f"--env-kwargs: vectorization_mode must be one of {', '.join(_MODES)}, not {mode!r}."
        )
    factory = make_factory(dataclasses.replace(config, env_kwargs=kwargs, wrapper=wrappers))
    registered = gymnasium.registry.get(factory.name.rpartition(":")[2])
    reason = None
    if registered is None or registered.vector_entry_point is None:
        reason = "it has none"
    elif factory.atari:
        reason = "it clips the score; for ALE's vector environment, use --env-backend ale"
    elif wrappers or options:
        reason = "it takes no vector_kwargs, and no --wrapper of a single environment"
    elif config.env_index_kwarg:
        reason = "it builds them all at once, so it takes no --env-index-kwarg"
    elif mode in (None, "vector_entry_point"):
        return factory, lambda slots: gymnasium.make_vec(registered, len(slots), **kwargs)
    if mode == "vector_entry_point":
        raise UsageError(f"The vector entry point of {factory.name} cannot be used: {reason}.")
    factory.make_or_explain().close()  # for its hints at missing packages

    # What ``make_vec`` would build, but from the factory, which knows each family's needs.
    def build(slots: range) -> Any:
        if mode != "async":
            return SyncVectorEnv([partial(factory.make, slot) for slot in slots], **options)
        makers = [partial(make_in_worker, factory, slot, os.getpid()) for slot in slots]
        return AsyncVectorEnv(makers, **{"context": "spawn"} | options)  # threads make fork unsafe

    return factory, build


def _require_vector(env: Any, count: int, maker: str) -> None:
    if not isinstance(env, VectorEnv):
        raise UsageError(
            f"--env-backend vector needs a gymnasium.vector.VectorEnv, but {maker} gave a "
            f"{type(env).__name__}. For single environments, use --env-backend gymnasium."
        )
    if env.num_envs != count:
        raise UsageError(f"{maker} was asked for num_envs={count}, but gave {env.num_envs}.")


def _probe(
    config: EnvConfig, factory: EnvFactory, build: _Builder
) -> tuple[GroupSpec, set[str] | None]:
    """Describe a throw-away batch of one, and the global generators that it draws from.

    For the second there is None if it draws from none and has no code of the user's.
    """
    with explaining_failure(config.env_name, config.env_kwargs, config.env_backend):
        env = build(range(1))
    code, before = UserCode(builders_of(factory, env), factory.kwargs), global_states()
    try:
        with probing(factory.name, config.env_timeout) as heartbeat:
            guard_members(env, factory.name, range(1), heartbeat)
            _, info = seeded_reset(env, [0])
            has_mask = "action_mask" in info or batch_mask_method(env) is not None
    finally:
        close_vector(env)
    if "autoreset_mode" not in env.metadata:
        warn(f"{factory.name} has no metadata['autoreset_mode']. Taking it to be next-step.")
    spaces = [getattr(env, f"single_{kind}_space", None) for kind in ("observation", "action")]
    spec = describe(factory, spaces[0], spaces[1], config.num_processes, has_mask)
    refuse_sequences(spec.observation_space, factory.name)
    sources = code.sources | sources_used_since(before)
    return spec, sources if sources or code.definitions else None


def _why_unrepeatable(backend: VectorBackend, timeout: float) -> str | None:
    """Play a few steps in two batches of one."""
    spec = dataclasses.replace(backend.spec, slots=1)
    codec = ActionCodec(spec.action_space, spec.actions.masked)

    def course() -> Iterator[bytes]:
        generator, started = np.random.default_rng(0), time.perf_counter()
        with closing(VectorBatch(backend._replace(spec=spec), 0, 1, timeout)) as batch:
            packet = batch.reset()[0][MAIN_GROUP]
            yield packet.records.tobytes()
            for _ in range(_TRIAL_STEPS):
                if time.perf_counter() - started > _TRIAL_SECONDS:
                    return
                batch.send(
                    0, {MAIN_GROUP: codec.random_row(generator, packet.action_mask[0])[None]}
                )
                yield batch.recv(0)[MAIN_GROUP].records.tobytes()

    try:
        if all(map(bytes.__eq__, list(course()), list(course()))):
            return None
    except EnvError:  # the run will come to it, and say where
        return None
    return (
        f"Two copies of {backend.factory.name} with the same seed and actions behaved differently, "
        "so this run cannot be repeated. Draw only from self.np_random, and keep all state in the "
        "instance (self)."
    )
