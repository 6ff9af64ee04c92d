"""PettingZoo games whose every step is known in advance."""

import itertools
import os
import time

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

GAMES = "tests.support.games"
TIC_TAC_TOE = "pettingzoo.classic.tictactoe.tictactoe:env"
ROUND = 6
# Each life: the time of its first observation, the time at which it ends, and how.
LIVES = {
    "fox_0": [(0, 6, "cut")],
    "hen_0": [(0, 3, "dies")],
    "fox_1": [(0, 2, "dies"), (4, 6, "cut")],
    "hen_1": [(1, 4, "cut")],
    "hen_2": [(2, 6, "both")],
}


class Farm(ParallelEnv):
    """Agent i sees ``[i, time, luck, its last action]``, and earns ``i + time / 8 + action / 64``.

    With ``masks``, the action ``(i + time) % 3`` is forbidden.
    """

    metadata = {"name": "farm", "render_modes": ["rgb_array"]}

    def __init__(self, lives=None, masks=None, fault=None, render_mode=None):
        self.lives, self.masks, self.fault = lives or LIVES, masks, fault
        self.render_mode = render_mode
        self.possible_agents = list(self.lives)

    def observation_space(self, agent):
        view = spaces.Box(-np.inf, np.inf, (4,))
        if self.masks == "observation":
            return spaces.Dict(observation=view, action_mask=spaces.MultiBinary(3))
        return view

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.generator = np.random.default_rng(seed)
        self.time, self.luck = 0, self.generator.random()
        self.agents = self._in_play()
        return self._views(self.agents, {}), self._infos()

    def step(self, actions):
        assert list(actions) == self.agents, f"{list(actions)} acted, not {self.agents}"
        if self.masks in ("info", "observation"):
            assert all(self._mask(agent)[action] for agent, action in actions.items())
        self.time, self.luck = self.time + 1, self.generator.random()
        self.agents = self._in_play()
        seen = list(dict.fromkeys([*actions, *self.agents]))
        endings = {a: how for a in seen for _, end, how in self.lives[a] if end == self.time}
        result = (
            self._views(seen, actions),
            {agent: self._reward(agent, actions.get(agent, 0)) for agent in seen},
            {agent: endings.get(agent) in ("dies", "both") for agent in seen},
            {agent: endings.get(agent) in ("cut", "both") for agent in seen},
            self._infos(),
        )
        return self._spoil(*result) if self.fault and self.time == 4 else result

    def state(self):
        return np.array([self.time, len(self.agents), self.luck], np.float32)

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((16, 24, 3), (40 * self.time, 255 * self.luck, 7), np.uint8)

    def _reward(self, agent, action):
        return self.possible_agents.index(agent) + self.time / 8 + action / 64

    def _in_play(self):
        return [
            a for a, lives in self.lives.items() if any(s <= self.time < e for s, e, _ in lives)
        ]

    def _mask(self, agent):
        return (np.arange(3) != (self.possible_agents.index(agent) + self.time) % 3).astype(np.int8)

    def _views(self, agents, actions):
        views = {}
        for agent in agents:
            index = self.possible_agents.index(agent)
            views[agent] = np.float32([index, self.time, self.luck, actions.get(agent, -1)])
            if self.masks == "observation":
                views[agent] = {"observation": views[agent], "action_mask": self._mask(agent)}
        return views

    def _infos(self):
        is_masked = self.masks == "info" or (self.masks == "late" and self.time)
        return {a: {"action_mask": self._mask(a)} if is_masked else {} for a in self.agents}

    def _spoil(self, views, rewards, terminations, truncations, infos):
        match self.fault:
            case "raise":
                raise ZeroDivisionError("the gate is open")
            case "exit":
                os._exit(7)
            case "hang":
                time.sleep(1000)
            case "nan-obs":
                views["hen_2"][2] = np.nan
            case "nan-final":
                views["hen_1"][2] = np.nan
            case "nan-reward":
                rewards["hen_2"] = np.nan
            case "shape":
                views["fox_1"] = np.zeros(2)
            case "unseen":
                del views["fox_1"]
            case "no-final":
                del views["hen_1"]
            case "vanish":
                del views["hen_1"], rewards["hen_1"], terminations["hen_1"], truncations["hen_1"]
            case "stranger":
                self.agents.append("wolf")
            case "no-way":
                infos["hen_2"]["action_mask"][:] = 0
            case "lists":
                rewards = list(rewards.values())
            case "old":
                return views, rewards, terminations, infos
        return views, rewards, terminations, truncations, infos


