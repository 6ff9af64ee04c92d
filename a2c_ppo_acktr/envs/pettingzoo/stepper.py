"""Steps a few worlds in turn."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.faults import Cursor, blame
from a2c_ppo_acktr.envs.observations import find_non_finite
from a2c_ppo_acktr.envs.pettingzoo.factory import GameRecipe, Team
from a2c_ppo_acktr.envs.pettingzoo.world import BadAgent, Bench, Seat, World
from a2c_ppo_acktr.envs.pool.shard import Desk, Workload
from a2c_ppo_acktr.envs.single.stepper import BaseStepper


class WorldStepper(BaseStepper):
    noun = "World"

    def __init__(
        self,
        work: "Worlds",
        desk: Desk,
        owned: range,
        seed: int,
        cursor: Cursor,
        envs: list[Any] | None = None,
        place: str = "",
    ) -> None:
        super().__init__(work.recipe, owned, seed, cursor, envs, place)
        self._benches = [Bench(work.recipe, work.teams[n], p) for n, p in desk.packets.items()]
        self._tallies, self._with_state = desk.tallies, work.recipe.critic_state
        self._worlds: dict[int, World] = {}

    def reset(self) -> None:
        self._in_turn(World.reset)

    def step(self) -> None:
        self._in_turn(World.step)

    def render(self) -> Any:
        with self._blaming():
            return self._envs[0].render()

    def _in_turn(self, method: Callable[[World], None]) -> None:
        with self._blaming():
            for row, number in enumerate(self._slots):
                self._cursor.enter(number)
                method(self._world(row))
            for bench in self._benches:
                self._check_finite(bench.packet.obs, bench.team)
                if bench.packet.truncated.any():
                    self._check_finite(bench.packet.final_obs, bench.team)

    def _world(self, row: int) -> World:
        if row not in self._worlds:
            teams = [
                [
                    Seat(agent, bench, row * len(bench.team.agents) + index)
                    for index, agent in enumerate(bench.team.agents)
                ]
                for bench in self._benches
            ]
            self._worlds[row] = World(
                self._envs[row], teams, self._tallies[row], self._seeds[row], self._with_state
            )
        return self._worlds[row]

    def _check_finite(self, arrays: dict[str, np.ndarray], team: Team) -> None:
        if found := find_non_finite(arrays):
            row, index = divmod(found[0], len(team.agents))
            self._cursor.enter(self._slots[row])
            raise BadAgent(team.agents[index], found[1])

    def _save_slot(self, row: int) -> State:
        return self._world(row).save()

    def _restore_slot(self, row: int, state: State) -> str | None:
        def on_step() -> None:
            self._cursor.leave()
            self._cursor.enter(self._slots[row])

        return self._world(row).restore(state, on_step)

    def _blame(self, error: BaseException) -> EnvError:
        if not isinstance(error, BadAgent):
            return super()._blame(error)
        place = f"{self._place}, for the agent {error.agent!r},"
        return blame(error, self._recipe.name, self._cursor.slot or 0, place, self.noun)


@dataclass(frozen=True)
class Worlds(Workload):
    recipe: GameRecipe
    teams: dict[str, Team] = field(kw_only=True)
    noun: ClassVar[str] = WorldStepper.noun

    def stepper(
        self, desk: Desk, owned: range, seed: int, cursor: Cursor, place: str
    ) -> WorldStepper:
        return WorldStepper(self, desk, owned, seed, cursor, place=place)
