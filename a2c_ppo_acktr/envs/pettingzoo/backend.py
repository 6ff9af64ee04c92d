"""Checks a PettingZoo game on one throw-away instance, and offers pools of it."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from a2c_ppo_acktr.config import Config
from a2c_ppo_acktr.contracts import EnvBatch, EnvSource
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.pool import Staffing
from a2c_ppo_acktr.envs.probe import noticing_global_randomness, typical_seconds
from a2c_ppo_acktr.envs.stepper import blame
from a2c_ppo_acktr.envs.watchdog import Cursor, Watchdog
from a2c_ppo_acktr.envs.zoo.pool import WorldPool
from a2c_ppo_acktr.envs.zoo.recipe import GameRecipe, find_game
from a2c_ppo_acktr.envs.zoo.roster import find_teams
from a2c_ppo_acktr.envs.zoo.stepper import Worlds, WorldStepper
from a2c_ppo_acktr.envs.zoo.world import begin_round, tally_width
from a2c_ppo_acktr.errors import UsageError
from a2c_ppo_acktr.machine import usable_cores


def find_zoo(config: Config) -> EnvSource:
    recipe, cursor, timeout = find_game(config), Cursor(), config.env_timeout
    staffing = Staffing.exactly(config.num_workers or 0)
    with (
        closing(recipe.make_or_explain()) as env,
        closing(Watchdog(cursor, timeout, recipe.name, Worlds.noun)),
        noticing_global_randomness(recipe.name),
    ):
        work = _describe(recipe, env, config.num_processes, cursor)
        if config.num_workers is None and work.count > 1:
            seconds = typical_seconds(_random_steps(work, env, cursor))
            staffing = Staffing.automatic(work.count, seconds, usable_cores())

    def open_pool(seed: int, lanes: int) -> EnvBatch:
        return WorldPool(work, seed=seed, staffing=staffing, lanes=lanes, timeout=timeout)

    return EnvSource(recipe.name, work.groups, open_pool)


def _describe(recipe: GameRecipe, env: Any, count: int, cursor: Cursor) -> Worlds:
    try:
        cursor.enter(0)
        teams = find_teams(recipe, env, begin_round(env, 0)[1], count)
    except UsageError:
        raise
    except Exception as error:
        raise blame(error, recipe.name, 0, noun=Worlds.noun) from None
    finally:
        cursor.leave()
    groups = {name: team.spec for name, team in teams.items()}
    return Worlds(recipe, groups, count, tally_width(len(teams)), teams=teams)


def _random_steps(work: Worlds, env: Any, cursor: Cursor) -> Iterator[float]:
    """Step one world, and yield each step's seconds."""
    desk = work.desk(1, bytearray(work.bytes_needed(1)))
    stepper = WorldStepper(work, desk, range(1), 0, cursor, [env])
    codecs = {n: ActionCodec(s.action_space, s.actions.masked) for n, s in work.groups.items()}
    generator = np.random.default_rng(0)
    stepper.reset()
    while True:
        for name, packet in desk.packets.items():
            packet.actions[:] = [codecs[name].random_row(generator, m) for m in packet.action_mask]
        start = time.perf_counter()
        stepper.step()
        yield time.perf_counter() - start
