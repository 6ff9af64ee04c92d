"""Gives Gymnasium's interface to environments written for old ``gym``, or for no library."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any

import gymnasium
from gymnasium import spaces

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.envs.base import Env, layers

_NEEDED = ("observation_space", "action_space", "reset", "step")


def build(entry_point: Callable[..., Any], kwargs: dict[str, Any], name: str) -> Env:
    """Call the factory, and return what it made as a Gymnasium environment."""
    mode = kwargs.get("render_mode")
    if "render_mode" not in kwargs or _keywords(entry_point) & {"render_mode", "**"}:
        return as_gymnasium(entry_point(**kwargs), name, mode)
    # Old environments are told how to render in ``render``, not when they are built.
    others = {key: value for key, value in kwargs.items() if key != "render_mode"}
    env = as_gymnasium(entry_point(**others), name, mode)
    if mode is not None and env.render_mode != mode:
        env.close()
        raise UsageError(f"{name} takes no render_mode argument, so it cannot be shown. Add one.")
    return env


def as_gymnasium(env: Any, name: str, render_mode: str | None = None) -> Env:
    """Return the environment, adapted if it has to be; refuse anything that is not one."""
    if isinstance(env, gymnasium.vector.VectorEnv) or hasattr(type(env), "step_async"):
        env.close()
        raise UsageError(
            f"{name} returned a vector environment ({type(env).__name__}). Return a single "
            "environment, or for a Gymnasium VectorEnv add --env-backend vector."
        )
    if isinstance(env, type):
        raise UsageError(f"{name} returned the class {env.__name__}. Return an instance of it.")
    if missing := [attribute for attribute in _NEEDED if not hasattr(env, attribute)]:
        raise UsageError(
            f"{name} returned {env!r:.80}, which is not an environment: "
            f"it has no {', '.join(missing)}."
        )
    _adapt_inside(env)
    own_spaces = (env.observation_space, env.action_space)
    if isinstance(env, gymnasium.Env) and _takes_seed(env) and not any(map(_is_old, own_spaces)):
        return env
    return LegacyEnv(env, render_mode)


def _adapt_inside(env: Any) -> None:
    """Gymnasium's wrappers hand on a seed and options, which an old ``reset`` does not take."""
    for outer, inner in pairwise(layers(env)):
        keywords = _keywords(inner.reset)
        if not isinstance(outer, gymnasium.Wrapper) or "**" in keywords:
            continue
        if outer.reset.__module__.startswith("gymnasium.") and {"seed", "options"} - keywords:
            outer.env = LegacyEnv(inner)


class LegacyEnv(gymnasium.Env[Any, Any]):
    """Accepts four or five values from ``step``, and an observation or a pair from ``reset``."""

    def __init__(self, env: Any, render_mode: str | None = None) -> None:
        self.env = env  # under a wrapper's name for it, so that snapshots and masks look inside
        self.observation_space = convert_space(env.observation_space)
        self.action_space = convert_space(env.action_space)
        self.render_mode = render_mode or getattr(env, "render_mode", None)
        self.metadata = {"render_modes": []} | dict(getattr(env, "metadata", None) or {})
        self._seeds_in_reset = _takes_seed(env)
        self.can_be_seeded = self._seeds_in_reset or callable(getattr(env, "seed", None))
        for layer in layers(env):
            if type(layer).__name__ == "PassiveEnvChecker":  # gym's fails on numpy 2
                layer.checked_reset = layer.checked_step = layer.checked_render = True

    @property
    def unwrapped(self) -> Env:
        return self.env.unwrapped if isinstance(self.env, gymnasium.Env) else self

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and self._seeds_in_reset:
            result = self.env.reset(seed=seed)
        else:
            if seed is not None and self.can_be_seeded:
                self.env.seed(seed)
            result = self.env.reset()
        return result if self._has_info(result) else (result, {})

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if not isinstance(result, tuple | list) or len(result) != 4:
            return result
        observation, reward, done, info = result
        info = info or {}
        truncated = bool(done and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        if "mode" in _keywords(layers(self.env)[-1].render):
            return self.env.render(mode=self.render_mode)
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space  # which may itself be a pair that ends in a dictionary
        last = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
        return not (isinstance(last, spaces.Dict) and set(last.keys()) == set(result[1]))


def convert_space(space: Any) -> Any:
    """Return Gymnasium's form of a ``gym`` space. Any other value comes back as it is."""
    kinds = [kind.__name__ for kind in type(space).__mro__] if _is_old(space) else []
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Text" in kinds:
        return spaces.Text(space.max_length, min_length=space.min_length)
    if "Tuple" in kinds:
        return spaces.Tuple(map(convert_space, space.spaces))
    if "Dict" in kinds:
        return spaces.Dict([(key, convert_space(child)) for key, child in space.spaces.items()])
    if kinds:
        raise UsageError(
            f"The gym space {space} has no fixed numeric form. "
            "Turn it into a Box or a Discrete in the environment."
        )
    return space


def gym_registry() -> dict[str, Any]:
    """Return what the user's code has registered with ``gym``, without importing it ourselves."""
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    specs = registry if isinstance(registry, dict) else registry.env_specs
    return {key: spec for key, spec in specs.items() if not _is_stock(spec)}


def gym_factory(spec: Any) -> Callable[..., Env]:
    """Go round ``gym.make``, whose wrappers in 0.26 refuse a step of four values."""
    kwargs = getattr(spec, "kwargs", None) or getattr(spec, "_kwargs", {})
    limit = spec.max_episode_steps
    return partial(_from_entry_point, spec.id, spec.entry_point, max_episode_steps=limit, **kwargs)


def _from_entry_point(
    name: str, entry_point: Any, /, max_episode_steps: int | None, **kwargs: Any
) -> Env:
    if isinstance(entry_point, str):
        module, _, attribute = entry_point.partition(":")
        entry_point = getattr(import_module(module), attribute)
    env = build(entry_point, kwargs, name)
    if max_episode_steps in (None, -1):
        return env
    return gymnasium.wrappers.TimeLimit(env, max_episode_steps)


def is_unseedable(env: Env) -> bool:
    return any(isinstance(layer, LegacyEnv) and not layer.can_be_seeded for layer in layers(env))


def _is_stock(spec: Any) -> bool:
    """Whether it is one of gym's own, which Gymnasium has taken over."""
    return spec.id in gymnasium.registry and str(spec.entry_point).startswith("gym.envs.")


def _is_old(space: Any) -> bool:
    return any(kind.__module__.startswith("gym.spaces") for kind in type(space).__mro__)


def _takes_seed(env: Any) -> bool:
    """Follow ``reset(**kwargs)`` inwards, to the first layer that names its arguments."""
    for layer in layers(env):
        keywords = _keywords(layer.reset)
        if "seed" in keywords or "**" not in keywords:
            return "seed" in keywords
    return isinstance(env, gymnasium.Env) or not callable(getattr(env, "seed", None))


def _keywords(function: Callable[..., Any]) -> set[str]:
    """Return the names of a function's parameters, with ``**`` if it takes any."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # native code does not say
        return {"**"}
    return {"**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters}
