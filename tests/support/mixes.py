"""Environments made of any mix of kinds of state, each kept in any kind of place."""

import collections
import dataclasses
import enum
import functools
import io
import itertools
import random
import socket
import tempfile
import threading
import types
import zlib
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

Point = collections.namedtuple("Point", "x y")
TABLES = [np.arange(3.0) + level for level in range(3)]


class Phase(enum.Enum):
    DAY, NIGHT = range(2)


@dataclasses.dataclass
class Level:
    height: int


LEVELS = [Level(height) for height in range(3)]


class Slotted:
    __slots__ = ("count", "state")


@functools.cache
def cached_level(number):
    return {"walls": [number] * 3}


def counter():
    count = 0

    def advance(amount):
        nonlocal count
        count += amount
        return count

    return advance


def endless():
    yield from itertools.count()


def reading():
    with tempfile.NamedTemporaryFile() as file:
        file.write(bytes(range(256)) * 8)
        file.flush()
        return Path(file.name).open("rb")


def echoing():
    near, far = socket.socketpair()
    near.send(bytes(1))
    return near, far


def echo(pair, k):
    total = (pair[1].recv(1)[0] + k) % 251
    pair[0].send(bytes([total]))
    return pair, total


def add_at(array, k):
    array[k] += k + 1
    return array, float(array.sum())


def tally(counts, k):
    counts[k, k % 2] += 1
    return counts, sorted(counts.items())


def nest(counts, k):
    counts[k][k % 2] += 1
    return counts, [(key, dict(inner)) for key, inner in counts.items()]


def rotate(ordered, k):
    ordered.move_to_end(k)
    return ordered, list(ordered)


def push(items, k):
    items.append(k)
    return items, list(items)


def through_an_alias(box, k):
    box.row[0] += 1
    box.row = box.rows[k]
    return box, [list(row) for row in box.rows]


def aliased(rows):
    return types.SimpleNamespace(row=rows[0], rows=rows)


def bump_an_object(box, k):
    box.row.height += 1
    box.row = box.rows[k]
    return box, repr(box.rows)


def grow(levels, k):
    levels.append(Level(k))
    return levels, repr(levels)


def in_slots(slotted, k):
    slotted.count = getattr(slotted, "count", 0) + k
    return slotted, slotted.count


def with_a_method():
    box = types.SimpleNamespace(items=[])
    box.add = box.items.append
    return box


def write(text, k):
    text.write(str(k))
    return text, text.getvalue()


# How each is made; and how an action changes it, with all that can then be seen of it.
RESTORED = {
    "number": (lambda: 0, lambda x, k: ((x + k) % 3, x)),
    "array": (lambda: np.zeros(3), add_at),
    "large array": (lambda: np.zeros((200, 200), order="F"), add_at),
    "long list": (lambda: [0] * 1000, push),
    "counter": (collections.Counter, tally),
    "defaultdict": (lambda: collections.defaultdict(lambda: collections.defaultdict(int)), nest),
    "ordered": (lambda: collections.OrderedDict.fromkeys(range(3)), rotate),
    "deque": (lambda: collections.deque(maxlen=4), push),
    "bytearray": (bytearray, push),
    "set": (set, lambda s, k: (s | {len(s) + k}, sorted(s))),
    "record": (lambda: Point(0, 0), lambda p, k: (Point(p.y, p.x + k), p.x)),
    "enum": (lambda: Phase.DAY, lambda p, k: (Phase((p.value + k) % 2), p is Phase.DAY)),
    "generator": (lambda: np.random.default_rng(1), lambda g, k: (g, g.random())),
    "unseeded": (np.random.default_rng, lambda g, k: (g, g.random())),
    "unseeded Random": (random.Random, lambda g, k: (g, g.random())),
    "space": (lambda: spaces.Discrete(99), lambda s, k: (s, s.sample())),
    "global": (lambda: None, lambda _, k: (None, (np.random.rand(), random.random()))),
    "closure": (counter, lambda f, k: (f, f(k))),
    "alias": (lambda: aliased([[0], [0], [0]]), through_an_alias),
    "view": (lambda: aliased(np.zeros((3, 2))), through_an_alias),
    "object alias": (lambda: aliased([Level(0) for _ in range(3)]), bump_an_object),
    "objects": (list, grow),
    "slots": (Slotted, in_slots),
    "method": (with_a_method, lambda box, k: (box, (box.add(k), list(box.items)))),
    "constant array": (lambda: TABLES[0], lambda t, k: (TABLES[k], t.tolist())),
    "constant object": (lambda: LEVELS[0], lambda x, k: (LEVELS[k], (x.height, repr(LEVELS)))),
    "cached": (lambda: cached_level(0), lambda x, k: (cached_level(k), repr(x))),
    "file": (reading, lambda file, k: (file, file.read(1 + k))),
    "long alias": (lambda: aliased([[0] for _ in range(300)]), through_an_alias),
    "lock": (threading.Lock, lambda lock, k: (lock, 0)),
}
NOT_RESTORED = {
    "iterator": (itertools.count, lambda it, k: (it, next(it))),
    "suspended": (endless, lambda it, k: (it, next(it))),
    "socket": (echoing, echo),
    "text": (io.StringIO, write),
}
KINDS = RESTORED | NOT_RESTORED
PLACES = ("attribute", "dict", "list", "deep", "slots", "wrapper")


