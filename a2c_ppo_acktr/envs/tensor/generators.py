"""Gives a tensor environment torch's default generators to itself."""

from collections.abc import Callable
from typing import Any

import torch


class DefaultGenerators:
    """Simulators draw from them and reseed them, so an evaluation would change the training."""

    def __init__(self, device: torch.device) -> None:
        self._generators = {"cpu": torch.default_generator}
        if device.type == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            self._generators["cuda"] = torch.cuda.default_generators[index]
        self.seed(0)

    def seed(self, seed: int) -> None:
        self.states = {
            kind: torch.Generator(each.device).manual_seed(seed).get_state()
            for kind, each in self._generators.items()
        }

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._swap()
        try:
            return function(*arguments)
        finally:
            self._swap()

    def _swap(self) -> None:
        for kind, generator in self._generators.items():
            other, self.states[kind] = self.states[kind], generator.get_state()
            generator.set_state(other)
