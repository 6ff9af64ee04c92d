"""Saves the state of a stock environment, or of one that saves itself, as plain data.

Pickle would run code on loading, and silently drops a simulator's state. Instead we keep what
Python can see, the attributes, and enough to play the current game again: the generators'
states when it began, and its actions.
"""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import gymnasium
import numpy as np

from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import Env, layers
from a2c_ppo_acktr.envs.handles import is_handle
from a2c_ppo_acktr.envs.plain_data import (
    NotPlain,
    NotRestored,
    decode,
    encode,
    generator_state,
    is_seeded_generator,
    set_generator_state,
)

_LONGEST_LOG = 2**24  # bytes of actions; an endless episode must not fill the memory
_LARGEST_ATTRIBUTE = 4096  # items; anything bigger is usually a table that never changes
_DEEPEST_OBJECT = 2
_FIXED_AT_CONSTRUCTION = frozenset(
    {"spec", "metadata", "_metadata", "_cached_spec", "_saved_kwargs"}
    | {"_ezpickle_args", "_ezpickle_kwargs", "observation_spaces", "action_spaces"}
)
_OWN_STATE = "state_dict()"
_MUJOCO_PARTS = (".model", ".data")


class GameLog:
    """What it takes to play one slot's current game again."""

    def __init__(self) -> None:
        self.actions = bytearray()
        self._complete = True
        self._origin: list[Any] | None = None  # None for the first game, which the seed gives
        self._generators: dict[str, tuple[Any, str]] = {}

    def begin(self) -> None:
        """Call just before the reset that starts a new game."""
        self._clear()
        self._origin = [
            generator_state(getattr(holder, name)) for holder, name in self._generators.values()
        ]

    def rewind(self, env: Env, origin: str | None) -> bool:
        """Call after a seeded reset. Returns whether another reset must follow."""
        self._clear()
        self._generators = _generators(env)
        self._origin = None if origin is None else decode(json.loads(origin))
        for (holder, name), state in zip(
            self._generators.values(), self._origin or (), strict=False
        ):
            set_generator_state(getattr(holder, name), state)
        return origin is not None

    def save(self, with_actions: bool) -> State:
        if len(self.actions) > _LONGEST_LOG:
            self.actions.clear()
            self._complete = False
        return {
            "origin": None if self._origin is None else json.dumps(encode(self._origin)),
            "actions": self.actions.hex() if with_actions and self._complete else None,
        }

    def load(self, state: State, env: Env) -> None:
        found = _generators(env)  # a restore may have replaced the objects that hold them
        self._generators = {key: found.get(key, old) for key, old in self._generators.items()}
        self.actions = bytearray.fromhex(state["actions"] or "")
        self._complete = state["actions"] is not None
        self._origin = state["origin"] and decode(json.loads(state["origin"]))

    def _clear(self) -> None:
        self.actions.clear()
        self._complete = True


def _generators(env: Env) -> dict[str, tuple[Any, str]]:
    return {
        f"{path}.{name}": (holder, name)
        for path, holder, names in _holders(env)
        for name in names
        if is_seeded_generator(getattr(holder, name))
    }


def save_game(env: Env, log: GameLog) -> State:
    """Return the attributes and, unless the environment saves itself, the way to replay it."""
    attributes, opaque = save_attributes(env)
    return log.save(with_actions=bool(opaque) or not any(map(saves_itself, layers(env)))) | {
        "attributes": attributes,
        "opaque": opaque[0] if opaque else None,
    }


def saves_itself(layer: Any) -> bool:
    """The two methods that come with ``nn.Module`` know only its weights."""
    methods = (getattr(type(layer), name, None) for name in ("state_dict", "load_state_dict"))
    return all(each and not each.__module__.startswith("torch.") for each in methods)


def save_attributes(env: Env) -> tuple[str, list[str]]:
    """Return the plain attributes of the environment and its wrappers, and the others' names."""
    saved: dict[str, dict[str, Any]] = {}
    opaque = []
    for path, holder, names in _holders(env, with_own_state=True):
        saved[path] = {}
        for name in names:
            try:
                if name == _OWN_STATE:
                    saved[path][name] = encode(holder.state_dict())
                else:
                    saved[path][name] = encode(getattr(holder, name), _LARGEST_ATTRIBUTE)
            except NotPlain as reason:
                opaque.append(f"{type(holder).__name__}.{name}")
                if name == _OWN_STATE:
                    _warn_once(f"{opaque[-1]} is not plain data ({reason}), so it is not saved.")
    return json.dumps(saved), opaque


_warn_once = cache(warn)


