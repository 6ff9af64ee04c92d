"""One environment of the pool, with what is kept beside it to repeat it and to restore it."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from gymnasium.wrappers import OrderEnforcing

from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import layers
from a2c_ppo_acktr.envs.calls import Request
from a2c_ppo_acktr.envs.instance.game_log import GameLog
from a2c_ppo_acktr.envs.instance.snapshot import EnvSnapshot, Replay, Restored
from a2c_ppo_acktr.state.generators import GlobalGenerators
from a2c_ppo_acktr.state.nodes import encode
from a2c_ppo_acktr.state.rebuild import decode
from a2c_ppo_acktr.state.user_code import UserCode


class _InOrder(OrderEnforcing[Any, Any]):
    """The pool never steps before a reset, so every step is spared this wrapper's two calls."""

    step: Any = property(attrgetter("env.step"))


class Instance:
    """``step`` is the environment's own method, unless it needs global generators of its own.

    A restore is ``prepare``, a seeded ``reset``, ``rewind``, the actions, and ``restore``.
    """

    snapshot: EnvSnapshot  # from the first reset on

    def __init__(
        self, make: Callable[[], Any], seed: int, sources: frozenset[str], is_stock: bool
    ) -> None:
        self.log = GameLog()
        self.generators = GlobalGenerators(seed, sources) if sources or not is_stock else None
        self.env = self.isolated(make)()
        self.step = self.isolated(self.env.step)
        for layer in layers(self.env)[1:] if is_stock else ():
            if type(layer) is OrderEnforcing:
                layer.__class__ = _InOrder
        self.find_code: Callable[[], UserCode | None] = lambda: None
        self._reset = self.isolated(self.env.reset)
        self._origin: tuple[Any, ...] | None = None  # of the generators, when this episode began
        self._calls_at: list[int] = []  # this episode's step at each of the run's latest calls
        self._due: list[tuple[int, Request | None]] = []

    def isolated(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function, to be called with this environment's own global generators."""
        return partial(self.generators.call, function) if self.generators else function

    def reset(self, seed: int | None = None) -> Any:
        if seed is None:
            return self._reset()
        if self.generators:
            self.generators.seed(seed)
        self._calls_at, self._origin = [], None
        result = self._reset(seed=seed)
        if not hasattr(self, "snapshot"):
            self.snapshot = EnvSnapshot(self.env, self.find_code())
        return result

    def begin_game(self) -> None:
        """Call just before the reset without a seed that starts an episode."""
        self.log.begin()
        self._calls_at = []
        if self.generators:
            self._origin = self.generators.position()

    def answer(self, request: Request, step: int) -> Any:
        """Serve a request that comes at this step of the episode."""
        if request.verb in ("set", "call"):
            self._calls_at.append(step)
        return self.isolated(request.answer)(layers(self.env))

    def save(self) -> State:
        snapshot = self.snapshot.save()
        log = self.log.save(snapshot)
        if log["actions"] is None:  # with no replay, the steps of the calls do not matter
            self._calls_at = []
        positions = self.generators and encode((self._origin, self.generators.position(whole=True)))
        return log | {"snapshot": snapshot, "calls_at": list(self._calls_at), "streams": positions}

    def prepare(
        self, state: State, calls: Sequence[Request | None], first_seed: int, is_later: bool = False
    ) -> None:
        """Repeat the calls from before the saved episode. It ``is_later`` with another seed."""
        earlier = calls[: len(calls) - len(state["calls_at"])]
        self._due = list(zip(state["calls_at"], calls[len(earlier) :], strict=True))
        if earlier or is_later:
            self.reset(first_seed)
        for request in filter(None, earlier):
            self.isolated(request.repeat)(layers(self.env))

    def rewind(self, state: State) -> bool:
        """Go back to where the saved episode began. Returns whether another reset must follow."""
        origin = state.get("streams") and decode(state["streams"])[0]
        if self.generators and origin:
            self.generators.move_to(origin)
        return self.log.rewind(self.env, state.get("origin"))

    def repeat_calls(self, step: float) -> None:
        """Repeat the calls that came before this step of the episode that is being replayed."""
        while self._due and self._due[0][0] <= step:
            if request := self._due.pop(0)[1]:
                self.isolated(request.repeat)(layers(self.env))

    def restore(self, state: State, replay: Replay) -> Restored:
        """Set all that the replay has not brought back."""
        self.repeat_calls(float("inf"))
        restored = self.snapshot.restore(state["snapshot"], replay)
        self.log.load(state, self.env)
        self._calls_at = list(state["calls_at"])
        if self.generators and state["streams"]:
            self._origin, position = decode(state["streams"])
            self.generators.move_to(position)
        return restored
