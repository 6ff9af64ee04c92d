"""Drives a Gymnasium ``VectorEnv`` that has code of the user's in it."""

from collections.abc import Callable, Collection
from typing import Any

from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import layers
from a2c_ppo_acktr.envs.calls import Request
from a2c_ppo_acktr.envs.instance.snapshot import Restored
from a2c_ppo_acktr.envs.single.factory import EnvFactory
from a2c_ppo_acktr.envs.user_batch import UserBatch
from a2c_ppo_acktr.envs.vector.batch import LaneContext
from a2c_ppo_acktr.envs.vector.gymnasium_driver import GymnasiumDriver
from a2c_ppo_acktr.state.generators import GlobalGenerators


def builders_of(factory: EnvFactory, env: Any) -> list[Any]:
    """Return the classes and functions that may hold the user's code."""
    holders = [env, *getattr(env.unwrapped, "envs", ())]
    classes = dict.fromkeys(type(layer) for each in holders for layer in layers(each))
    return [factory.entry_point, *factory.wrappers, *classes]


class UserDriver(GymnasiumDriver):
    """Steps a batch that runs the user's code, with global generators of its own."""

    def __init__(
        self,
        build: Callable[[range], Any],
        factory: EnvFactory,
        sources: Collection[str],
        context: LaneContext,
    ) -> None:
        env = GlobalGenerators(context.seeds[0], sources).call(build, context.slots)
        self._own = UserBatch(builders_of(factory, env), factory.kwargs, sources)
        super().__init__(env, factory.name, context)
        self.code = self._own.code

    def reset(self) -> None:
        self._own.seed(self._context.seeds[0])
        self._own.call(super().reset)

    def recv(self) -> None:
        self._own.call(super().recv)

    def answer(self, request: Request) -> list[Any]:
        return self._own.call(super().answer, request)

    def save(self) -> State:
        return super().save() | {"own": self._own.state_dict()}

    def restore(self, state: State) -> Restored:
        restored = self._own.call(super().restore, state)
        return restored | Restored(None, self._own.load_state_dict(state["own"]))
