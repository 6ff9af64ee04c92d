"""Self-play against the past: saved copies of a policy play the other side in some worlds."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.multi_agent import InferencePlayer, MaskedActor
from a2c_ppo_acktr.rollout.storage import RolloutStorage


class PoolPlan(NamedTuple):
    size: int  # the policies that are kept
    interval: int  # rollouts between two that are saved
    seed: int
    slots: np.ndarray  # ``[N]`` flags of the slots that they play


class OpponentPool(MaskedActor):
    """Acts with a saved policy in the plan's slots, and with the present one in any others.

    Each rollout draws one saved policy. It takes over the games that begin in that rollout and
    plays them to their end, so only a few networks are in use at a time.
    """

    def __init__(
        self,
        policy: ActorCritic,
        storage: RolloutStorage,
        download: Callable[[Tensor], Any],
        plan: PoolPlan,
    ) -> None:
        super().__init__(policy, storage, download)
        self._plan, self._rollouts, self._drawn = plan, 0, 0
        # A ring with one place to spare, so that a policy that leaves can finish its games.
        self.saved = [copy.deepcopy(policy) for _ in range(plan.size + 1)]
        self._actors = [MaskedActor(each, storage, download) for each in (policy, *self.saved)]
        self._is_past = torch.from_numpy(plan.slots).to(storage.device)
        self.playing = self._is_past.long()  # each slot's index into ``_actors``

    def begin(self) -> None:
        """Save the present policy if that is due, and draw this rollout's opponent."""
        size, interval, seed, _ = self._plan
        newest, age = divmod(self._rollouts, interval)
        if not age:
            self.saved[newest % len(self.saved)].load_state_dict(self._policy.state_dict())
        random = np.random.default_rng([seed, self._rollouts])
        self._drawn = 1 + (newest - int(random.integers(min(newest + 1, size)))) % len(self.saved)
        self._rollouts += 1

    def act_at(self, rows: Tensor) -> None:
        # The storage has one step, so a row's number is its slot.
        self.playing[rows[self._storage.first[0, rows] & self._is_past[rows]]] = self._drawn
        playing = self.playing[rows]
        for index in sorted(set(playing.tolist())):
            self._actors[index].act_at(rows[playing == index])

    def state_dict(self) -> State:
        saved = [dict(each.state_dict()) for each in self.saved]
        return {"rollouts": self._rollouts, "playing": self.playing, "saved": saved}

    def load_state_dict(self, state: State) -> None:
        self._rollouts = state["rollouts"]
        self.playing.copy_(state["playing"])
        for policy, weights in zip(self.saved, state["saved"], strict=True):
            policy.load_state_dict(weights)


class PoolPlayer(InferencePlayer):
    """The player of an ``OpponentPool``, whose state it adds to its own."""

    actor: OpponentPool

    def begin(self) -> None:
        self.actor.begin()

    def state_dict(self) -> State:
        return super().state_dict() | {"pool": self.actor.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.actor.load_state_dict(state["pool"])
