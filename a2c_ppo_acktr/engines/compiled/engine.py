"""Puts compiled stand-ins in place of a learner's acting and minibatch steps."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.gail.reward import Gail
from a2c_ppo_acktr.algo.rewards import ReturnScaling, Transform
from a2c_ppo_acktr.config.fields import resolved
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.engines.compiled import cache
from a2c_ppo_acktr.engines.compiled.padding import PaddedStep, repeating
from a2c_ppo_acktr.engines.compiled.scan import scanning
from a2c_ppo_acktr.engines.compiled.sources import Untraceable
from a2c_ppo_acktr.engines.compiled.stand_in import StandIn
from a2c_ppo_acktr.engines.compiled.support import compiles_bookkeeping, compiles_steps
from a2c_ppo_acktr.engines.compiled.tape import Tape
from a2c_ppo_acktr.engines.compiled.tracing import Subject, undone
from a2c_ppo_acktr.policy.actor_critic import torch_threads
from a2c_ppo_acktr.rollout.multi_agent import SubsetPlayer
from a2c_ppo_acktr.rollout.player import RolloutPlayer, TorchActor
from a2c_ppo_acktr.rollout.samplers import sequence_minibatches

_Replacements = list[tuple[Any, str, Callable[..., Any]]]


def attach_compiled(
    config: Config,
    player: RolloutPlayer,
    algorithm: Algorithm,
    rewards: Sequence[Transform],
    only_check: bool,
) -> None:
    """Raises ``Untraceable``, with nothing changed, if any part cannot be compiled."""
    _ = algorithm.optimiser  # now, or the first step would be seen to change the algorithm
    tapes: dict[str, Tape] = {}
    with torch_threads(resolved(config.num_threads)):
        replacements = _acting(player, resolved(config.num_lanes), tapes)
        if compiles_steps(config):
            replacements += _stepping(algorithm, tapes)
        if compiles_bookkeeping(config) and not player.storage.spec.sparse_live:
            replacements += _valuing(algorithm, tapes)
            replacements += [
                (each, "apply", _if_traceable("reward scaling", each, each.apply, tapes))
                for each in rewards
                if type(each) is ReturnScaling
            ]
        for each in rewards:
            replacements += _discriminating(each, tapes) if isinstance(each, Gail) else []
        if not only_check:
            cache.load(tapes)
    for owner, name, stand_in in replacements:
        setattr(owner, name, stand_in)


def _acting(player: RolloutPlayer, lanes: int, tapes: dict[str, Tape]) -> _Replacements:
    acting = player.everyone if isinstance(player, SubsetPlayer) else player
    actor, storage = acting.actor, acting.storage
    assert isinstance(actor, TorchActor)
    choose = StandIn("acting", Subject(actor.choose, actor, apart=[storage.memory]))
    if not storage.spec.sparse_live:
        _rehearse(choose, tapes, torch.arange(storage.slots // lanes))
        return [(actor, "choose", choose), (player, "begin", _checking(choose, player.begin))]
    most = min(storage.slots, storage.rows_at_once)

    def padded(rows: Tensor) -> Tensor:  # a repeated row stores the same action twice
        return choose(rows[repeating(len(rows), most)])[: len(rows)]

    _rehearse(choose, tapes, torch.arange(most))
    return [(actor, "choose", padded), (player, "begin", _checking(choose, player.begin))]


def _stepping(algorithm: Algorithm, tapes: dict[str, Tape]) -> _Replacements:
    storage, config, eager = algorithm.storage, algorithm.config, algorithm.step
    subject = Subject(eager, algorithm, setting=partial(scanning, algorithm.policy))
    step = StandIn("the update step", subject)
    length, count = config.chunk_length or 1, algorithm.minibatches(config)
    largest = next(
        sequence_minibatches(
            storage.steps, storage.slots, length, count, torch.Generator(), storage.device
        )
    )
    with ExitStack() as stack:
        with suppress(Exception):  # a schedule may set what the loss reads
            stack.enter_context(undone(algorithm, partial(algorithm.schedule, 0.0)))
        _rehearse(step, tapes, *largest)
    call = PaddedStep(step, eager, largest[0].shape[1]) if storage.spec.sparse_live else step
    epoch = algorithm.epoch
    is_ours = all(
        getattr(getattr(algorithm, name), "__func__", None) is getattr(Algorithm, name)
        for name in ("epoch", "minibatch_indices")
    )
    is_checked = False

    def checked_step(sequences: Tensor, real: Tensor) -> Any:
        if not is_checked:
            step.check()
        return call(sequences, real)

    def checked_epoch(*args: Any, **kwargs: Any) -> Any:
        """Between the steps of our own epoch nothing else runs, so one check serves them all."""
        nonlocal is_checked
        step.check()
        is_checked = is_ours
        try:
            return epoch(*args, **kwargs)
        finally:
            is_checked = False

    return [(algorithm, "step", checked_step), (algorithm, "epoch", checked_epoch)]


def _valuing(algorithm: Algorithm, tapes: dict[str, Tape]) -> _Replacements:
    eager, storage = algorithm.estimate_advantages, algorithm.storage
    compiled = _if_traceable("valuing", algorithm, eager, tapes)

    def estimate_advantages(*args: Any, **kwargs: Any) -> Any:
        """The number of final observations varies, and few short rollouts have any."""
        is_usual = not (any(args) or any(kwargs.values()) or storage.final_records())
        return compiled() if is_usual else eager(*args, **kwargs)

    return [(algorithm, "estimate_advantages", estimate_advantages)]


def _if_traceable(
    name: str, owner: Any, function: Callable[[], Any], tapes: dict[str, Tape]
) -> Callable[[], Any]:
    """For a small part, which is no reason to give up the rest."""
    stand_in = StandIn(name, Subject(function, owner))
    try:
        _rehearse(stand_in, tapes)
    except Untraceable:
        return function
    return _checking(stand_in, stand_in)


def _discriminating(gail: Gail, tapes: dict[str, Tape]) -> _Replacements:
    learn = StandIn("the discriminator's step", Subject(gail.learn, gail))
    _rehearse(learn, tapes)
    return [(gail, "learn", learn), (gail, "apply", _checking(learn, gail.apply))]


def _checking(stand_in: StandIn, function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any) -> Any:
        stand_in.check()
        return function(*args)

    return checked


def _rehearse(stand_in: StandIn, tapes: dict[str, Tape], *arguments: Tensor) -> None:
    """Other errors may come of the empty rollout. If not, the first real call raises them."""
    try:
        tapes[stand_in.name] = stand_in.rehearse(*arguments)
    except Untraceable:
        raise
    except Exception:
        return
