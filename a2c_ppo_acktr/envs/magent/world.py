"""One round in one world: the only code that loads, steps and draws the library's grid."""

import hashlib
import os
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from a2c_ppo_acktr.core.errors import EnvError, missing_extra
from a2c_ppo_acktr.core.types import MultiAgentEpisode, State
from a2c_ppo_acktr.envs.faults import Guard
from a2c_ppo_acktr.envs.magent.games import WorldConfig, draw_start

_THREADS = "OMP_NUM_THREADS"
# The ground, walls, the game's first group and its second.
COLOURS = np.array([(250, 250, 245), (110, 110, 110), (213, 62, 40), (0, 114, 178)], np.uint8)
_LARGEST_SIDE = 1024
_WANTED_SIDE = 640


@cache
def _load() -> Any:
    """Import MAgent2 without letting it set ``OMP_NUM_THREADS``, which halves torch's threads."""
    was_set = _THREADS in os.environ
    os.environ.setdefault(_THREADS, "1")  # a build with OpenMP would resolve attacks in any order
    try:
        return import_module("magent2")
    except ImportError:
        raise missing_extra("--env-backend magent", "magent") from None
    finally:
        if not was_set:
            del os.environ[_THREADS]


def new_grid(game: str, map_size: int) -> Any:
    """Return a ``GridWorld`` under the library's own rules for this game. It is not reset yet."""
    magent2 = _load()
    if game == "tiger-deer":
        module = import_module("magent2.environments.tiger_deer.tiger_deer")
        rules = module.get_config(map_size, False, None, **module.default_env_args)
    elif game == "gather":
        module = import_module("magent2.environments.gather.gather")
        rules = module.get_config(map_size, False, None, **module.default_reward_args)
    else:
        rules = import_module(f"magent2.builtin.config.{game}").get_config(map_size)
    # A minimap and the bits of an agent's id would tie a policy to one size of map.
    rules.set({"minimap_mode": False, "embedding_size": 0})
    return magent2.GridWorld(rules)


def draw(world: "Round") -> np.ndarray:
    """Return a picture, with several pixels a cell for a small map, or a sample of a large one."""
    size = world.plan.map_size
    cells = np.ones((size, size), np.uint8)
    cells[1:-1, 1:-1] = 0
    cells[world.walls[:, 1], world.walls[:, 0]] = 1
    for colour, kind in enumerate(world.plan.game.kinds, 2):
        x, y = world.positions(kind.name).T
        for down, right in np.ndindex(kind.body, kind.body):
            cells[y + down, x + right] = colour
    side = min(size * max(_WANTED_SIDE // size, 1), _LARGEST_SIDE)
    shown = np.arange(side) * size // side
    return COLOURS[cells[np.ix_(shown, shown)]]


class _BadActions(EnvError):
    """The actions do not fit the agents that are alive."""


class GroupStep(NamedTuple):
    """The result of one step, for the agents of a group that took it."""

    slots: np.ndarray
    rewards: np.ndarray
    died: np.ndarray


class Round:
    """One round of a game. A group's arrays have a row for each living agent in ``slots``.

    Each round gets a new one, since the library's ``reset`` leaks memory on large maps.
    """

    def __init__(self, plan: WorldConfig, seed: int) -> None:
        self.plan = plan
        generator = np.random.default_rng(seed)
        start = draw_start(plan, generator)
        self.walls = start.walls
        self._grid = new_grid(plan.name, plan.map_size)
        self._grid.set_seed(int(generator.integers(2, 2**31 - 1)))  # it reads 0 and 2**31-1 as 1
        self._grid.reset()
        self._grid.add_walls("custom", pos=start.walls)
        handles = self._grid.get_handles()
        self._handles = {kind.name: handles[kind.handle] for kind in plan.game.kinds}
        for name, handle in self._handles.items():
            self._grid.add_agents(handle, "custom", pos=start.agents[name])
        # The library keeps a group in the order of its ids, and closes the gaps that deaths leave.
        self.slots = {kind.name: np.arange(plan.counts[kind.name]) for kind in plan.game.players}
        self.died_out = False
        self._returns = dict.fromkeys(self.slots, 0.0)
        self._steps = dict.fromkeys(self.slots, 0)
        self._history: list[dict[str, bytes]] = []

    @property
    def is_over(self) -> bool:
        return self.died_out or len(self._history) >= self.plan.max_steps

    def step(self, actions: Mapping[str, np.ndarray]) -> dict[str, GroupStep]:
        grid = self._grid
        chosen = {name: self._checked(name, actions[name]) for name in self.slots}
        for name, values in chosen.items():
            grid.set_action(self._handles[name], values)
        self.died_out = grid.step()
        self._history.append({name: a.astype(np.uint8).tobytes() for name, a in chosen.items()})
        outcomes = {}
        for name, slots in self.slots.items():
            handle = self._handles[name]
            rewards, alive = grid.get_reward(handle), grid.get_alive(handle)
            outcomes[name] = GroupStep(slots, rewards, ~alive)
            self.slots[name] = slots[alive]
            self._returns[name] += float(rewards.sum(dtype=np.float64))
            self._steps[name] += len(slots)
        grid.clear_dead()  # only now, as it forgets the last rewards of the dead
        return outcomes

    def observe(self, name: str) -> dict[str, np.ndarray]:
        """Return a group's observations, in arrays that the library reuses at the next call."""
        view, features = self._grid.get_observation(self._handles[name])
        return {"view": view, "features": features}

    def positions(self, name: str) -> np.ndarray:
        return self._grid.get_pos(self._handles[name])

    def result(self, index: int) -> MultiAgentEpisode:
        survivors = {name: len(slots) for name, slots in self.slots.items()}
        is_won = self.plan.game.armies and len(set(survivors.values())) > 1
        return MultiAgentEpisode(
            world=index,
            length=len(self._history),
            returns={name: total / self.plan.counts[name] for name, total in self._returns.items()},
            survivors=survivors,
            steps=dict(self._steps),
            winner=max(survivors, key=survivors.__getitem__) if is_won else None,
        )

    def save(self) -> State:
        """Return the round's actions. The library cannot save a world, but it can repeat one."""
        return {"actions": list(self._history), "digest": self._digest()}

    def replay(self, state: State, guard: Guard) -> bool:
        """Bring a new world to where the saved one was, and return whether it got there."""
        try:
            for saved in state["actions"]:
                with guard:  # each step has the whole time-out
                    self.step({name: np.frombuffer(saved[name], np.uint8) for name in self.slots})
        except _BadActions:
            return False
        return self._digest() == state["digest"]

    def _checked(self, name: str, actions: np.ndarray) -> np.ndarray:
        """Check the actions, since the library would read past its arrays on a wrong one."""
        slots, (options,) = self.slots[name], self._grid.get_action_space(self._handles[name])
        if actions.shape != slots.shape:
            raise _BadActions(f"{len(slots)} {name} agents are alive, but {len(actions)} acted.")
        valid = (actions >= 0) & (actions < options) & (actions == np.floor(actions))
        if not valid.all():
            row = valid.argmin()
            raise _BadActions(
                f"Agent {slots[row]} of {name} was given the action {actions[row]:g}, "
                f"but its actions are the whole numbers from 0 to {options - 1}."
            )
        return actions.astype(np.int32, order="C")

    def _digest(self) -> str:
        digest = hashlib.sha256(repr((self._returns, self._steps)).encode())
        for name in self._handles:
            digest.update(self.positions(name).tobytes())
        return digest.hexdigest()
