"""Steps the worlds that one process owns, one after another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.core.types import InfoKey, State
from a2c_ppo_acktr.envs.faults import Heartbeat, env_error
from a2c_ppo_acktr.envs.instance.instance import Instance
from a2c_ppo_acktr.envs.instance.snapshot import Restored
from a2c_ppo_acktr.envs.observations import find_non_finite
from a2c_ppo_acktr.envs.pettingzoo.factory import AgentGroup, GameFactory
from a2c_ppo_acktr.envs.pettingzoo.slots import AgentSlot, GroupWriter
from a2c_ppo_acktr.envs.pettingzoo.turns import BadAgent
from a2c_ppo_acktr.envs.pettingzoo.world import World
from a2c_ppo_acktr.envs.pool.shard import LaneBuffers, PoolSpec
from a2c_ppo_acktr.envs.single.base_stepper import BaseStepper, Calls


class WorldStepper(BaseStepper):
    noun = "World"

    def __init__(
        self,
        work: "Worlds",
        buffers: LaneBuffers,
        owned: range,
        seed: int,
        heartbeat: Heartbeat,
        instances: list[Instance] | None = None,
        place: str = "",
    ) -> None:
        super().__init__(work.factory, owned, seed, heartbeat, instances, place)
        self._writers = [
            GroupWriter(work.factory, work.agent_groups[n], p) for n, p in buffers.packets.items()
        ]
        self._episode_stats, self._with_state = buffers.episode_stats, work.factory.critic_state
        self._info_keys = work.info_keys
        self._step_info = next(iter(work.groups.values())).step_info
        self._worlds: dict[int, World] = {}

    def reset(self) -> None:
        self._for_each(World.reset)

    def step(self) -> None:
        self._for_each(World.step)

    def render(self) -> Any:
        with self._guarded():
            return self._envs[0].render()

    def _for_each(self, method: Callable[[World], None]) -> None:
        with self._guarded():
            for row, number in enumerate(self._slots):
                self._heartbeat.enter(number)
                method(self._world(row))
            for writer in self._writers:
                self._check_finite(writer.packet.obs, writer.group)
                if writer.packet.truncated.any():
                    self._check_finite(writer.packet.final_obs, writer.group)

    def _world(self, row: int) -> World:
        if row not in self._worlds:
            groups = [
                [
                    AgentSlot(agent, writer, row * len(writer.group.agents) + index)
                    for index, agent in enumerate(writer.group.agents)
                ]
                for writer in self._writers
            ]
            self._worlds[row] = World(
                self._instances[row],
                groups,
                self._episode_stats[row],
                self._seeds[row],
                self._with_state,
                self._info_keys,
                self._step_info,
            )
        return self._worlds[row]

    def _check_finite(self, arrays: dict[str, np.ndarray], group: AgentGroup) -> None:
        if found := find_non_finite(arrays):
            row, index = divmod(found[0], len(group.agents))
            self._heartbeat.enter(self._slots[row])
            raise BadAgent(group.agents[index], found[1])

    def _steps_played(self, row: int) -> int:
        return self._world(row).length

    def _save_game(self, row: int) -> State:
        return self._world(row).save()

    def _restore_slot(self, row: int, state: State, calls: Calls) -> Restored:
        def on_step() -> None:
            self._heartbeat.leave()
            self._heartbeat.enter(self._slots[row])

        self._world(row).seed = self._seeds[row]
        return self._world(row).restore(state, calls, on_step)

    def _env_error(self, error: BaseException) -> EnvError:
        if not isinstance(error, BadAgent):
            return super()._env_error(error)
        number = self._heartbeat.slot or self._slots.start
        moves = self._world(number - self._slots.start).length
        when = f"after move {moves}" if moves else "at the start"
        place = f"{self._place}, for the agent {error.agent!r}, {when} of its round,"
        return env_error(error, self._factory.name, number, place, self.noun)


@dataclass(frozen=True)
class Worlds(PoolSpec):
    factory: GameFactory
    agent_groups: dict[str, AgentGroup] = field(kw_only=True)
    info_keys: tuple[InfoKey, ...] = ()
    noun: ClassVar[str] = WorldStepper.noun

    def stepper(
        self, buffers: LaneBuffers, owned: range, seed: int, heartbeat: Heartbeat, place: str
    ) -> WorldStepper:
        return WorldStepper(self, buffers, owned, seed, heartbeat, place=place)
