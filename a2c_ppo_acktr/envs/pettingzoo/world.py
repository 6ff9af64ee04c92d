"""One instance of a game: its agents' lives, its rounds, and its saved state."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from a2c_ppo_acktr.config.schema import GLOBAL_STATE
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.faults import checked_reward, not_five_values
from a2c_ppo_acktr.envs.observations import BadValue, ObservationCodec
from a2c_ppo_acktr.envs.pettingzoo.factory import MASK, OWN_VIEW, GameRecipe, Team
from a2c_ppo_acktr.envs.snapshot import GameLog, finish_restoring, save_game
from a2c_ppo_acktr.transport.packet import HEADER, Packet

_ByAgent = Mapping[Hashable, Any]


class Bench:
    """What the seats of one group share: their rows of its packet, and the codecs."""

    def __init__(self, recipe: GameRecipe, team: Team, packet: Packet) -> None:
        self.recipe, self.team, self.packet = recipe, team, packet
        observations = ObservationCodec(team.spec.observation_space, recipe.critic_keys)
        self.write = observations.writer(packet.obs)
        self.write_final = observations.writer(packet.final_obs)
        self.actions = ActionCodec(team.spec.action_space, team.spec.actions.masked)
        self.bytes = packet.records.reshape(-1).data


class Seat:
    def __init__(self, agent: Hashable, bench: Bench, row: int) -> None:
        self.agent, self._bench, self._row = agent, bench, row
        self.record, self.action = bench.packet.records[row], bench.packet.actions[row]
        self.live = False
        self.score, self.steps = 0.0, 0
        self.reward, self.terminated, self.truncated = 0.0, False, False  # of the last step

    def decode_action(self) -> Any:
        return self._bench.actions.decode(self.action[None])[0]

    def may_act(self) -> bool:
        codec, mask = self._bench.actions, self._bench.packet.action_mask[self._row]
        return not codec.layout.masked or codec.allows(mask, self.action)

    def show(self, observation: Any, info: Any, state: Any, first: bool) -> None:
        """Write the record of an agent that acts next."""
        self._bench.write(self._row, self._joined(observation, state))
        self._write_mask(observation, info)
        self.live = True
        self._write_header(first)

    def show_final(self, observation: Any, state: Any) -> None:
        """A game may keep its last observations to itself; then the previous one stands in."""
        if observation is None:
            self._bench.packet.final_records[self._row] = self.record
        else:
            self._bench.write_final(self._row, self._joined(observation, state))

    def vacate(self) -> None:
        """Write the record of an agent that is out of the game."""
        if self.live:
            self.record[:] = 0
            self._bench.packet.action_mask[self._row] = True  # so that a softmax stays finite
            self.live = False
        self._write_header(first=False)

    def _joined(self, observation: Any, state: Any) -> Any:
        if not self._bench.recipe.critic_state:
            return observation
        is_dict = self._bench.team.is_dict and isinstance(observation, Mapping)
        return {**(observation if is_dict else {OWN_VIEW: observation}), GLOBAL_STATE: state}

    def _write_mask(self, observation: Any, info: Any) -> None:
        bench, layout = self._bench, self._bench.actions.layout
        source = observation if bench.team.observes_mask else info
        mask = source.get(MASK) if isinstance(source, Mapping) else None
        if layout.masked:
            flat = True if mask is None else bench.actions.flat_mask(mask)
            bench.packet.action_mask[self._row] = flat
        elif mask is not None and layout.choices and bench.recipe.use_masks:
            raise BadValue(
                "gave an action mask now, but none at its first reset. Give one there too"
            )

    def _write_header(self, first: bool) -> None:
        # Never ``game_over``: a round is reported for its world, not for each agent.
        HEADER.pack_into(
            self._bench.bytes, self._row * self._bench.packet.layout.size,
            self.score, self.steps, self.reward, self.terminated, self.truncated,
            False, first, self.live,
        )  # fmt: skip


class BadAgent(BadValue):
    """The game returned something unusable for one of its agents."""

    def __init__(self, agent: Hashable, problem: object) -> None:
        super().__init__(problem)
        self.agent = agent


def tally_width(groups: int) -> int:
    """A finished round's length, or else 0; then each group's return, survivors and steps."""
    return 1 + 3 * groups


def begin_round(env: Any, seed: int) -> tuple[_ByAgent, _ByAgent]:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and _all_by_agent(result)):
        raise BadValue(
            f"must return (observations, infos) from reset, each by agent, not {result!r:.80}"
        )
    if not len(getattr(env, "agents", ())):
        raise BadValue("has no agents after reset. List those that are in play in its agents")
    return result


class World:
    """Every round has a seed of its own, so that a replay needs only that and the actions."""

    def __init__(
        self, env: Any, teams: list[list[Seat]], tally: np.ndarray, seed: int, with_state: bool
    ) -> None:
        self._env, self._teams, self._tally = env, teams, tally
        self._seed, self._with_state = seed, with_state
        by_agent = {seat.agent: seat for team in teams for seat in team}
        if set(env.possible_agents) != set(by_agent):
            raise BadValue("has other possible_agents than its first instance had")
        self.seats = [by_agent[agent] for agent in env.possible_agents]
        self._known = set(by_agent)
        self._round = self._length = 0
        self._log = GameLog()

    def reset(self, round_number: int = 0) -> None:
        self._tally[0] = 0
        for seat in self.seats:
            seat.reward, seat.terminated, seat.truncated = 0.0, False, False
            seat.live = True  # so that the record of a latecomer is wiped
        self._begin(round_number)

    def step(self) -> None:
        """Take the live seats' actions. If that ends the round, begin the next."""
        acting = [seat for seat in self.seats if seat.live]
        self._log.actions += b"".join([seat.action.tobytes() for seat in acting])
        result = self._env.step({seat.agent: seat.decode_action() for seat in acting})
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
        self._length += 1
        self._tally[0] = 0
        for seat in self.seats:
            seat.reward, seat.terminated, seat.truncated = 0.0, False, False
        for seat in acting:
            if seat.agent not in staying:  # one that just vanishes has died
                is_cut = truncations.get(seat.agent) and not terminations.get(seat.agent)
                seat.terminated, seat.truncated = not is_cut, bool(is_cut)
        is_watched = staying or any(seat.truncated for seat in acting)
        state = self._env.state() if self._with_state and is_watched else None
        for seat in acting:
            try:
                seat.reward = checked_reward(rewards.get(seat.agent, 0.0))
                if seat.truncated:
                    seat.show_final(observations.get(seat.agent), state)
            except BadValue as problem:
                raise BadAgent(seat.agent, problem) from None
            seat.score += seat.reward
            seat.steps += 1
        if staying:
            self._show(staying, observations, infos, state, all_first=False)
        else:
            self._count_round()
            self._begin(self._round + 1)

    def save(self) -> State:
        return save_game(self._env, self._log) | {
            "round": self._round,
            "length": self._length,
            "seats": [[s.live, s.score, s.steps, s.record.tobytes()] for s in self.seats],
        }

    def restore(self, state: State, on_step: Callable[[], None]) -> str | None:
        """``on_step`` is told of each step of the replay, which may outlast the time-out."""
        if len(state["seats"]) != len(self.seats):
            return f"had {len(state['seats'])} possible agents, and now has {len(self.seats)}"
        self.reset(state["round"])
        repeated = state["actions"] is not None and self._replay(state, on_step)
        if obstacle := finish_restoring(self._env, state, repeated):
            return obstacle
        self._log.load(state)
        self._round, self._length = state["round"], state["length"]
        for seat, (live, score, steps, record) in zip(self.seats, state["seats"], strict=True):
            seat.live, seat.score, seat.steps = live, score, steps
            seat.record[:] = np.frombuffer(record, np.uint8)
        return None

    def _begin(self, round_number: int) -> None:
        self._round, self._length, self._log = round_number, 0, GameLog()
        seed = derive_seed(self._seed, Stream.ENVIRONMENT, round_number)
        observations, infos = begin_round(self._env, seed)
        for seat in self.seats:
            seat.score, seat.steps = 0.0, 0
        state = self._env.state() if self._with_state else None
        self._show(self._present(), observations, infos, state, all_first=True)

    def _present(self) -> set[Hashable]:
        present = set(self._env.agents)
        if strangers := present - self._known:
            raise BadAgent(min(strangers, key=str), "has no place in possible_agents. Add it there")
        return present

    def _show(
        self, live: set[Hashable], views: _ByAgent, infos: _ByAgent, state: Any, all_first: bool
    ) -> None:
        for seat in self.seats:
            if seat.agent not in live:
                seat.vacate()
            elif seat.agent not in views:
                raise BadAgent(seat.agent, "returned no observation, though it is in play")
            else:
                first = all_first or not seat.live
                try:
                    seat.show(views[seat.agent], infos.get(seat.agent), state, first)
                except BadValue as problem:
                    raise BadAgent(seat.agent, problem) from None

    def _count_round(self) -> None:
        self._tally[0] = self._length
        for figures, team in zip(self._tally[1:].reshape(-1, 3), self._teams, strict=True):
            scores = [seat.score for seat in team if seat.steps]
            figures[:] = (
                math.fsum(scores) / max(len(scores), 1),
                sum(seat.truncated for seat in team),
                sum(seat.steps for seat in team),
            )

    def _replay(self, state: State, on_step: Callable[[], None]) -> bool:
        actions = np.frombuffer(bytes.fromhex(state["actions"]), np.float32)
        for _ in range(state["length"]):
            for seat in self.seats:
                if seat.live:
                    if len(actions) < len(seat.action):
                        return False
                    seat.action[:], actions = np.split(actions, [len(seat.action)])
                    if not seat.may_act():
                        return False
            self.step()
            on_step()
            if self._round != state["round"]:
                return False
        return all(
            [seat.live, seat.score, seat.steps] == saved[:3]
            and seat.record[HEADER.size :].tobytes() == saved[3][HEADER.size :]
            for seat, saved in zip(self.seats, state["seats"], strict=True)
        )


def _all_by_agent(values: Iterable[Any]) -> bool:
    return all(isinstance(value, Mapping) for value in values)
