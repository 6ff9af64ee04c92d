"""Among agents the number of live rows varies, and each size would cost a compile."""

from collections.abc import Callable

import torch
from torch import Tensor

from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.engines.compiled.recorder import Undo

_Step = Callable[[Tensor, Tensor], dict[str, Tensor]]
_FEWEST_ROWS = 64  # fewer are no faster
_MOST_HALVINGS = 3


def repeating(count: int, most: int, length: int = 1) -> Tensor:
    """Indices that go round ``count`` sequences, up to the least of a few sizes that holds them."""
    sizes = [-(-most // 2**halvings) for halvings in range(_MOST_HALVINGS + 1)]
    fitting = [each for each in sizes if each >= count and each * length >= _FEWEST_ROWS]
    return torch.arange(min(fitting, default=max(most, count))) % count


class PaddedStep:
    """Fills a minibatch up with rows of weight 0, if the loss is seen to take no notice of them."""

    def __init__(self, compiled: _Step, eager: _Step, most: int) -> None:
        self._compiled, self._eager, self._most = compiled, eager, most
        self._may_pad: bool | None = None

    def __call__(self, sequences: Tensor, real: Tensor) -> dict[str, Tensor]:
        length, count = sequences.shape
        chosen = repeating(count, self._most, length)
        if len(chosen) == count:
            return self._compiled(sequences, real)
        padded = sequences[:, chosen], real[:, chosen] & (torch.arange(len(chosen)) < count)
        if self._may_pad is None:
            if not torch.allclose(self._try(*padded), self._try(sequences, real), 1e-4, 1e-6, True):
                self._may_pad = False
                warn(
                    "Running most update steps on torch, which is slower: the loss depends on rows "
                    "whose weight is 0, so minibatches cannot be padded. Use batch.means()."
                )
            elif len(chosen) % count:  # whole copies would leave even a plain mean as it is
                self._may_pad = True
        return self._eager(sequences, real) if self._may_pad is False else self._compiled(*padded)

    def _try(self, sequences: Tensor, real: Tensor) -> Tensor:
        with Undo() as changes:
            metrics = self._eager(sequences, real)
        changes.undo()
        return torch.stack([torch.as_tensor(each).float() for each in metrics.values()])
