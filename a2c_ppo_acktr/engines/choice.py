"""Picks the engine that runs a learner, and attaches it."""

from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.rewards import Transform
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.engines.compiled.sources import Untraceable
from a2c_ppo_acktr.engines.compiled.support import why_not_compiled, why_not_worth_compiling
from a2c_ppo_acktr.engines.cuda_graphs import use_graphs
from a2c_ppo_acktr.engines.fused.support import why_not_fused
from a2c_ppo_acktr.rollout.player import RolloutPlayer


def attach_engine(
    config: Config,
    player: RolloutPlayer,
    algorithm: Algorithm,
    rewards: list[Transform],
    only_check: bool = False,
) -> str:
    """Let ``config.engine`` stand in for some of these parts. Returns the engine that runs.

    ``only_check`` is for a learner that will never run, and so needs no compile.
    """
    passed_over = []
    for name in ("fused", "compiled", "torch") if config.engine == "auto" else (config.engine,):
        if name == "fused":
            reason = _try_fused(config, player, algorithm, rewards)
        elif name == "compiled":
            reason = _try_compiled(config, player, algorithm, rewards, only_check)
        else:
            reason = _use_torch(config, player, algorithm)
        if reason is None:
            break
        if config.engine != "auto":
            raise UsageError(
                f"--engine {name} cannot run this: {reason}. Use --engine auto; or, since a "
                "resumed run keeps its engine, name another."
            )
        passed_over.append(f"Not the {name} one: {reason}.")
    if passed_over:
        warn(" ".join([f"Using the {name} engine.", *passed_over]))
    return name


def _try_fused(
    config: Config, player: RolloutPlayer, algorithm: Algorithm, rewards: list[Transform]
) -> str | None:
    if reason := why_not_fused(config, algorithm.policy.spec, player.device):
        return reason
    from a2c_ppo_acktr.engines.fused import engine, proof  # numba takes a while to import

    if reason := proof.why_unproven(algorithm):
        return reason
    engine.attach_fused(config, player, algorithm, rewards)
    return None


def _try_compiled(
    config: Config,
    player: RolloutPlayer,
    algorithm: Algorithm,
    rewards: list[Transform],
    only_check: bool,
) -> str | None:
    if reason := why_not_compiled(config, player.device):
        return reason
    if config.engine == "auto" and (reason := why_not_worth_compiling(config, player.storage.spec)):
        return reason
    from a2c_ppo_acktr.engines.compiled.engine import attach_compiled  # it hooks into torch

    try:
        attach_compiled(config, player, algorithm, rewards, only_check)
    except Untraceable as error:
        return str(error)
    return None


def _use_torch(config: Config, player: RolloutPlayer, algorithm: Algorithm) -> str | None:
    _ = algorithm.optimiser  # now, since it may refuse the network
    if player.device.type == "cuda" and config.cuda_graphs:
        use_graphs(player, algorithm)
    return None
