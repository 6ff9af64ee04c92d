"""The single environments inside a ``SyncVectorEnv`` or an ``AsyncVectorEnv``."""

import os
import signal
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from a2c_ppo_acktr.envs.base import Env
from a2c_ppo_acktr.envs.calls import Request
from a2c_ppo_acktr.envs.casts import BadValue, IntegerCast, as_numbers
from a2c_ppo_acktr.envs.faults import Heartbeat, env_error
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.spaces import Path, assemble, leaves, path_name, pick


class GuardedEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Checks one member of a ``SyncVectorEnv``, and names it in errors.

    Gymnasium's own errors name no environment, and it broadcasts and casts wrong values silently.
    """

    def __init__(self, env: Env, name: str, slot: int, heartbeat: Heartbeat) -> None:
        super().__init__(env)
        self._name, self._slot, self._heartbeat = name, slot, heartbeat
        self._boxes = {
            path: (leaf.shape, leaf.dtype, IntegerCast(leaf.dtype, path_name("observation", path)))
            for path, leaf in leaves(env.observation_space)
            if isinstance(leaf, gymnasium.spaces.Box) and leaf.dtype is not None
        }

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._watch(lambda: self.env.reset(seed=seed, options=options or None))

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self._watch(self.env.step, action)
        return observation, reward.item() if hasattr(reward, "detach") else reward, *rest

    def _watch(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._heartbeat.enter(self._slot)
        try:
            result = method(*arguments)
            for path, (shape, dtype, _) in self._boxes.items():
                value = pick(result[0], path)
                if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
                    space = self.observation_space
                    fitted = (self._fitted(at, pick(result[0], at)) for at, _ in leaves(space))
                    return assemble(space, fitted), *result[1:]
        except Exception as error:
            raise env_error(error, self._name, self._slot) from None
        return result

    def _fitted(self, path: Path, value: Any) -> Any:
        if path not in self._boxes:
            return value
        (shape, dtype, cast), name = self._boxes[path], path_name("observation", path)
        if (found := as_numbers(value, name)).shape != shape:
            raise BadValue(
                f"returned {name} with shape {found.shape}, but its space has shape {shape}"
            )
        return found if dtype.kind == "f" else cast(found)


def guard_members(env: Any, name: str, slots: range, heartbeat: Heartbeat) -> list[Env]:
    """Wrap the members of a ``SyncVectorEnv``, and return them as they were. Others have none."""
    if not isinstance(inner := env.unwrapped, gymnasium.vector.SyncVectorEnv):
        return []
    members = list(inner.envs)
    for row, slot in enumerate(slots):
        inner.envs[row] = GuardedEnv(members[row], name, slot, heartbeat)
    return members


def answer_in_workers(env: gymnasium.vector.AsyncVectorEnv, request: Request) -> list[Any]:
    """Return each worker's answer to a request, whose name every member is known to have."""
    if request.verb == "get":  # its own ``get_attr`` would call a method
        return list(env.call("get_wrapper_attr", request.name))
    if request.verb == "call":
        return list(env.call(request.name, *request.args, **request.kwargs))
    if request.verb == "set":
        env.set_attr(request.name, [request.args[0]] * env.num_envs)
    return [None] * env.num_envs


def make_in_worker(factory: EnvFactory, slot: int, learner_pid: int) -> Env:
    """Build an environment for ``AsyncVectorEnv``, which also builds one in the learner."""
    if os.getpid() != learner_pid:
        # These reach the whole process group, and the learner needs us until it has saved.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    return GuardedEnv(factory.make(slot), factory.name, slot, Heartbeat())