class Duel(Farm):
    """Each side earns its own action, so the one that plays 2 more often wins."""

    def __init__(self, render_mode=None):
        lives = {name: [(0, ROUND, "cut")] for name in ("red_0", "red_1", "blue_0", "blue_1")}
        super().__init__(lives, render_mode=render_mode)

    def _reward(self, agent, action):
        return float(action)


class Motley(Farm):
    """Agents whose names end in 1 have other spaces than their namesakes."""

    def action_space(self, agent):
        return spaces.Box(0, 1, (2,)) if agent.endswith("1") else spaces.Discrete(3)

    def _reward(self, agent, action):
        assert agent not in self.acting or self.action_space(agent).contains(action)
        return float(np.sum(action))

    def step(self, actions):
        self.acting = list(actions)
        return super().step(actions)

    def _views(self, agents, actions):
        return super()._views(agents, {agent: np.sum(a) for agent, a in actions.items()})


class Stateless(Farm):
    state = ParallelEnv.state


class Seasons(Farm):
    """Counts its rounds, which no replay of one round brings back."""

    def __init__(self, hidden=False):
        super().__init__()
        self.calendar = itertools.count(1) if hidden else None
        self.rounds = 0

    def reset(self, seed=None, options=None):
        self.rounds = next(self.calendar) if self.calendar else self.rounds + 1
        return super().reset(seed)

    def _reward(self, agent, action):
        return float(self.rounds)


class Doubled(BaseParallelWrapper):
    def step(self, actions):
        views, rewards, *others = self.env.step(actions)
        return views, {agent: 2 * reward for agent, reward in rewards.items()}, *others


class Cards(AECEnv):
    """Six moves: cat gets an extra turn, ann's second is skipped, and bob is out after move 5.

    Move m pays the mover m, and each other player 1/2. Player i sees ``[i, moves made]``.
    """

    metadata = {"name": "cards"}
    ORDER = ("ann", "bob", "cat", "cat", "bob", "ann")

    def __init__(self, fault=None):
        self.possible_agents, self.fault = ["ann", "bob", "cat"], fault
        self.spaces = spaces.Box(0, 6, (2,)), spaces.Discrete(3)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def observe(self, agent):
        return np.float32([self.possible_agents.index(agent), self.moves])

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.agent_selection = list(self.possible_agents), 0, "ann"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self._tell()

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return None if self.fault == "stays" else self._was_dead_step(action)
        assert self.infos[mover]["action_mask"][action]
        self.moves += 1
        self._cumulative_rewards[mover] = 0
        self.rewards = {a: self.moves if a == mover else 0.5 for a in self.agents}
        self._accumulate_rewards()
        self.terminations[mover] = self.moves == 5
        self.truncations = dict.fromkeys(self.agents, self.moves == 6)
        self.agent_selection = self.ORDER[self.moves % 6]
        self._deads_step_first()
        self._tell()
        if self.moves == 4 and self.fault == "stuck":
            self.infos["bob"]["action_mask"][:] = 0
        if self.moves == 4 and self.fault == "stranger":
            self.agent_selection = "dan"
        if self.moves == 4 and self.fault == "bribe":
            self.rewards["dan"] = 1

    def _tell(self):
        mask = (np.arange(3) != self.moves % 3).astype(np.int8)
        self.infos = {a: {"action_mask": mask.copy(), "moves": self.moves} for a in self.agents}
