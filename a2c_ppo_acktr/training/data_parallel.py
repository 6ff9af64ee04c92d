"""Data-parallel training. Rank 0 keeps the run folder, and tells the others what to do next."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import cloudpickle
import torch
from torch.utils._pytree import tree_map_only

from a2c_ppo_acktr.config.schema import Config, for_one_of
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import RunError, UsageError
from a2c_ppo_acktr.core.types import RolloutStats, State, UpdateResult
from a2c_ppo_acktr.runs.stopping import StopRequest
from a2c_ppo_acktr.training.build import assemble
from a2c_ppo_acktr.training.devices import pick_device
from a2c_ppo_acktr.training.plan import RunPlan, plan
from a2c_ppo_acktr.training.plugins import showing_user_errors
from a2c_ppo_acktr.training.trainer import Trainer

_OPEN, _REFUSE, _LEAVE = "open", "refuse", "leave"


class RankTrainer(Trainer):
    """The trainer of one rank. Every rank must call each of its methods at the same time."""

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

    def ask_envs(self, method: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Return every rank's answer. Only rank 0 raises, since its caller may go on."""
        own: Any
        try:
            (own,) = super().ask_envs(method, *arguments, **keywords)
        except (UsageError, RunError) as error:
            own = error
        answers = distributed.gather(own)
        for answer in () if distributed.rank() else answers:
            if isinstance(answer, UsageError | RunError):
                raise answer
        return answers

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
    """The trainer of rank 0, which tells the other ranks to make each call too."""

    def start(self) -> None:
        self._order(super().start)

    def collect(self) -> RolloutStats:
        return self._order(super().collect)

    def learn(self, stats: RolloutStats) -> UpdateResult:
        return self._order(super().learn, stats)

    def restart_episodes(self) -> None:
        self._order(super().restart_episodes)

    def state_dict(self) -> State:
        return self._order(super().state_dict)

    def load_state_dict(self, state: State) -> str | None:
        return self._order(super().load_state_dict, state)

    def ask_envs(self, method: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        return self._order(super().ask_envs, method, *arguments, **keywords)

    @staticmethod
    def _order(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        _send(method.__name__, *arguments, **keywords)
        return method(*arguments, **keywords)


class Leader:
    """Opens the run on every rank, and sends the others its result or its refusal to start."""

    def __init__(self) -> None:
        self._has_opened = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        # Later the others may be busy, and not listening.
        if isinstance(error, UsageError) and not self._has_opened:
            _send(_REFUSE, str(error))

    def assemble(self, planned: RunPlan, stack: ExitStack) -> Trainer:
        self._has_opened = True
        _send(_OPEN, planned.config)
        return assemble(planned, stack, _LeadTrainer)

    def leave(self, result: Any) -> None:
        _send(_LEAVE, result)


def follow() -> Any:
    """Do as rank 0 says, and return its result."""
    # A signal is rank 0's to act on: it needs this rank for its last checkpoint.
    with StopRequest(quiet=True), ExitStack() as stack:
        while True:
            order, arguments, keywords = cloudpickle.loads(distributed.broadcast(None))
            if order == _LEAVE:
                return arguments[0]
            if order == _REFUSE:
                raise UsageError(*arguments)
            if order == _OPEN:
                trainer = assemble(plan(arguments[0], is_new=False), stack, RankTrainer)
            else:
                with showing_user_errors(trainer.config, ()):
                    getattr(trainer, order)(*arguments, **keywords)


def _send(order: str, /, *arguments: Any, **keywords: Any) -> None:
    """Tell the other ranks to call a method. A script's classes and closures go by value."""
    distributed.broadcast(cloudpickle.dumps((order, arguments, keywords)))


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
