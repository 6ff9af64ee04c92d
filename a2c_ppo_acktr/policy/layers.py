"""Layers with upstream's initialisation: orthogonal weights and zero biases."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d)

HIDDEN_GAIN = math.sqrt(2)
_ACTIVATIONS = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "leaky-relu": nn.LeakyReLU,
}


@torch.no_grad()
def orthogonal_(weight: Tensor, gain: float = 1) -> None:
    """Fill a weight as ``nn.init.orthogonal_`` does, but with the same bits on any processor.

    This is Gram-Schmidt on vectors whose entries are multiples of 2^-26, and whose lengths are at
    most 1. Their dot products are exact in float64, in whatever order BLAS adds them up.
    """
    if weight.is_meta or not weight.numel():
        return
    drawn = torch.randn(len(weight), weight[0].numel()).double().numpy()
    is_tall = len(drawn) >= drawn.shape[1]
    rows = np.ascontiguousarray(drawn.T) if is_tall else drawn
    for number, row in enumerate(rows):
        row, earlier = _unit(row), rows[:number]
        for _ in range(2):  # the second round removes what rounding has left
            row = _unit(row - _on_grid(earlier @ row) @ earlier)
        rows[number] = row
    weight.copy_(torch.from_numpy(gain * (rows.T if is_tall else rows)).reshape(weight.shape))


def _unit(vector: np.ndarray) -> np.ndarray:
    short = _on_grid(vector / (np.abs(vector).max() * math.sqrt(len(vector))))
    return _on_grid(short / math.sqrt(short @ short))


def _on_grid(values: np.ndarray) -> np.ndarray:
    return np.rint(values * 2**26) / 2**26


def orthogonal(layer: _Layer, gain: float = HIDDEN_GAIN) -> _Layer:
    orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def dense(inputs: int, outputs: int, layer_norm: bool) -> list[nn.Module]:
    """Return a hidden layer up to its activation."""
    linear = orthogonal(nn.Linear(inputs, outputs))
    return [linear, nn.LayerNorm(outputs)] if layer_norm else [linear]


def mlp(
    inputs: int,
    hidden: Sequence[int],
    outputs: int,
    activation: str,
    gain: float = 1,
    layer_norm: bool = False,
) -> nn.Sequential:
    """Build a map from ``[B, inputs]`` to ``[B, outputs]``. Its linear last layer has ``gain``."""
    widths = [inputs, *hidden]
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [*dense(before, after, layer_norm), _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, orthogonal(nn.Linear(widths[-1], outputs), gain))
