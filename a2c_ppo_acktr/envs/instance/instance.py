"""One environment of the pool, with what is kept beside it to repeat it and to restore it."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from gymnasium.wrappers import OrderEnforcing

from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import layers
from a2c_ppo_acktr.envs.calls import Request
from a2c_ppo_acktr.envs.instance.snapshot import Snapshot
from a2c_ppo_acktr.envs.instance.streams import NUMPY, RANDOM, Streams
from a2c_ppo_acktr.envs.instance.user_code import UserCode
from a2c_ppo_acktr.envs.plain_data import decode, encode
from a2c_ppo_acktr.envs.snapshot import GameLog, finish_restoring, save_game


class Replay(NamedTuple):
    """Where playing the saved game again has led."""

    same_view: bool = False
    same_score: bool = False


class _InOrder(OrderEnforcing[Any, Any]):
    """The pool never steps before a reset, so every step is spared this wrapper's two calls."""

    step: Any = property(attrgetter("env.step"))


class Instance:
    """``step`` is the environment's own method, unless it needs streams of its own."""

    def __init__(
        self, make: Callable[[], Any], seed: int, sources: frozenset[str], is_stock: bool
    ) -> None:
        self.log = GameLog()
        self._uses_globals = bool(sources & {NUMPY, RANDOM})
        self.streams = Streams(seed, sources) if sources or not is_stock else None
        self.env = self.isolated(make)()
        self.step = self.isolated(self.env.step)
        for layer in layers(self.env)[1:] if is_stock else ():
            if type(layer) is OrderEnforcing:
                layer.__class__ = _InOrder
        self.snapshot = None if is_stock else Snapshot(self.env)
        self.code: Callable[[], UserCode | None] = lambda: None  # and what it shares with others
        self.doubt: str | None = None
        self._reset = self.isolated(self.env.reset)
        self._origin: tuple[Any, ...] | None = None  # of the streams, when this game began
        self._calls_at: list[int] = []  # this game's step at each of the run's latest calls
        self._due: list[tuple[int, Request | None]] = []

    def isolated(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self.streams.call, function) if self.streams else function

    def reset(self, seed: int | None = None) -> Any:
        if seed is None:
            return self._reset()
        if self.streams:
            self.streams.seed(seed)
        self._calls_at, self._origin = [], None
        result = self._reset(seed=seed)
        if self.snapshot:
            self.snapshot.start(self.code())
        return result

    def begin_game(self) -> None:
        """Call just before the reset without a seed that starts it."""
        self.log.begin()
        self._calls_at = []
        if self.streams:
            self._origin = self.streams.position()

    def answer(self, request: Request, step: int) -> Any:
        if request.verb in ("set", "call"):
            self._calls_at.append(step)
        return self.isolated(request.answer)(layers(self.env))

    def save(self) -> State:
        state: State = {"calls_at": list(self._calls_at)}
        if self.streams:
            positions = self._origin, self.streams.position(whole=True)
            state["streams"] = json.dumps(encode(positions))
        if not self.snapshot:
            return state | save_game(self.env, self.log)
        state |= self.snapshot.save(self.code())
        return state | self.log.save(with_actions=state.pop("needs_replay"))

    def prepare(
        self, state: State, calls: Sequence[Request | None], first_seed: int, is_later: bool = False
    ) -> None:
        """Repeat the calls from before the saved game. It ``is_later`` if it has another seed."""
        steps = state.get("calls_at", [])
        earlier = calls[: len(calls) - len(steps)]
        self._due = list(zip(steps, calls[len(earlier) :], strict=True))
        if earlier or (is_later and "table" in state):
            self.reset(first_seed)
        for request in filter(None, earlier):
            self.isolated(request.repeat)(layers(self.env))

    def rewind(self, state: State) -> bool:
        """Call after a seeded reset. Returns whether another reset must follow."""
        origin = "streams" in state and decode(json.loads(state["streams"]))[0]
        if self.streams and origin:
            self.streams.move_to(origin)
        return self.log.rewind(self.env, state.get("origin"))

    def repeat_calls(self, step: float) -> None:
        """Those that came before this step of the game that is being replayed."""
        while self._due and self._due[0][0] <= step:
            if request := self._due.pop(0)[1]:
                self.isolated(request.repeat)(layers(self.env))

    def finish_restoring(self, state: State, replay: Replay) -> str | None:
        self.repeat_calls(float("inf"))
        self.doubt, repeated = None, all(replay)
        if "table" not in state:
            reason = finish_restoring(self.env, state, repeated)
        elif self.snapshot:
            reason = self.snapshot.restore(state, repeated, self.code(), replay.same_view)
            self.doubt = self.snapshot.doubt
        else:
            reason = "was built by other code when it was saved"
        if reason:
            return reason
        self.log.load(state, self.env)
        self._calls_at = list(state.get("calls_at", ()))
        if self.streams and "streams" in state:
            self._origin, position = decode(json.loads(state["streams"]))
            self.streams.move_to(position)
        elif self._uses_globals:
            self.doubt = "draws from a global generator, which the checkpoint does not hold"
        return None
