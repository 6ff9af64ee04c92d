"""Takes the policies back to their last whole update, when an update fails halfway."""

from collections.abc import Iterable
from typing import Any

import torch

from a2c_ppo_acktr.policy.actor_critic import ActorCritic


class Rollback:
    """If its ``with`` block raises, the weights and statistics become what they were before it."""

    def __init__(self, policies: Iterable[ActorCritic]) -> None:
        self._live = [each for p in policies for each in p.state_dict(keep_vars=True).values()]
        self._before = [each.detach().clone() for each in self._live]

    def __enter__(self) -> None:
        with torch.no_grad():
            torch._foreach_copy_(self._before, self._live)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            with torch.no_grad():
                torch._foreach_copy_(self._live, self._before)
