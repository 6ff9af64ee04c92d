"""Layers with upstream's initialisation: orthogonal weights and zero biases."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

from torch import nn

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


def orthogonal(layer: _Layer, gain: float = HIDDEN_GAIN) -> _Layer:
    nn.init.orthogonal_(layer.weight, gain)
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
