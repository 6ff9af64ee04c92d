"""Builds a PettingZoo game, and sorts its agents into groups."""

import dataclasses
import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from a2c_ppo_acktr.config.sections import GLOBAL_STATE
from a2c_ppo_acktr.config.views import EnvConfig
from a2c_ppo_acktr.core.errors import UsageError, missing_extra, warn
from a2c_ppo_acktr.core.plugins import load_reference
from a2c_ppo_acktr.core.types import MAIN_GROUP, GroupSpec
from a2c_ppo_acktr.envs.pettingzoo.turns import takes_turns
from a2c_ppo_acktr.envs.single.factory import EnvFactory, numbering, wrapper_label
from a2c_ppo_acktr.envs.single.probe import describe

_IN_THE_EXTRA = ("pettingzoo", "mpe2")
_NEEDED = ("possible_agents", "observation_space", "action_space", "reset", "step", "close")
MASK = "action_mask"  # a key of an agent's observation, or of its info
OWN_VIEW = "observation"  # beside the global state, the key of an observation that is no Dict


@dataclass(frozen=True)
class GameFactory(EnvFactory):
    critic_state: bool = False

    def make(self, number: int = 0, /, **extra_kwargs: Any) -> Any:
        env = _checked_game(self.entry_point(**self.keywords(number) | extra_kwargs), self.name)
        for wrapper in self.wrappers:
            env = _checked_game(wrapper(env), wrapper_label(wrapper))
        return env


def make_game_factory(config: EnvConfig) -> GameFactory:
    name = config.env_name
    module, _, entry_point = name.partition(":")
    if not entry_point:
        raise UsageError(
            "--env-backend pettingzoo needs --env-name module:factory, such as "
            f"mpe2.simple_spread_v4:parallel_env, not {name!r}."
        )
    if (package := module.partition(".")[0]) in _IN_THE_EXTRA and not find_spec(package):
        raise missing_extra(name, "pettingzoo")
    return GameFactory(
        str(name),
        load_reference(name, "--env-name"),
        config.env_kwargs,
        tuple(load_reference(reference, "--wrapper") for reference in config.wrapper),
        config.reading,
        config.action_masks,
        critic_state=config.critic_state,
        **numbering(config),
    )


def _checked_game(env: Any, name: str) -> Any:
    if isinstance(env, type):
        raise UsageError(f"{name} returned the class {env.__name__}. Return an instance of it.")
    if missing := [attribute for attribute in _NEEDED if not hasattr(env, attribute)]:
        hint = ""
        if hasattr(env, "step") and not callable(getattr(env, "action_space", len)):
            hint = " For a single agent, leave out --env-backend pettingzoo."
        raise UsageError(
            f"{name} returned {env!r:.80}, which is not a PettingZoo environment with "
            f"a fixed list of agents: it has no {', '.join(missing)}.{hint}"
        )
    return env


class AgentGroup(NamedTuple):
    """One group. Agent ``i`` of world ``w`` has the slot ``w * len(agents) + i``."""

    agents: list[Hashable]
    spec: GroupSpec
    is_dict: bool  # whether the game's own observation space is a Dict
    observes_mask: bool


def make_groups(
    factory: GameFactory, env: Any, infos: Mapping[Hashable, Any], config: EnvConfig
) -> dict[str, AgentGroup]:
    """Describe the game's groups. ``env`` has just been reset, and has returned ``infos``."""
    state = _state_space(env, factory.name) if factory.critic_state else None
    # Agents that join late have shown no info yet, so one mask speaks for the whole game.
    masks_in_infos = any(isinstance(info, Mapping) and MASK in info for info in infos.values())
    groups = {}
    needs_sides = bool(config.opponent_pool) or "all" in config.share_policy
    for name, agents in _groups(env, factory.name, needs_sides):
        if name in groups:
            raise UsageError(
                f"{factory.name} has two groups that would both be called {name!r}. "
                "Rename the agents, with --wrapper module:Class if need be."
            )
        view, actions = _spaces(env, agents[0])
        is_dict = isinstance(view, spaces.Dict)
        observes_mask = is_dict and MASK in view.spaces
        if state is not None:
            entries = dict(view.spaces) if is_dict else {OWN_VIEW: view}
            if GLOBAL_STATE in entries:
                raise UsageError(
                    f"--critic-state: the observations of {factory.name} already have the key "
                    f"{GLOBAL_STATE!r}. Use --critic-keys {GLOBAL_STATE} instead."
                )
            view = spaces.Dict([*entries.items(), (GLOBAL_STATE, state)])
        spec = describe(
            factory,
            view,
            actions,
            config.num_processes * len(agents),
            observes_mask or masks_in_infos,
        )
        step_info = tuple(dict.fromkeys(config.step_info))
        spec = dataclasses.replace(spec, sparse_live=True, may_wait=True, step_info=step_info)
        groups[name] = AgentGroup(agents, spec, is_dict, observes_mask)
    return groups


def _groups(env: Any, env_name: str, needs_sides: bool) -> Iterator[tuple[str, list[Hashable]]]:
    """Yield each group's name and agents. Agents go by name without the number, then by spaces.

    Each agent is a group of its own in a game of turns, and in self-play of a single team.
    """
    everyone = list(env.possible_agents)
    if not everyone or len(set(everyone)) < len(everyone):
        raise UsageError(
            f"{env_name} must list each agent once in possible_agents, not {everyone!r:.80}."
        )
    families: dict[str, list[list[Hashable]]] = {}
    for agent in everyone:
        kinds = families.setdefault(re.sub(r"_?\d+$", "", _word(agent)) or MAIN_GROUP, [])
        alike = next((k for k in kinds if _spaces(env, k[0]) == _spaces(env, agent)), None)
        if alike:
            alike.append(agent)
        else:
            kinds.append([agent])
    if takes_turns(env) or (needs_sides and len(families) == 1):
        yield from ((_word(agent), [agent]) for agent in everyone)
        return
    for name, kinds in families.items():
        names = [name]
        if len(kinds) > 1:
            names = [_word(agents[0]) for agents in kinds]
            warn(f"The spaces of the agents called {name} differ, so their groups are {names}.")
        yield from zip(names, kinds, strict=True)


def _word(agent: Hashable) -> str:
    """Return an agent's name in a form that fits in flags and in column names."""
    return re.sub(r"\W+", "_", str(agent)).strip("_")


def _spaces(env: Any, agent: Hashable) -> tuple[Any, Any]:
    return env.observation_space(agent), env.action_space(agent)


def _state_space(env: Any, env_name: str) -> spaces.Space[Any]:
    try:
        state = getattr(env, "state", lambda: None)()
    except NotImplementedError:
        state = None
    if state is None:
        raise UsageError(f"--critic-state needs a state() method, and {env_name} has none.")
    declared = getattr(env, "state_space", None)
    if isinstance(declared, spaces.Space):
        return declared
    if isinstance(state, Mapping):
        raise UsageError(f"--critic-state: {env_name} must describe its state() in state_space.")
    return spaces.Box(-np.inf, np.inf, np.shape(state), np.float32)
