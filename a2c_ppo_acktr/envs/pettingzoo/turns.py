"""Plays one move of an AEC game, whose agents take turns."""

from collections.abc import Container, Hashable, Mapping
from typing import Any

from a2c_ppo_acktr.envs.casts import BadValue


class BadAgent(BadValue):
    """The game returned something unusable for one of its agents."""

    def __init__(self, agent: Hashable, problem: object) -> None:
        super().__init__(problem)
        self.agent = agent


def takes_turns(env: Any) -> bool:
    return hasattr(type(env), "agent_iter")


def play_move(
    env: Any, known: Container[Hashable], actions: Mapping[Hashable, Any]
) -> tuple[dict[Hashable, Any], ...]:
    """Make the selected agent's move, if there is one, and go on to the next agent that can move.

    Return what a parallel game's ``step`` does. Every agent may have a reward. The other entries
    are of the agents that were selected: those whose game has ended, and the next to move.
    """
    results: tuple[dict[Hashable, Any], ...] = {}, {}, {}, {}, {}
    observations, rewards, terminations, truncations, infos = results

    def step(action: Any) -> None:
        env.step(action)
        for agent, reward in env.rewards.items():
            if agent not in known:
                raise BadAgent(agent, "gave a reward, but has no such name in possible_agents")
            rewards[agent] = rewards[agent] + reward if agent in rewards else reward

    for action in actions.values():
        step(action)
    while len(in_play := env.agents):
        agent = env.agent_selection
        if agent not in in_play:
            raise BadAgent(agent, "set agent_selection to a name that is not among its agents")
        if agent in terminations:
            raise BadAgent(agent, "kept a finished agent. In step, call _was_dead_step(action)")
        terminations[agent], truncations[agent] = env.terminations[agent], env.truncations[agent]
        infos[agent] = env.infos.get(agent)
        if not terminations[agent]:
            observations[agent] = env.observe(agent)
        if not (terminations[agent] or truncations[agent]):
            break
        step(None)  # which takes it out of the game
    return results
