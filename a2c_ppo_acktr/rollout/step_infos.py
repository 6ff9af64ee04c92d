"""The numbers that ``--step-info`` keeps from each step's info."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from a2c_ppo_acktr.core.errors import RunError, warn

_PATIENCE = 1000  # steps of each slot without a key, where episodes do not end sooner


class StepInfos(dict[str, Tensor]):
    """Holds a ``[T, N]`` view of the records for each key.

    The environments write NaN where a step lacks the key, and infinity where it is no number.
    """

    def __init__(self, keys: Sequence[str], values: Tensor) -> None:
        super().__init__(zip(keys, values.unbind(2), strict=True))
        self._values = values
        self.unseen = list(keys)
        self._steps = self._episodes = 0

    def __missing__(self, key: str) -> NoReturn:
        raise RunError(f"storage.infos has no {key!r}. Add --step-info {key}.")

    def settle(self, live: Tensor, game_over: Tensor) -> None:
        """Check a rollout's values, and put 0 where a step lacks a key. Flags are ``[T, N]``."""
        values = self._values.masked_fill_(~live[..., None], torch.nan)
        flags = torch.stack([values.isinf(), values.isfinite()]).flatten(1, 2).any(1)
        for key, is_bad, is_seen in zip(self, *flags.tolist(), strict=True):
            if is_bad:
                raise RunError(
                    f"--step-info {key}: info[{key!r}] is not always one finite number. Make it a "
                    "float or a bool, and give each entry of a vector a key of its own."
                )
            if is_seen and key in self.unseen:
                self.unseen.remove(key)
        values.nan_to_num_(0)
        if self.unseen:
            self._name_unseen(live, game_over)

    def _name_unseen(self, live: Tensor, game_over: Tensor) -> None:
        """Warn after the first rollout, and fail once an episode for each slot has had none."""
        is_first, (steps, slots) = self._steps == 0, live.shape
        self._steps += steps
        self._episodes += int(game_over.sum())
        text = (
            f"--step-info: no step so far has had {' or '.join(map(repr, self.unseen))} in its "
            "info. Check the spelling. If the key is rare, give it as 0 in the other steps."
        )
        if self._episodes >= slots or self._steps >= _PATIENCE:
            raise RunError(text)
        if is_first:
            warn(text)
