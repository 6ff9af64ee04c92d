"""Picks the engine that runs a learner, and attaches it."""

from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.rewards import ReturnScaling, Transform
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.engines.cuda_graphs import use_graphs
from a2c_ppo_acktr.engines.fused.support import why_not_fused
from a2c_ppo_acktr.rollout.player import RolloutPlayer


def attach_engine(
    config: Config, player: RolloutPlayer, algorithm: Algorithm, rewards: list[Transform]
) -> str:
    """Let ``config.engine`` stand in for some of these parts. Returns the engine that runs."""
    spec, device = algorithm.policy.spec, player.device
    reason = why_not_fused(config, spec, device)
    if reason and config.engine == "fused":
        raise UsageError(f"--engine fused cannot run this: {reason}. Use --engine auto.")
    if reason and config.engine == "auto":
        warn(f"Using the torch engine, not the fused one: {reason}.")
    if not reason and config.engine != "torch":
        _attach_fused(config, player, algorithm, rewards)
        return "fused"
    _ = algorithm.optimiser  # now, since it may refuse the network
    if device.type == "cuda" and config.cuda_graphs and not spec.sparse_live:
        use_graphs(player, algorithm)
    return "torch"


def _attach_fused(
    config: Config, player: RolloutPlayer, algorithm: Algorithm, rewards: list[Transform]
) -> None:
    from a2c_ppo_acktr.engines.fused import engine  # numba takes a while to import

    engine.announce_compilation()
    player.actor = actor = engine.FusedActor(algorithm.policy, player.storage)
    engine.FusedUpdate(algorithm, actor, second_thread=config.num_workers != 0)
    rewards[:] = [
        engine.FusedReturnScaling(actor, config.gamma) if type(each) is ReturnScaling else each
        for each in rewards
    ]
