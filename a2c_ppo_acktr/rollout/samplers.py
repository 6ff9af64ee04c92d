"""Shuffles a rollout's rows into minibatches. Row ``t * N + n`` is step t of slot n."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor


def shuffled(count: int, generator: torch.Generator | None, device: torch.device) -> Tensor:
    """Return the numbers below ``count`` in a random order."""
    return torch.randperm(count, generator=generator, device=device)


def sequence_minibatches(
    steps: int,
    slots: int,
    length: int,
    count: int,
    generator: torch.Generator | None,
    device: torch.device,
    wanted: Tensor | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield ``[length, B]`` rows, and which of them are real; together they cover every row once.

    Each slot's steps are cut into sequences of ``length``, and the last is padded by repeating its
    final row. Minibatches differ in size by at most one sequence. With ``[steps, slots]`` flags of
    the ``wanted`` rows, sequences that hold none are left out, and so are empty minibatches.
    """
    sequences = -(-steps // length) * slots
    offsets = torch.arange(length, device=device)[:, None]
    if wanted is None:
        order = shuffled(sequences, generator, device)
    else:
        order = torch.stack([piece.any(0) for piece in wanted.split(length)]).flatten().nonzero()
        order = order[shuffled(len(order), generator, device), 0]
    times = order // slots * length + offsets
    ends: int | Tensor = steps
    columns = order % slots
    if wanted is not None and length > 1:  # start at the first wanted row, whose memory is right
        ends = (times[-1] + 1).clamp(max=steps)
        times = times + wanted[times.clamp(max=steps - 1), columns].int().argmax(0)
    rows, real = times.clamp(max=steps - 1) * slots + columns, times < ends
    pieces = zip(rows.tensor_split(count, 1), real.tensor_split(count, 1), strict=True)
    yield from islice(pieces, len(order))
