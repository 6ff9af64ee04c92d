"""Plug-ins that keep their state in the ways that make a resume hard. For the kill drill."""

import random
from collections import Counter
from typing import Any

import numpy as np
import pandas
import torch
from torch import Tensor, nn

import a2c_ppo_acktr as a2c

VISITS: Counter[bytes] = Counter()


class RunningMean(nn.Module):
    """Its state is in plain attributes, which its ``state_dict`` does not have."""

    def __init__(self) -> None:
        super().__init__()
        self.mean, self.count = torch.zeros(()), 0

    def forward(self, values: Tensor) -> Tensor:
        self.count += 1
        self.mean = self.mean + (values.mean() - self.mean) / self.count
        return self.mean


class Hoarder(a2c.RewardTransform):
    """Its bonus follows a DataFrame, a module, a view, a closure, a generator and a global."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.history = pandas.DataFrame({"reward": [1.0]})
        self.running, self.chance = RunningMean(), random.Random(0)
        self.table = np.zeros(4)
        self.head = self.table[:2]
        calls = 0

        def count() -> int:
            nonlocal calls
            calls += 1
            return calls

        self.count = count

    def apply(self) -> dict[str, float]:
        observations = self.observations()
        self.history.loc[len(self.history)] = float(self.storage.rewards.sum())
        self.table += 1
        VISITS[observations[0, 0].round().numpy().tobytes()] += 1
        counts = len(self.history), self.head.sum(), self.count(), len(VISITS), VISITS.total()
        size = float(self.running(observations.abs())) + self.chance.random()
        self.storage.rewards += (size + sum(1 / each for each in counts)) * observations[1:, :, 0]
        return {}


class Tempered(a2c.ActorCritic):
    """Its temperature is a plain attribute."""

    temperature = 1.0

    def distribution(self, outputs: Tensor, features: Tensor, mask: Tensor) -> Any:
        return super().distribution(outputs / self.temperature, features, mask)


class Anneal:
    """Cools the policy ever more slowly, and freezes a layer for a while. It has no state_dict."""

    def __init__(self) -> None:
        self.calls = 0

    def on_update(self, run: Any, update: Any) -> None:
        self.calls += 1
        run.policy.temperature *= 1 - 0.1 / self.calls
        if self.calls in (3, 20):
            run.policy.critic[0].requires_grad_(self.calls == 20)
