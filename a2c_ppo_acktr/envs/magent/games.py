"""The games, their head counts from ``--env-kwargs``, and where a round places everyone."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from a2c_ppo_acktr.core.errors import UsageError, did_you_mean

_SMALLEST_MAP = 6
_LARGEST_MAP = 46_340  # the library counts cells in 32 bits
_MOST_STEPS = 2**31 - 1
_CELLS_PER_SOLDIER = 4


class Kind(NamedTuple):
    """One of the library's groups."""

    name: str
    handle: int  # its place in the library's configuration
    density: float  # agents per cell of the map
    still: int | None  # the action that does nothing; None for food, which never acts
    body: int = 1  # cells a side


class Game(NamedTuple):
    kinds: tuple[Kind, ...]  # the natural learner comes first, and so does the widest body
    wall_density: float
    max_steps: int
    map_size: int = 100
    view_dtype: str = "float16"
    armies: bool = False  # two blocks face each other, and more survivors win

    @property
    def players(self) -> list[Kind]:
        return [kind for kind in self.kinds if kind.still is not None]


GAMES = {
    "pursuit": Game(
        (Kind("predator", 0, 0.0125, still=2, body=2), Kind("prey", 1, 0.025, still=4)),
        wall_density=0.03,
        max_steps=250,
        view_dtype="uint8",  # nobody is ever hurt, so a view holds only 0 and 1
    ),
    "battle": Game(
        (Kind("red", 0, 0.04, still=6), Kind("blue", 1, 0.04, still=6)),
        wall_density=0.0,
        max_steps=200,
        map_size=45,
        armies=True,
    ),
    "tiger-deer": Game(
        (Kind("tiger", 1, 0.01, still=2), Kind("deer", 0, 0.05, still=2)),
        wall_density=0.04,
        max_steps=300,
    ),
    "gather": Game(
        (Kind("omnivore", 1, 0.0125, still=14), Kind("food", 0, 0.05, still=None)),
        wall_density=0.0,
        max_steps=200,
    ),
}


class WorldConfig(NamedTuple):
    """What every round of a run starts with."""

    name: str
    map_size: int
    max_steps: int
    walls: int  # inside the border
    counts: dict[str, int]  # of each kind

    @property
    def game(self) -> Game:
        return GAMES[self.name]

    @property
    def inner(self) -> int:
        """The number of cells a side, without the border of walls."""
        return self.map_size - 2


def make_world_config(name: str, kwargs: Mapping[str, Any]) -> WorldConfig:
    if name not in GAMES:
        raise UsageError(
            f"With --env-backend magent, --env-name must be one of {', '.join(GAMES)}, "
            f"not {name!r}.{did_you_mean(name, GAMES)}"
        )
    game = GAMES[name]
    values = {key: getattr(game, key) for key in ("map_size", "max_steps", "wall_density")}
    values |= {f"{kind.name}_density": kind.density for kind in game.kinds}
    for key in kwargs:
        if key not in values:
            raise UsageError(
                f"--env-kwargs: {name} has no setting {key!r}. It takes {', '.join(values)}."
            )
    values |= kwargs
    size = int(_number(values, "map_size", _SMALLEST_MAP, _LARGEST_MAP, whole=True))
    max_steps = int(_number(values, "max_steps", 1, _MOST_STEPS, whole=True))

    def count(of: str) -> int:
        return round(_number(values, f"{of}_density", 0, 1) * size**2)

    plan = WorldConfig(
        name, size, max_steps, count("wall"), {k.name: count(k.name) for k in game.kinds}
    )
    _require_room(plan)
    return plan


def _number(values: dict[str, Any], key: str, low: int, high: int, whole: bool = False) -> float:
    value = values[key]
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and low <= value <= high) or (whole and value != int(value)):
        raise UsageError(
            f"--env-kwargs: {key} must be a {'whole ' * whole}number from {low} to {high:,}, "
            f"not {value!r}."
        )
    return value


def _require_room(plan: WorldConfig) -> None:
    """Refuse a map that is too full, since the library aborts when it finds no free cell."""
    where = f"a {plan.map_size} x {plan.map_size} map"
    for kind in plan.game.kinds:
        count, key = plan.counts[kind.name], f"{kind.name}_density"
        if not count:
            raise UsageError(
                f"--env-kwargs: {key} puts no {kind.name} on {where}. Raise it, or map_size."
            )
        across = plan.inner // 2 if plan.game.armies else plan.inner
        room = (across // kind.body) * (plan.inner // kind.body)
        if count > room:
            raise UsageError(
                f"--env-kwargs: {key} overfills the map: it asks for {count:,} agents, "
                f"and {where} has room for {room:,} of them. Lower it."
            )
    cells = {"wall": plan.walls} | {
        k.name: plan.counts[k.name] * k.body**2 for k in plan.game.kinds
    }
    if sum(cells.values()) > plan.inner**2:
        shares = ", ".join(f"{name}_density {taken:,}" for name, taken in cells.items())
        raise UsageError(
            f"--env-kwargs: the densities overfill the map. They take {sum(cells.values()):,} "
            f"cells ({shares}), and {where} has {plan.inner**2:,} inside its border. Lower them."
        )


class Placement(NamedTuple):
    """Where a round places things, as ``[count, 2]`` arrays of each one's top left cell."""

    walls: np.ndarray
    agents: dict[str, np.ndarray]


def draw_start(plan: WorldConfig, generator: np.random.Generator) -> Placement:
    free = np.ones((plan.inner, plan.inner), bool)

    def take(count: int, region: tuple[slice, slice], body: int = 1) -> np.ndarray:
        """Draw free cells. Wide bodies come first and stand on a lattice, so nothing overlaps."""
        rows, columns = region
        area = free[rows, columns][body - 1 :: body, body - 1 :: body]
        cells = np.flatnonzero(area)
        # In the map's order, neighbours in a group read neighbouring memory.
        cells = cells[np.sort(generator.choice(len(cells), count, replace=False, shuffle=False))]
        y, x = np.divmod(cells, area.shape[1])
        y, x = rows.start + body * y, columns.start + body * x
        for down, right in np.ndindex(body, body):
            free[y + down, x + right] = False
        return (np.stack([x, y], 1) + 1).astype(np.int32)

    everywhere = slice(0, plan.inner), slice(0, plan.inner)
    agents = {}
    # The sides are drawn too, so that a policy can lead either army.
    for kind, side in zip(plan.game.kinds, generator.permutation(2), strict=True):
        count = plan.counts[kind.name]
        region = _camp(plan.inner, count, on_left=side == 0) if plan.game.armies else everywhere
        agents[kind.name] = take(count, region, kind.body)
    return Placement(take(plan.walls, everywhere), agents)


def _camp(inner: int, count: int, on_left: bool) -> tuple[slice, slice]:
    """Return the rows and columns of a block against the middle line; square if it fits."""
    cells, half = _CELLS_PER_SOLDIER * count, inner // 2
    width = min(math.ceil(math.sqrt(cells)), half)
    height = min(math.ceil(cells / width), inner)
    top, left = (inner - height) // 2, half - width if on_left else inner - half
    return slice(top, top + height), slice(left, left + width)
