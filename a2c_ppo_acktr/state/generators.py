"""Gives the user's code its own share of the randomness that a process holds in common."""

import hashlib
import random
import sys
import threading
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any

import numpy as np

# What code may draw from. Swapping numpy's global generator costs next to nothing, so it is
# always done, and NUMPY only says that its state is worth noting at every episode.
NUMPY, RANDOM, TORCH = "np.random", "random", "torch"
RANDOM_CLASS = "random.Random"
ALL_SOURCES = frozenset({NUMPY, RANDOM, RANDOM_CLASS, TORCH})

_bit_generator: Any = np.random.bit_generator  # it looks up ``randbits`` whenever it has no seed
_numpy: Any = np.random
_RANDBITS, _SEED, _SEED_METHOD = _bit_generator.randbits, random.seed, random.Random.seed
_active = threading.local()
_LOCK = threading.RLock()  # groups update on several threads


class GlobalGenerators:
    """Inside ``call``, the global generators and the system's entropy follow from a seed.

    ``sources`` says which are swapped in. Without a ``device``, torch also gets one thread, since
    the number of threads decides how a sum is rounded, and workers have one.
    """

    def __init__(self, seed: int, sources: Collection[str], device: Any = None) -> None:
        self._sources, self._has_one_thread = sources, device is None
        self._torch: Any = import_module("torch") if TORCH in sources else None
        self._defaults = [self._torch.default_generator] if self._torch else []
        if self._torch and str(device).startswith("cuda"):
            self._torch.cuda.init()
            index = self._torch.device(device).index
            index = self._torch.cuda.current_device() if index is None else index
            self._defaults.append(self._torch.cuda.default_generators[index])
        self._patches: list[tuple[Any, str, Any]] = [(_bit_generator, "randbits", _entropy)]
        if RANDOM in sources or RANDOM_CLASS in sources:
            self._patches.append((random, "seed", _seed))
        if RANDOM_CLASS in sources:
            self._patches.append((random.Random, "seed", _seed_method))
        self.seed(f"construction {seed}")
        if device is not None:
            self.seed_torch(0)

    def seed(self, seed: object) -> None:
        """Start each generator from a number of its own, which follows from ``seed``."""
        self._seed, self._draws = str(seed), dict[str, int]()
        self._bits = np.random.MT19937(self._number(NUMPY))
        self._random = None
        if RANDOM in self._sources:
            self._random = random.Random(self._number(RANDOM)).getstate()
        self.seed_torch(self._number(TORCH) % 2**63)

    def seed_torch(self, seed: int) -> None:
        made = (self._torch.Generator(each.device) for each in self._defaults)
        self._torch_states = [each.manual_seed(seed).get_state() for each in made]

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call a function with these generators in place of the process's."""
        outer_bits, outer_random = _numpy.get_bit_generator(), self._random and random.getstate()
        outer, _active.generators = getattr(_active, "generators", None), self
        try:
            _numpy.set_bit_generator(self._bits)
            for owner, name, ours in self._patches:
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
            if outer is None:
                for owner, name, ours in self._patches:
                    setattr(owner, name, _ORIGINALS[ours])
            _numpy.set_bit_generator(outer_bits)
            _active.generators = outer

    def call_seeded(self, seed: int, function: Callable[..., Any], /, *arguments: Any) -> Any:
        """Call a function just after each library's own ``seed(seed)``. Needs ALL_SOURCES."""

        def seeded() -> Any:
            np.random.seed(seed)
            _SEED(seed)
            for each in self._defaults:
                each.manual_seed(seed)
            return function(*arguments)

        with _LOCK:
            self._seed, self._draws = str(seed), {}
            return self.call(seeded)

    def has_drawn_from_numpy(self) -> bool:
        now, fresh = (
            each.state["state"] for each in (self._bits, np.random.MT19937(self._number(NUMPY)))
        )
        return bool(now["pos"] != fresh["pos"] or (now["key"] != fresh["key"]).any())

    def draw(self) -> int | None:
        """Return the next number that stands in for entropy, or None where the real one is due.

        They are counted by caller, so that what a library draws once in a process shifts no other.
        """
        frame: Any = sys._getframe()
        while frame.f_globals.get("__name__") in (__name__, "random"):
            frame = frame.f_back
        if str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
            return None  # names of temporary files, and the like
        site = frame.f_code.co_qualname
        count = self._draws[site] = self._draws.get(site, 0) + 1
        return self._number(f"{site} {count}")

    def position(self, whole: bool = False) -> tuple[Any, ...]:
        """Return what ``move_to`` takes. It is cheap enough for every episode, unless ``whole``."""
        bits = self._bits.state if whole or NUMPY in self._sources else None
        return self._seed, dict(self._draws), bits, self._random, *self._torch_states

    def move_to(self, position: tuple[Any, ...]) -> None:
        self._seed, draws, bits, python, *torch = position
        self._draws = dict(draws)
        if bits:
            self._bits.state = bits
        if python and self._random:
            self._random = python
        for index, state in enumerate(torch[: len(self._defaults)]):
            if state is not None:
                self._torch_states[index] = state

    def _call_with_torch(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        threads = self._torch.get_num_threads() if self._has_one_thread else 1
        self._swap_torch()
        if threads > 1:
            self._torch.set_num_threads(1)
        try:
            return function(*arguments, **keywords)
        finally:
            self._swap_torch()
            if threads > 1:
                self._torch.set_num_threads(threads)

    def _swap_torch(self) -> None:
        for index, generator in enumerate(self._defaults):
            other, self._torch_states[index] = self._torch_states[index], generator.get_state()
            generator.set_state(other)

    def _number(self, purpose: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self._seed} {purpose}".encode()).digest()[:16])


def global_states() -> dict[str, Any]:
    """Return the states of the process's own generators, for ``sources_used_since``."""
    _, key, position, *_ = np.random.get_state()
    states = {NUMPY: (np.asarray(key).tobytes(), position), RANDOM: random.getstate()}
    if torch := sys.modules.get("torch"):
        states[TORCH] = torch.get_rng_state().numpy().tobytes()
    return states


def sources_used_since(before: dict[str, Any]) -> set[str]:
    now = global_states()
    return {name for name, state in before.items() if now[name] != state}


def _drawn() -> int | None:
    active: GlobalGenerators | None = getattr(_active, "generators", None)
    return active.draw() if active else None


def _entropy(bits: int) -> int:
    return _drawn() or int(_RANDBITS(bits))


def _seed(a: Any = None, version: int = 2) -> None:
    _SEED(_drawn() if a is None else a, version)


def _seed_method(self: random.Random, a: Any = None, version: int = 2) -> None:
    _SEED_METHOD(self, _drawn() if a is None else a, version)


_ORIGINALS = {_entropy: _RANDBITS, _seed: _SEED, _seed_method: _SEED_METHOD}
