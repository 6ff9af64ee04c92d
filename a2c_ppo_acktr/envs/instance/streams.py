"""Gives each environment its own share of the randomness that a process holds in common."""

import hashlib
import random
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

# What an environment draws from. Swapping numpy's global generator costs next to nothing, so it
# is always done, and NUMPY only says that its state is worth noting at every episode.
NUMPY, RANDOM, TORCH = "np.random", "random", "torch"
RANDOM_CLASS = "random.Random"

_bit_generator: Any = np.random.bit_generator  # it looks up ``randbits`` whenever it has no seed
_numpy: Any = np.random
_RANDBITS, _SEED, _SEED_METHOD = _bit_generator.randbits, random.seed, random.Random.seed
_active = threading.local()


class Streams:
    """Inside ``call``, the global generators and the system's entropy follow from a seed."""

    def __init__(self, seed: int, sources: frozenset[str]) -> None:
        self._sources = sources
        self._torch: Any = import_module("torch") if TORCH in sources else None
        self._patches: list[tuple[Any, str, Any, Any]] = [
            (_bit_generator, "randbits", _entropy, _RANDBITS)
        ]
        if sources & {RANDOM, RANDOM_CLASS}:
            self._patches.append((random, "seed", _seed, _SEED))
        if RANDOM_CLASS in sources:
            self._patches.append((random.Random, "seed", _seed_method, _SEED_METHOD))
        self.seed(f"construction {seed}")

    def seed(self, seed: object) -> None:
        self._seed, self._draws = str(seed), dict[str, int]()
        self._bits = np.random.MT19937(self._number(NUMPY))
        self._random = self._torch_state = None
        if RANDOM in self._sources:
            self._random = random.Random(self._number(RANDOM)).getstate()
        if self._torch:
            generator = self._torch.Generator().manual_seed(self._number(TORCH) % 2**63)
            self._torch_state = generator.get_state()

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        outer_bits, outer_random = _numpy.get_bit_generator(), self._random and random.getstate()
        _active.streams = self
        try:
            _numpy.set_bit_generator(self._bits)
            for owner, name, ours, _ in self._patches:
                setattr(owner, name, ours)
            if self._random:
                random.setstate(self._random)
            if self._torch:
                return self._call_with_torch(function, arguments, keywords)
            return function(*arguments, **keywords)
        finally:
            if outer_random:
                self._random = random.getstate()
                random.setstate(outer_random)
            for owner, name, _, theirs in self._patches:
                setattr(owner, name, theirs)
            _numpy.set_bit_generator(outer_bits)
            _active.streams = None

    def has_drawn_from_numpy(self) -> bool:
        now, fresh = (
            each.state["state"] for each in (self._bits, np.random.MT19937(self._number(NUMPY)))
        )
        return bool(now["pos"] != fresh["pos"] or (now["key"] != fresh["key"]).any())

    def draw(self) -> int | None:
        """Counted by caller, so that what a library draws once in a process shifts no other."""
        frame: Any = sys._getframe()
        while frame.f_globals.get("__name__") in (__name__, "random"):
            frame = frame.f_back
        if str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
            return None  # names of temporary files, and the like
        site = frame.f_code.co_qualname
        count = self._draws[site] = self._draws.get(site, 0) + 1
        return self._number(f"{site} {count}")

    def position(self, whole: bool = False) -> tuple[Any, ...]:
        """Cheap enough for every episode, unless ``whole``."""
        bits = self._bits.state if whole or NUMPY in self._sources else None
        return self._seed, dict(self._draws), bits, self._random, self._torch_state

    def move_to(self, position: tuple[Any, ...]) -> None:
        self._seed, draws, bits, python, torch = position
        self._draws = dict(draws)
        if bits:
            self._bits.state = bits
        if python and self._random:
            self._random = python
        if torch is not None and self._torch:
            self._torch_state = torch

    def _call_with_torch(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        """On one thread, since the number of threads decides how a sum is rounded."""
        torch = self._torch
        outer, threads = torch.get_rng_state(), torch.get_num_threads()
        torch.set_rng_state(self._torch_state)
        if threads > 1:
            torch.set_num_threads(1)
        try:
            return function(*arguments, **keywords)
        finally:
            self._torch_state = torch.get_rng_state()
            torch.set_rng_state(outer)
            if threads > 1:
                torch.set_num_threads(threads)

    def _number(self, purpose: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self._seed} {purpose}".encode()).digest()[:16])


def global_states() -> dict[str, Any]:
    """Compare two of these to learn what has drawn from the process's own generators."""
    _, key, position, *_ = np.random.get_state()
    states = {NUMPY: (np.asarray(key).tobytes(), position), RANDOM: random.getstate()}
    if torch := sys.modules.get("torch"):
        states[TORCH] = torch.get_rng_state().numpy().tobytes()
    return states


def sources_used_since(before: dict[str, Any]) -> set[str]:
    now = global_states()
    return {name for name, state in before.items() if now[name] != state}


def _drawn() -> int | None:
    streams: Streams | None = getattr(_active, "streams", None)
    return streams.draw() if streams else None


def _entropy(bits: int) -> int:
    return _drawn() or int(_RANDBITS(bits))


def _seed(a: Any = None, version: int = 2) -> None:
    _SEED(_drawn() if a is None else a, version)


def _seed_method(self: random.Random, a: Any = None, version: int = 2) -> None:
    _SEED_METHOD(self, _drawn() if a is None else a, version)
