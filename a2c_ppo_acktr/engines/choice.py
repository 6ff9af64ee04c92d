"""Picks the engine that runs a learner, and attaches it."""

from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.engines.cuda_graphs import use_graphs
from a2c_ppo_acktr.rollout.player import RolloutPlayer


def attach_engine(config: Config, player: RolloutPlayer, algorithm: Algorithm) -> str:
    """Return the name of the engine that runs."""
    _ = algorithm.optimiser  # now, since it may refuse the network
    if player.device.type == "cuda" and config.cuda_graphs:
        use_graphs(player, algorithm)
    return "torch"
