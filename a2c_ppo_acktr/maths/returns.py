"""Discounted returns and generalised advantage estimation, from one recursion."""

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function


@wrap_torch_function(lambda *tensors: tensors)  # so that a check for changes meets one call
def linear_scan(inputs: Tensor, decays: Tensor) -> Tensor:
    """Solve ``x[t] = inputs[t] + decays[t] * x[t+1]`` along axis 0, with ``x[T] = 0``.

    Each pass doubles the span that an entry has summed, so T steps take log2(T) passes.
    """
    total, decays = inputs.clone(), decays.clone()
    span = 1
    while span < len(total):
        total[:-span] += decays[:-span] * total[span:]
        decays[:-span] = decays[:-span] * decays[span:]
        span *= 2
    return total


def advantages(
    rewards: Tensor,
    values: Tensor,
    final_values: Tensor,
    ended: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2016, equation 16).

        delta[t] = r[t] + gamma * V(next state) - V[t]
        A[t] = delta[t] + gamma * lambda * (1 - ended[t]) * A[t+1]

    Where step t ended an episode, the next state's value is ``final_values[t]``: that of the
    final observation after a time limit, and 0 otherwise. ``A + V`` is the lambda-return, which
    at lambda = 1 is the discounted return. ``values`` is ``[T+1, N, ...]``, and the other tensors
    are ``[T, N, ...]``.
    """
    deltas = rewards + gamma * torch.where(ended, final_values, values[1:]) - values[:-1]
    return linear_scan(deltas, (~ended).to(deltas.dtype) * (gamma * gae_lambda))
