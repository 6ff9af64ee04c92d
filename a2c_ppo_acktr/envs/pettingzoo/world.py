"""One instance of a game: its agents' lives, its rounds, and its saved state."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import InfoKey, State
from a2c_ppo_acktr.envs.faults import checked_reward, not_five_values
from a2c_ppo_acktr.envs.infos import ABSENT, InfoTotals, mean_over_agents
from a2c_ppo_acktr.envs.instance.instance import Instance, Replay
from a2c_ppo_acktr.envs.observations import BadValue
from a2c_ppo_acktr.envs.pettingzoo.slots import AgentSlot
from a2c_ppo_acktr.envs.single.base_stepper import Calls
from a2c_ppo_acktr.envs.snapshot import GameLog
from a2c_ppo_acktr.transport.packet import HEADER

_ByAgent = Mapping[Hashable, Any]


class BadAgent(BadValue):
    """The game returned something unusable for one of its agents."""

    def __init__(self, agent: Hashable, problem: object) -> None:
        super().__init__(problem)
        self.agent = agent


def stats_width(groups: int, infos: int) -> int:
    """A finished round's length, or else 0; each group's return, survivors and steps; its infos."""
    return 1 + 3 * groups + infos


def begin_round(instance: Instance, seed: int) -> tuple[_ByAgent, _ByAgent]:
    result = instance.reset(seed)
    if not (isinstance(result, tuple) and len(result) == 2 and _all_by_agent(result)):
        raise BadValue(
            f"must return (observations, infos) from reset, each by agent, not {result!r:.80}"
        )
    if not len(getattr(instance.env, "agents", ())):
        raise BadValue("has no agents after reset. List those that are in play in its agents")
    return result


class World:
    """Every round has a seed of its own, so that a replay needs only that and the actions."""

    def __init__(
        self,
        instance: Instance,
        groups: list[list[AgentSlot]],
        episode_stats: np.ndarray,
        seed: int,
        with_state: bool,
        info_keys: Sequence[InfoKey],
    ) -> None:
        self._instance, self._groups, self._episode_stats = instance, groups, episode_stats
        self._env = env = instance.env
        self.seed, self._with_state = seed, with_state
        by_agent = {slot.agent: slot for group in groups for slot in group}
        if set(env.possible_agents) != set(by_agent):
            raise BadValue("has other possible_agents than its first instance had")
        self.slots = [by_agent[agent] for agent in env.possible_agents]
        self._known = set(by_agent)
        self._round = self.length = 0
        self._info_keys = info_keys
        self._totals = {slot: InfoTotals(info_keys) for slot in self.slots}
        self._sums_infos = self._totals[self.slots[0]].is_running
        self._ended: dict[AgentSlot, list[float]] = {}  # the infos of each agent's latest life

    def reset(self, round_number: int = 0) -> None:
        self._episode_stats[0] = 0
        for slot in self.slots:
            slot.reward, slot.terminated, slot.truncated = 0.0, False, False
            slot.live = True  # so that the record of a latecomer is wiped
        self._begin(round_number)

    def step(self) -> None:
        """Take the live agents' actions. If that ends the round, begin the next."""
        acting = [slot for slot in self.slots if slot.live]
        self._instance.log.actions += b"".join([slot.action.tobytes() for slot in acting])
        result = self._instance.step({slot.agent: slot.decode_action() for slot in acting})
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise not_five_values(result)
        if not _all_by_agent(result):
            raise BadValue("must return five dictionaries from step, each keyed by agent")
        observations, rewards, terminations, truncations, infos = result
        staying = {
            agent
            for agent in self._present()
            if not (terminations.get(agent) or truncations.get(agent))
        }
        self.length += 1
        self._episode_stats[0] = 0
        for slot in self.slots:
            slot.reward, slot.terminated, slot.truncated = 0.0, False, False
        for slot in acting:
            if slot.agent not in staying:  # one that just vanishes has died
                is_cut = truncations.get(slot.agent) and not terminations.get(slot.agent)
                slot.terminated, slot.truncated = not is_cut, bool(is_cut)
        is_watched = staying or any(slot.truncated for slot in acting)
        state = self._state() if self._with_state and is_watched else None
        for slot in acting:
            try:
                slot.reward = checked_reward(rewards.get(slot.agent, 0.0))
                if slot.truncated:
                    slot.show_final(observations.get(slot.agent), state)
            except BadValue as problem:
                raise BadAgent(slot.agent, problem) from None
            slot.score += slot.reward
            slot.steps += 1
            if self._sums_infos:
                self._totals[slot].add(infos.get(slot.agent))
            if slot.agent not in staying:
                self._ended[slot] = self._totals[slot].values(infos.get(slot.agent))
        if staying:
            self._show(staying, observations, infos, state, all_first=False)
        else:
            self._count_round()
            self._begin(self._round + 1)

    def save(self) -> State:
        return self._instance.save() | {
            "round": self._round,
            "length": self.length,
            "seats": [[s.live, s.score, s.steps, s.record.tobytes()] for s in self.slots],
            "infos": [self._save_infos(slot) for slot in self.slots],
        }

    def restore(self, state: State, calls: Calls, on_step: Callable[[], None]) -> str | None:
        """``on_step`` is told of each step of the replay, which may outlast the time-out."""
        if len(state["seats"]) != len(self.slots):
            return f"had {len(state['seats'])} possible agents, and now has {len(self.slots)}"
        self._instance.prepare(state, calls, self._round_seed(0), is_later=state["round"] > 0)
        self.reset(state["round"])
        replay = Replay() if state["actions"] is None else self._replay(state, on_step)
        if reason := self._instance.finish_restoring(state, replay):
            return reason
        self._round, self.length = state["round"], state["length"]
        for slot, (live, score, steps, record) in zip(self.slots, state["seats"], strict=True):
            slot.live, slot.score, slot.steps = live, score, steps
            slot.record[:] = np.frombuffer(record, np.uint8)
        for slot, saved in zip(self.slots, state.get("infos", ()), strict=False):
            self._load_infos(slot, saved)
        return None

    def _save_infos(self, slot: AgentSlot) -> State:
        ended = zip(self._info_keys, self._ended.get(slot, ()), strict=False)
        found = {key.name: value for key, value in ended if not math.isnan(value)}
        return {"totals": self._totals[slot].state_dict(), "ended": found}

    def _load_infos(self, slot: AgentSlot, saved: State) -> None:
        self._totals[slot].load_state_dict(saved["totals"])
        self._ended[slot] = [saved["ended"].get(key.name, ABSENT) for key in self._info_keys]

    def _begin(self, round_number: int) -> None:
        self._round, self.length, self._instance.log = round_number, 0, GameLog()
        observations, infos = begin_round(self._instance, self._round_seed(round_number))
        for slot in self.slots:
            slot.score, slot.steps = 0.0, 0
            self._totals[slot].clear()
        self._ended.clear()
        state = self._state() if self._with_state else None
        self._show(self._present(), observations, infos, state, all_first=True)

    def _round_seed(self, round_number: int) -> int:
        return derive_seed(self.seed, Stream.ENVIRONMENT, round_number)

    def _state(self) -> Any:
        return self._instance.isolated(self._env.state)()

    def _present(self) -> set[Hashable]:
        present = set(self._env.agents)
        if strangers := present - self._known:
            raise BadAgent(min(strangers, key=str), "has no place in possible_agents. Add it there")
        return present

    def _show(
        self, live: set[Hashable], views: _ByAgent, infos: _ByAgent, state: Any, all_first: bool
    ) -> None:
        for slot in self.slots:
            if slot.agent not in live:
                slot.vacate()
            elif slot.agent not in views:
                raise BadAgent(slot.agent, "returned no observation, though it is in play")
            else:
                first = all_first or not slot.live
                try:
                    slot.show(views[slot.agent], infos.get(slot.agent), state, first)
                except BadValue as problem:
                    raise BadAgent(slot.agent, problem) from None

    def _count_round(self) -> None:
        self._episode_stats[0] = self.length
        _, by_group, infos = np.split(self._episode_stats, [1, stats_width(len(self._groups), 0)])
        infos[:] = mean_over_agents(self._ended[s] for s in self.slots if s in self._ended)
        for figures, group in zip(by_group.reshape(-1, 3), self._groups, strict=True):
            scores = [slot.score for slot in group if slot.steps]
            figures[:] = (
                math.fsum(scores) / max(len(scores), 1),
                sum(slot.truncated for slot in group),
                sum(slot.steps for slot in group),
            )

    def _replay(self, state: State, on_step: Callable[[], None]) -> Replay:
        actions = np.frombuffer(bytes.fromhex(state["actions"]), np.float32)
        for step in range(state["length"]):
            self._instance.repeat_calls(step)
            for slot in self.slots:
                if slot.live:
                    if len(actions) < len(slot.action):
                        return Replay()
                    slot.action[:], actions = np.split(actions, [len(slot.action)])
                    if not slot.may_act():
                        return Replay()
            self.step()
            on_step()
            if self._round != state["round"]:
                return Replay()
        pairs = list(zip(self.slots, state["seats"], strict=True))
        same_view = all(
            (slot.live, slot.steps, slot.record[HEADER.size :].tobytes())
            == (live, steps, record[HEADER.size :])
            for slot, (live, _, steps, record) in pairs
        )
        return Replay(same_view, all(slot.score == saved[1] for slot, saved in pairs))


def _all_by_agent(values: Iterable[Any]) -> bool:
    return all(isinstance(value, Mapping) for value in values)
