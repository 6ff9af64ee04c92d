"""Calls a function of tensors with numpy arrays, on torch or as machine code."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.engines.choice import make_engine

_Function = Callable[..., Sequence[Tensor]]


def on_torch(function: _Function, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [each.numpy() for each in function(*map(torch.from_numpy, arrays))]


class Compiled:
    """Compiles a function for arrays like these. Nothing that it reads may change afterwards.

    Arguments and results pass through tensors that last, since numpy copies a small array in a
    fraction of the time that torch takes to make one.
    """

    def __init__(self, function: _Function, arrays: Sequence[np.ndarray]) -> None:
        inputs = list(map(torch.tensor, arrays))
        outputs = [each.clone() for each in function(*inputs)]

        def run() -> None:
            for output, result in zip(outputs, function(*inputs), strict=True):
                output.copy_(result)

        engine = make_engine("compiled", torch.device("cpu"))
        self._run = engine.jit(run, "the policy", is_private=True, is_quiet=True)
        self._inputs, self._outputs = ([x.numpy() for x in each] for each in (inputs, outputs))
        self._lock = threading.Lock()

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            for target, array in zip(self._inputs, arrays, strict=True):
                target[...] = array
            self._run()
            return [each.copy() for each in self._outputs]
