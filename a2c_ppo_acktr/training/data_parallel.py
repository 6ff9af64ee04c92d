"""Data-parallel training. Rank 0 keeps the run folder, and tells the others what to do next."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
from torch.utils._pytree import tree_map_only

from a2c_ppo_acktr.config.schema import Config, for_one_of
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import RolloutStats, State, UpdateResult
from a2c_ppo_acktr.runs.stopping import StopRequest
from a2c_ppo_acktr.training.build import assemble
from a2c_ppo_acktr.training.plan import RunPlan, pick_device, plan
from a2c_ppo_acktr.training.trainer import Trainer

_OPEN, _REFUSE, _LEAVE = "open", "refuse", "leave"

_T = TypeVar("_T")
Opener = Callable[[RunPlan, ExitStack], Trainer]


class RankTrainer(Trainer):
    """Every rank calls each of these methods at the same time."""

    def start(self) -> None:
        self._take_first_weights()  # two kinds of processor may round the first ones differently
        super().start()

    def state_dict(self) -> State:
        own = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), super().state_dict())
        first, *others = distributed.gather(own)
        return dict(first, other_ranks=others)

    def load_state_dict(self, state: State) -> str | None:
        self._take_first_weights()
        reason = super().load_state_dict([state, *state["other_ranks"]][distributed.rank()])
        return next(filter(None, distributed.gather(reason)), None)

    def _collect(self) -> RolloutStats:
        pooled = RolloutStats()
        for stats in distributed.gather(super()._collect()):
            pooled.add(stats)
        return pooled

    def _take_first_weights(self) -> None:
        for learner in self.learners.values():
            own = {name: each.cpu() for name, each in learner.policy.state_dict().items()}
            learner.policy.load_state_dict(distributed.broadcast(own))


class _LeadTrainer(RankTrainer):
    """Rank 0's: the other ranks follow each call."""

    def start(self) -> None:
        self._order(super().start)

    def update(self) -> UpdateResult:
        return self._order(super().update)

    def restart_episodes(self) -> None:
        self._order(super().restart_episodes)

    def state_dict(self) -> State:
        return self._order(super().state_dict)

    def load_state_dict(self, state: State) -> str | None:
        return self._order(super().load_state_dict, state)

    @staticmethod
    def _order(method: Callable[..., Any], *arguments: Any) -> Any:
        distributed.broadcast((method.__name__, arguments))
        return method(*arguments)


def lead_or_follow(lead: Callable[[Opener], _T]) -> _T:
    """Rank 0 runs ``lead``, and every rank gets its result, or its refusal to start."""
    if distributed.rank():
        return cast(_T, _follow())
    has_opened = False

    def open_everywhere(planned: RunPlan, stack: ExitStack) -> Trainer:
        nonlocal has_opened
        has_opened = True
        distributed.broadcast((_OPEN, (planned.config,)))
        return assemble(planned, stack, _LeadTrainer)

    try:
        result = lead(open_everywhere)
    except UsageError as refusal:
        if not has_opened:  # later the others may be busy, and not listening
            distributed.broadcast((_REFUSE, (str(refusal),)))
        raise
    distributed.broadcast((_LEAVE, (result,)))
    return result


def _follow() -> Any:
    # A signal is rank 0's to act on: it needs this rank for its last checkpoint.
    with StopRequest(quiet=True), ExitStack() as stack:
        while True:
            order, arguments = distributed.broadcast(None)
            if order == _LEAVE:
                return arguments[0]
            if order == _REFUSE:
                raise UsageError(*arguments)
            if order == _OPEN:
                trainer = assemble(plan(*arguments), stack, RankTrainer)
            else:
                getattr(trainer, order)(*arguments)


@contextmanager
def job(config: Config) -> Iterator[None]:
    """Join the other ranks, after the checks that each can make alone."""
    count = distributed.launched()[1]
    for_one_of(config, count)
    if config.multi_agent:
        raise UsageError("Groups of agents train in one process. Launch it without torchrun.")
    if config.device.startswith("cuda:"):
        raise UsageError("Under torchrun each rank takes a GPU of its own. Use --device cuda.")
    with distributed.joined(on_gpu=pick_device(config).type == "cuda"):
        yield
