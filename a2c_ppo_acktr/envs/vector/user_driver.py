"""Drives a Gymnasium ``VectorEnv`` that has code of the user's in it."""

from collections.abc import Callable, Collection
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import layers
from a2c_ppo_acktr.envs.calls import Request
from a2c_ppo_acktr.envs.instance.snapshot import Snapshot
from a2c_ppo_acktr.envs.instance.streams import Streams
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.user_batch import UserBatch
from a2c_ppo_acktr.envs.vector.batch import LaneContext
from a2c_ppo_acktr.envs.vector.gymnasium_driver import GymnasiumDriver
from a2c_ppo_acktr.envs.vector.state import restore_vector, save_vector


def builders_of(factory: EnvFactory, env: Any) -> list[Any]:
    """All that may hold the user's code."""
    holders = [env, *getattr(env.unwrapped, "envs", ())]
    classes = dict.fromkeys(type(layer) for each in holders for layer in layers(each))
    return [factory.entry_point, *factory.wrappers, *classes]


class UserDriver(GymnasiumDriver):
    """Each lane has global generators of its own, and a restore is checked."""

    def __init__(
        self,
        build: Callable[[range], Any],
        factory: EnvFactory,
        sources: Collection[str],
        context: LaneContext,
    ) -> None:
        env = Streams(context.seeds[0], frozenset(sources)).call(build, context.slots)
        self._own = UserBatch(builders_of(factory, env), factory.kwargs, sources)
        super().__init__(env, factory.name, context)
        self._is_async = isinstance(env.unwrapped, AsyncVectorEnv)
        self._snapshots = [] if self._is_async else list(map(Snapshot, self.members or [env]))

    def reset(self) -> None:
        self._own.seed(self._context.seeds[0])
        self._own.call(super().reset)
        code = self._own.code()
        for snapshot in self._snapshots:
            snapshot.start(code)

    def recv(self) -> None:
        self._own.call(super().recv)

    def answer(self, request: Request) -> list[Any]:
        return self._own.call(super().answer, request)

    def save(self) -> State:
        if self._is_async:
            return super().save()
        code = self._own.code()
        return (save_vector(self.env, []) if self.members else {}) | {
            "snapshots": [snapshot.save(code) for snapshot in self._snapshots],
            "own": self._own.state_dict(),
        }

    def restore(self, state: State) -> str | None:
        if "snapshots" not in state:
            reason = super().restore(state)
        else:
            reason = self._own.call(self._restore_snapshots, state)
        self._own.load_state_dict(state.get("own"))
        doubts = [self._own.doubt, *(each.doubt for each in self._snapshots)]
        self.doubt = next(filter(None, doubts), None)
        return reason

    def _restore_snapshots(self, state: State) -> str | None:
        if len(state["snapshots"]) != len(self._snapshots):
            return "they were built by other code when they were saved"
        code = self._own.code()
        for snapshot, saved in zip(self._snapshots, state["snapshots"], strict=True):
            if reason := snapshot.restore(saved, False, code):
                return f"one {reason.partition(', and replaying')[0]}"
        return restore_vector(self.env, [], state) if self.members else None