def physics_fingerprint(env: Env) -> str | None:
    """Identifies the state of a Gymnasium MuJoCo task, if it is all that attributes leave out.

    A replay can then be checked even where a wrapper's statistics change what is observed.
    """
    task = layers(env)[-1]
    if not any(kind.__name__ == "MujocoEnv" for kind in type(task).__mro__):
        return None
    if not all(name.endswith(_MUJOCO_PARTS) for name in save_attributes(env)[1]):
        return None
    return (task.data.qpos.tobytes() + task.data.qvel.tobytes()).hex()


def load_attributes(env: Env, text: str) -> bool:
    """Set the attributes that differ. Returns False if an object that held some is missing."""
    saved = json.loads(text)
    holders = list(_holders(env, with_own_state=True))
    values = [vars(holder).get(name) for _, holder, names in holders for name in names]
    wanted = [
        (holder, *item) for path, holder, _ in holders for item in saved.pop(path, {}).items()
    ]
    for holder, name, data in wanted:
        if name == _OWN_STATE:
            holder.load_state_dict(decode(data))
        elif not _already_holds(holder, name, data):
            _fill_in_place(vars(holder).get(name), decode(data), values)
    for holder, name, data in wanted:
        if name != _OWN_STATE and not _already_holds(holder, name, data):
            vars(holder)[name] = decode(data)
    handles = tuple(  # older checkpoints hold the insides of these, from a process that is gone
        f"{path}.{name}:"
        for path, holder, names in holders
        for name in names
        if is_handle(vars(holder).get(name))
    )
    return all(path.startswith(handles) for path in saved)


def finish_restoring(env: Env, state: State, repeated: bool) -> str | None:
    """After a replay that ``repeated`` the game or not, load the attributes; or say why not."""
    if state["opaque"] and not repeated:
        return f"keeps state in {state['opaque']}, and replaying its episode did not restore it"
    try:
        if not load_attributes(env, state["attributes"]):
            return "holds objects that replaying its episode did not bring back"
    except NotRestored as reason:
        return str(reason)
    return None


def _fill_in_place(present: Any, value: Any, attributes: list[Any]) -> None:
    """Keep an object that another attribute shares or views. Any other may be a constant."""
    if type(present) is not type(value):
        return
    if is_seeded_generator(value):
        with suppress(ValueError):  # it draws on another kind of bit generator
            set_generator_state(present, generator_state(value))
    elif isinstance(value, np.ndarray):
        arrays = (each for each in attributes if isinstance(each, np.ndarray))
        is_shared = sum(np.may_share_memory(present, each) for each in arrays) > 1
        if is_shared and present.flags.writeable and present.shape == value.shape:
            present[...] = value
    elif isinstance(value, list | dict | deque) and sum(each is present for each in attributes) > 1:
        present.clear()
        (present.update if isinstance(value, dict) else present.extend)(value)


def _already_holds(holder: Any, name: str, data: Any) -> bool:
    try:
        return json.dumps(encode(vars(holder)[name], _LARGEST_ATTRIBUTE)) == json.dumps(data)
    except (KeyError, NotPlain):
        return False


def _holders(env: Env, with_own_state: bool = False) -> Iterator[tuple[str, Any, list[str]]]:
    """Yield a path, an object and its attributes' names, from the outermost wrapper inwards."""
    chain = [layer for layer in layers(env) if hasattr(layer, "__dict__")]
    seen = set(map(id, chain))
    for depth, layer in enumerate(chain):
        if saves_itself(layer):
            if with_own_state:  # it answers for itself and for all that it wraps
                yield str(depth), layer, [_OWN_STATE]
            return
        yield from _walk(str(depth), layer, seen)


def _walk(path: str, holder: Any, seen: set[int]) -> Iterator[tuple[str, Any, list[str]]]:
    names = []
    for name, value in vars(holder).items():
        if name in _FIXED_AT_CONSTRUCTION or id(value) in seen:
            continue
        if name == "physicsClientId" or type(value).__name__ == "BulletClient":
            continue  # PyBullet numbers its connections anew in every process
        if isinstance(value, gymnasium.Space):
            yield f"{path}.{name}", value, ["_np_random"]
        elif _is_python_object(value) and path.count(".") < _DEEPEST_OBJECT:
            seen.add(id(value))
            yield from _walk(f"{path}.{name}:{type(value).__name__}", value, seen)
        else:
            names.append(name)
    yield path, holder, names


def _is_python_object(value: Any) -> bool:
    """Whether all of the value's state is in its ``__dict__``."""
    kind: Any = type(value)
    return (
        kind.__new__ is object.__new__
        and hasattr(value, "__dict__")
        and not getattr(kind, "__slots__", ())
        and not is_handle(value)
    )
