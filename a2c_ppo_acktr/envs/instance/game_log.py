"""Keeps what it takes to play an environment's current episode again."""

import random
from typing import Any, NamedTuple

from gymnasium import Space

from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import Env, layers
from a2c_ppo_acktr.state import kinds
from a2c_ppo_acktr.state.nodes import encode
from a2c_ppo_acktr.state.rebuild import decode

_LONGEST_LOG = 2**24  # bytes of actions; an endless episode must not fill the memory
_LONGEST_SPARE_LOG = 2**14  # that is saved although the table holds all the state
_DEEPEST_OBJECT = 2


class _GeneratorSite(NamedTuple):
    """Where a generator is kept. The environment may put another one there."""

    holder: Any
    name: str
    path: tuple[Any, ...]


class GameLog:
    """The states of the environment's own generators when the episode began, and its actions."""

    def __init__(self) -> None:
        self.actions = bytearray()
        self._complete = True
        self._origin: list[Any] | None = None  # None for the first episode, which the seed gives
        self._generators: list[_GeneratorSite] = []

    def begin(self) -> None:
        """Call just before the reset that starts a new episode."""
        self._clear()
        self._origin = [
            kinds.generator_state(getattr(at, name)) for at, name, _ in self._generators
        ]

    def rewind(self, env: Env, origin: str | None) -> bool:
        """Call after a seeded reset. Returns whether another reset must follow."""
        self._clear()
        self._generators = _generators(env)
        self._origin = None if origin is None else decode(origin)
        for place, state in zip(self._generators, self._origin or (), strict=False):
            kinds.set_generator_state(getattr(place.holder, place.name), state)
        return origin is not None

    def save(self, snapshot: State) -> State:
        """Return the log. The actions are None where ``snapshot`` can do without them."""
        if len(self.actions) > _LONGEST_LOG:
            self.actions.clear()
            self._complete = False
        is_spare = snapshot["is_whole"] and len(self.actions) <= _LONGEST_SPARE_LOG
        with_actions = self._complete and (snapshot["needs_replay"] or is_spare)
        return {
            "origin": None if self._origin is None else encode(self._origin),
            "actions": bytes(self.actions) if with_actions else None,
        }

    def load(self, state: State, env: Env) -> None:
        """Call after a restore, which may have replaced the objects that hold the generators."""
        found = {place.path: place for place in _generators(env)}
        self._generators = [found.get(place.path, place) for place in self._generators]
        self.actions = bytearray(state["actions"] or b"")
        self._complete = state["actions"] is not None
        self._origin = state["origin"] and decode(state["origin"])

    def _clear(self) -> None:
        self.actions.clear()
        self._complete = True


def _generators(env: Env) -> list[_GeneratorSite]:
    """Find the environment's generators. A saved log relies on this order."""
    chain = [layer for layer in layers(env) if hasattr(layer, "__dict__")]
    seen, found = set(map(id, chain)), list[_GeneratorSite]()

    def visit(holder: Any, path: tuple[Any, ...]) -> None:
        for name, value in vars(holder).items():
            is_object = kinds.is_plain_class(type(value)) and hasattr(value, "__dict__")
            if isinstance(value, Space):
                note(value, "_np_random", (*path, name))
            elif is_object and id(value) not in seen and len(path) <= _DEEPEST_OBJECT:
                seen.add(id(value))
                visit(value, (*path, name))
        for name in vars(holder):
            note(holder, name, path)

    def note(holder: Any, name: str, path: tuple[Any, ...]) -> None:
        value = getattr(holder, name, None)
        if isinstance(value, kinds.AnyGenerator) and type(value) is not random.SystemRandom:
            found.append(_GeneratorSite(holder, name, (*path, name)))

    for depth, layer in enumerate(chain):
        if kinds.saves_itself(type(layer)):
            break
        visit(layer, (depth,))
    return found
