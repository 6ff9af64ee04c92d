"""Shuffles a rollout's rows into minibatches. Row ``t * N + n`` is step t of slot n."""

from functools import partial

import torch
from torch import Tensor


def minibatch_stacks(
    steps: int,
    slots: int,
    length: int,
    count: int,
    generator: torch.Generator | None,
    device: torch.device,
    wanted: Tensor | None = None,
) -> list[tuple[Tensor, Tensor]]:
    """Return ``count`` minibatches that together cover every row once, in at most two stacks.

    A stack is ``[minibatches, length, B]`` row numbers, and flags of the real ones. Each slot's
    steps are cut into sequences of ``length``, and the last is padded by repeating its final row.
    The first stack's minibatches have one sequence more than the second's. With ``[steps, slots]``
    flags of the ``wanted`` rows, sequences that hold none are left out, as are empty minibatches.
    """
    shuffled = partial(torch.randperm, generator=generator, device=device)
    if length == 1 and wanted is None and steps * slots % count == 0:  # usual, and with few calls
        rows = shuffled(steps * slots).view(count, 1, -1)
        return [(rows, torch.ones_like(rows, dtype=torch.bool))]
    sequences = -(-steps // length) * slots
    offsets = torch.arange(length, device=device)[:, None]
    if wanted is None:
        order = shuffled(sequences)
    else:
        order = torch.stack([piece.any(0) for piece in wanted.split(length)]).flatten().nonzero()
        order = order[shuffled(len(order)), 0]
    times = order // slots * length + offsets
    ends: int | Tensor = steps
    columns = order % slots
    if wanted is not None and length > 1:  # start at the first wanted row, whose memory is right
        ends = (times[-1] + 1).clamp(max=steps)
        times = times + wanted[times.clamp(max=steps - 1), columns].int().argmax(0)
    rows, real = times.clamp(max=steps - 1) * slots + columns, times < ends
    return _stacks(rows, real, count)


def _stacks(rows: Tensor, real: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """Deal ``[length, sequences]`` rows and their flags out to ``count`` minibatches."""
    length, sequences = rows.shape
    size, larger = divmod(sequences, count)

    def stack(values: Tensor, start: int, count: int, size: int) -> Tensor:
        return values.as_strided((count, length, size), (size, sequences, 1), start)

    groups = (0, larger, size + 1), (larger * (size + 1), count - larger, size)
    return [(stack(rows, *each), stack(real, *each)) for each in groups if each[1] and each[2]]