class Keeper:
    """Holds parts. They show only from ``hidden_for`` steps on, so that no replay can see them."""

    kinds = KINDS

    def keep(self, parts, hidden_for):
        self.parts, self.hidden_for, self.age = parts, hidden_for, 0
        self.by_key, self.in_turn = {}, [None] * len(parts)
        self.deep = [Level(Level(Level(Level(None)))) for _ in parts]
        self.slotted = [Slotted() for _ in parts]
        self.renew(lasting=True)

    def renew(self, lasting):
        for index, (kind, _, lasts) in enumerate(self.parts):
            if lasts == lasting:
                self.place(index)[1](self.kinds[kind][0]())

    def place(self, index):
        place = self.parts[index][1]
        if place in ("dict", "list"):
            holder = self.by_key if place == "dict" else self.in_turn
            return lambda: holder[index], functools.partial(holder.__setitem__, index)
        holder, name = {
            "deep": (self.deep[index].height.height.height, "height"),
            "slots": (self.slotted[index], "state"),
        }.get(place, (self, f"part{index}"))
        return lambda: getattr(holder, name), functools.partial(setattr, holder, name)

    def advance(self, action):
        self.age, seen = self.age + 1, []
        for index, (kind, _, _) in enumerate(self.parts):
            get, put = self.place(index)
            value, sight = self.kinds[kind][1](get(), int(action))
            put(value)
            seen.append(sight)
        return zlib.crc32(repr(seen).encode()) % 9973 * (self.age > self.hidden_for)


class Mixed(Keeper, gymnasium.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)

    def __init__(self, parts, hidden_for):
        self.keep(parts, hidden_for)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.renew(lasting=False)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        luck = self.np_random.random(1, np.float32)
        return luck, float(self.advance(action)), bool(luck < 0.15), False, {}


class MixedWrapper(Keeper, gymnasium.Wrapper):
    def __init__(self, env, parts, hidden_for):
        super().__init__(env)
        self.keep(parts, hidden_for)

    def reset(self, **options):
        self.renew(lasting=False)
        return self.env.reset(**options)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + self.advance(action), *rest


def mixed(parts, hidden_for):
    """Each part is a kind, a place, and whether it outlasts episodes."""
    inner, outer = ([p for p in parts if (p[1] == "wrapper") == side] for side in (False, True))
    env = gymnasium.wrappers.TimeLimit(Mixed(inner, hidden_for), 9)
    return MixedWrapper(env, outer, hidden_for)
