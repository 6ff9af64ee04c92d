"""One instance of a game: its agents' lives, its rounds, and its saved state."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import InfoKey, State
from a2c_ppo_acktr.envs.faults import checked_reward, not_five_values
from a2c_ppo_acktr.envs.infos import ABSENT, InfoTotals, mean_over_agents, step_numbers
from a2c_ppo_acktr.envs.instance.game_log import GameLog
from a2c_ppo_acktr.envs.instance.instance import Instance
from a2c_ppo_acktr.envs.instance.snapshot import Replay, Restored
from a2c_ppo_acktr.envs.observations import BadValue
from a2c_ppo_acktr.envs.pettingzoo.slots import AgentSlot, Outcome
from a2c_ppo_acktr.envs.pettingzoo.turns import BadAgent, play_move, takes_turns
from a2c_ppo_acktr.envs.single.base_stepper import Calls

_ByAgent = Mapping[Hashable, Any]


def stats_width(groups: int, infos: int) -> int:
    """Return the width of a world's row of statistics.

    It holds the length of a round that has just ended, or else 0; then each group's return,
    survivors and steps; then the round's infos.
    """
    return 1 + 3 * groups + infos


def begin_round(instance: Instance, seed: int) -> tuple[_ByAgent, _ByAgent]:
    """Reset the game, and return its observations and infos. In turns, nobody has looked yet."""
    result = instance.reset(seed)
    if takes_turns(instance.env):
        result = {}, getattr(instance.env, "infos", {})
    if not (isinstance(result, tuple) and len(result) == 2 and _all_by_agent(result)):
        raise BadValue(
            f"must return (observations, infos) from reset, each by agent, not {result!r:.80}"
        )
    if not len(getattr(instance.env, "agents", ())):
        raise BadValue("has no agents after reset. List those that are in play in its agents")
    return result


class World:
    """Steps one game. In a game of turns, a step of the world is one agent's move.

    Every round has a seed of its own, so that a replay needs only that and the actions.
    """

    def __init__(
        self,
        instance: Instance,
        groups: list[list[AgentSlot]],
        episode_stats: np.ndarray,
        seed: int,
        with_state: bool,
        info_keys: Sequence[InfoKey],
        step_info: Sequence[str],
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
        self._in_turns = takes_turns(env)
        move = instance.isolated(partial(play_move, env, self._known))
        self._play = move if self._in_turns else instance.step
        self._info_keys, self._step_info = info_keys, step_info
        self._totals = {slot: InfoTotals(info_keys) for slot in self.slots}
        self._sums_infos = self._totals[self.slots[0]].is_running
        self._ended: dict[AgentSlot, list[float]] = {}  # the infos of each agent's latest life

    def reset(self, round_number: int = 0) -> None:
        self._episode_stats[0] = 0
        for slot in self.slots:
            slot.outcome = None
            slot.live = True  # so that the record of a latecomer is wiped
        self._begin(round_number)

    def step(self) -> None:
        """Take the live agents' actions. If that ends the round, begin the next."""
        acting = [slot for slot in self.slots if slot.live]
        self._instance.log.actions += b"".join([slot.action.tobytes() for slot in acting])
        self.length += 1
        result = self._play({slot.agent: slot.decode_action() for slot in acting})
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
        self._episode_stats[0] = 0
        for slot in acting:
            slot.outcome = Outcome()
            slot.steps += 1
        movers = self._movers(staying)
        is_watched = staying or any(truncations.values())
        state = self._state() if self._with_state and is_watched else None
        survivors = set()
        for slot in self.slots:
            agent, outcome = slot.agent, slot.outcome
            try:
                slot.earn(checked_reward(rewards.get(agent, 0.0)))
                if not outcome or outcome.has_ended or (agent in staying and agent not in movers):
                    continue  # it has not acted yet, has left, or is waiting for its turn
                self._read_info(slot, outcome, infos.get(agent), is_last=agent not in staying)
                if truncations.get(agent) and not terminations.get(agent):
                    outcome.truncated = True
                    slot.show_final(observations.get(agent), state)
                    survivors.add(slot)
                else:  # one that just vanishes has died too
                    outcome.terminated = agent not in staying
            except BadValue as problem:
                raise BadAgent(agent, problem) from None
        if staying:
            self._show(movers, observations, infos, state)
        else:
            self._count_round(survivors)
            self._begin(self._round + 1)

    def save(self) -> State:
        return self._instance.save() | {
            "round": self._round,
            "length": self.length,
            "seats": [[s.live, s.score, s.steps, s.record.tobytes()] for s in self.slots],
            "outcomes": [slot.save_outcome() for slot in self.slots],
            "infos": [self._save_infos(slot) for slot in self.slots],
        }

    def restore(self, state: State, calls: Calls, on_step: Callable[[], None]) -> Restored:
        """Restore the round. ``on_step`` keeps a long replay from timing out."""
        if len(state["seats"]) != len(self.slots):
            return Restored(f"had {len(state['seats'])} possible agents, and now {len(self.slots)}")
        self._instance.prepare(state, calls, self._round_seed(0), is_later=state["round"] > 0)
        self.reset(state["round"])
        replay = Replay() if state["actions"] is None else self._replay(state, on_step)
        self._round, self.length = state["round"], state["length"]
        for slot, (live, score, steps, record) in zip(self.slots, state["seats"], strict=True):
            slot.live, slot.score, slot.steps = live, score, steps
            slot.record[:] = np.frombuffer(record, np.uint8)
        for slot, saved in zip(self.slots, state["outcomes"], strict=True):
            slot.load_outcome(saved)
        for slot, saved in zip(self.slots, state["infos"], strict=False):
            self._load_infos(slot, saved)
        return self._instance.restore(state, replay)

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
        if self._in_turns:
            observations, *_, infos = self._play({})
        for slot in self.slots:
            slot.score, slot.steps = 0.0, 0
            self._totals[slot].clear()
        self._ended.clear()
        state = self._state() if self._with_state else None
        self._show(self._movers(self._present()), observations, infos, state)

    def _round_seed(self, round_number: int) -> int:
        return derive_seed(self.seed, Stream.ENVIRONMENT, round_number)

    def _state(self) -> Any:
        return self._instance.isolated(self._env.state)()

    def _present(self) -> set[Hashable]:
        present = set(self._env.agents)
        if strangers := present - self._known:
            raise BadAgent(min(strangers, key=str), "has no place in possible_agents. Add it there")
        return present

    def _movers(self, in_play: set[Hashable]) -> set[Hashable]:
        """Return those of the agents in play that act next."""
        return {self._env.agent_selection} if self._in_turns and in_play else in_play

    def _read_info(self, slot: AgentSlot, outcome: Outcome, info: Any, is_last: bool) -> None:
        """Take in the info that came with the end of an agent's step."""
        if self._step_info:
            outcome.step_info = step_numbers(info, self._step_info)
        if self._sums_infos:
            self._totals[slot].add(info)
        if is_last:
            self._ended[slot] = self._totals[slot].values(info)

    def _show(self, movers: set[Hashable], views: _ByAgent, infos: _ByAgent, state: Any) -> None:
        """Write every slot's record."""
        if not movers:
            raise BadValue("ended its round before anybody had moved")
        for slot in self.slots:
            if slot.agent not in movers:
                slot.wait(round_is_new=not self.length)
            elif slot.agent not in views:
                raise BadAgent(slot.agent, "returned no observation, though it is in play")
            else:
                try:
                    slot.show(views[slot.agent], infos.get(slot.agent), state)
                except BadValue as problem:
                    raise BadAgent(slot.agent, problem) from None

    def _count_round(self, survivors: set[AgentSlot]) -> None:
        self._episode_stats[0] = self.length
        _, by_group, infos = np.split(self._episode_stats, [1, stats_width(len(self._groups), 0)])
        infos[:] = mean_over_agents(self._ended[s] for s in self.slots if s in self._ended)
        for figures, group in zip(by_group.reshape(-1, 3), self._groups, strict=True):
            scores = [slot.score for slot in group if slot.steps or slot.score]
            figures[:] = (
                math.fsum(scores) / max(len(scores), 1),
                len(survivors.intersection(group)),
                sum(slot.steps for slot in group),
            )

    def _replay(self, state: State, on_step: Callable[[], None]) -> Replay:
        actions = np.frombuffer(state["actions"], np.float32)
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
            (slot.live, slot.steps, slot.view(slot.record.tobytes()))
            == (live, steps, slot.view(record))
            for slot, (live, _, steps, record) in pairs
        )
        return Replay(same_view, all(slot.score == saved[1] for slot, saved in pairs))


def _all_by_agent(values: Iterable[Any]) -> bool:
    return all(isinstance(value, Mapping) for value in values)
