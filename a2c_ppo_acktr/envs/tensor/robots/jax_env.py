"""Brax and MuJoCo Playground, whose tasks are pure JAX functions of one environment."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.calls import Request
from a2c_ppo_acktr.envs.tensor.protocol import Info
from a2c_ppo_acktr.envs.tensor.robots.lookup import PRIVILEGED, require_task
from a2c_ppo_acktr.state.rebuild import NotRestored

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it leaves torch no memory
jax: Any = import_module("jax")


def make_brax(
    task: str,
    num_envs: int,
    device: str,
    episode_length: int = 1000,
    action_repeat: int = 1,
    **kwargs: Any,
) -> "JaxEnv":
    envs = import_module("brax.envs")
    require_task("Brax", task, envs._envs)
    return JaxEnv(
        lambda: envs.get_environment(task, **kwargs),
        num_envs,
        device,
        episode_length,
        action_repeat,
    )


def make_playground(task: str, num_envs: int, device: str, **changes: Any) -> "JaxEnv":
    """Build a Playground task. ``changes`` are its settings, nested ones as ``outer.inner``."""
    registry = import_module("mujoco_playground").registry
    suites = (registry.dm_control_suite, registry.locomotion, registry.manipulation)
    require_task("Playground", task, (name for suite in suites for name in suite.ALL_ENVS))
    config = registry.get_default_config(task)
    config.lock().update_from_flattened_dict({"impl": "jax"} | changes)
    return JaxEnv(
        lambda: registry.load(task, config),
        num_envs,
        device,
        config.episode_length,
        config.action_repeat,
    )


class JaxEnv:
    """Batches a task, and adds its time limit and its resets.

    The libraries' own wrappers lose the final observation, and begin each of a row's episodes
    from one and the same state.
    """

    def __init__(
        self, make: Callable[[], Any], num_envs: int, device: str, limit: int, repeat: int
    ) -> None:
        place = torch.device(device)
        try:
            self._device = jax.devices(place.type)[place.index or 0]
        except RuntimeError:
            raise UsageError(
                f'JAX cannot use {device}. Install "jax[cuda]", or use --device cpu.'
            ) from None
        with jax.default_device(self._device):
            self.env = make()
            seen = _renamed(jax.eval_shape(self.env.reset, jax.random.PRNGKey(0)).obs)
        self.num_envs, self._limit, self._repeat = num_envs, limit, repeat
        boxes = jax.tree.map(lambda each: spaces.Box(-np.inf, np.inf, each.shape), seen)
        self.single_observation_space = spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
        self.single_action_space: spaces.Space[Any] = spaces.Box(-1, 1, (self.env.action_size,))
        self._compile()
        self._carry: Any = None  # the task's states, each row's steps, and a random key

    def reset(self, *, seed: int) -> tuple[Any, Info]:
        self._carry = self._begin(jax.device_put(jax.random.PRNGKey(seed), self._device))
        return jax.tree.map(torch.from_dlpack, _renamed(self._carry[0].obs)), {}

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, Info]:
        self._carry, result = self._advance(self._carry, jax.numpy.from_dlpack(actions))
        return jax.tree.map(torch.from_dlpack, result)

    def state_dict(self) -> State:
        return {"leaves": [torch.tensor(np.asarray(x)) for x in jax.tree.leaves(self._carry)]}

    def load_state_dict(self, state: State) -> None:
        self.reset(seed=0)
        own, structure = jax.tree.flatten(self._carry)
        if [each.shape for each in own] != [tuple(each.shape) for each in state["leaves"]]:
            raise NotRestored("has another state than when it was saved")
        leaves = (jax.device_put(each.numpy(), self._device) for each in state["leaves"])
        self._carry = jax.tree.unflatten(structure, leaves)

    def answer_request(self, request: Request) -> list[Any]:
        value = request.answer([self.env])
        if request.verb in ("set", "call"):  # the task's attributes are constants of its trace
            self._compile()
        return [value]

    def _compile(self) -> None:
        self._begin, self._advance = (jax.jit(partial(f)) for f in (self._started, self._stepped))

    def _started(self, key: Any) -> Any:
        keys = jax.random.split(key, self.num_envs + 1)
        states = jax.vmap(self.env.reset)(keys[1:])
        # Types that are not pinned would change in the first step, which would compile twice.
        states = jax.tree.map(lambda x: jax.lax.convert_element_type(x, x.dtype), states)
        return states, jax.numpy.zeros(self.num_envs, "int32"), keys[0]

    def _stepped(self, carry: Any, actions: Any) -> Any:
        before, steps, key = carry

        def typed(states: Any) -> Any:
            return jax.tree.map(lambda x, old: jax.numpy.asarray(x, old.dtype), states, before)

        def once(states: Any, _: None) -> Any:
            states = typed(jax.vmap(self.env.step)(states, actions))
            return states, (states.reward, states.done)

        after, (rewards, dones) = jax.lax.scan(once, before, None, self._repeat)
        steps += self._repeat
        terminated, truncated = dones.any(0), steps >= self._limit
        ended = terminated | truncated

        def restart() -> Any:
            fresh, _, next_key = self._started(key)
            choose = jax.vmap(jax.numpy.where)
            return jax.tree.map(lambda new, old: choose(ended, new, old), fresh, after), next_key

        states, key = jax.lax.cond(ended.any(), restart, lambda: (after, key))
        info = dict(after.metrics) | {"final_obs": _renamed(after.obs)}
        result = _renamed(states.obs), rewards.sum(0), terminated, truncated, info
        return (states, jax.numpy.where(ended, 0, steps), key), result


def _renamed(observation: Any) -> Any:
    if not isinstance(observation, Mapping):
        return observation
    return {PRIVILEGED if key == "privileged_state" else key: x for key, x in observation.items()}
