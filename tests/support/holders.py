"""Plug-ins made of any mix of kinds of state, and the kinds that only a learner can hold."""

import collections
import copy
import types

import numpy as np
import pandas
import torch
from torch import nn

import a2c_ppo_acktr as a2c
from tests.support import mixes

VISITS = collections.Counter()
CALLS = 0


class RunningMean(nn.Module):
    """Its state is in plain attributes, which its ``state_dict`` does not have."""

    def __init__(self):
        super().__init__()
        self.mean, self.count = torch.zeros(()), 0

    def forward(self, value):
        self.count += 1
        self.mean = self.mean + (value - self.mean) / self.count
        return float(self.mean)


def add_row(frame, k):
    frame.loc[len(frame)] = [k / 3, f"row {k}"]
    return frame, frame.to_csv()


def trained():
    layer = nn.Linear(2, 1)
    adam = torch.optim.Adam(layer.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(adam, 0.5)
    return types.SimpleNamespace(layer=layer.requires_grad_(), adam=adam, schedule=schedule)


def train(box, k):
    with torch.enable_grad():
        box.layer(torch.full((2,), k + 1.0)).square().sum().backward()  # gradients add up
    box.adam.step()
    box.schedule.step()
    return box, box.layer.weight.tolist()


def copy_later(layer, k):
    layer = layer or copy.deepcopy(nn.Sequential(nn.Linear(1, 1), nn.Tanh()))
    layer[0].bias.data += k
    return layer, layer(torch.ones(1)).tolist()


def close_later(function, k):
    function = function or mixes.counter()
    return function, function(k)


def tensor_view():
    whole = torch.zeros(4, dtype=torch.bfloat16)
    return types.SimpleNamespace(whole=whole, part=whole[:2])


def move_view(box, k):
    box.part += 1
    box.part = box.whole[k : k + 2]
    return box, box.whole.tolist()


def count_bytes(counts, k):
    counts[np.float32([k]).tobytes()] += 1
    return counts, sorted(counts.items())


def count_globally(_, k):
    global CALLS
    CALLS += 1
    VISITS[k] += 1
    return None, (CALLS, sorted(VISITS.items()))


def change_the_last(items, k):
    items[-1] = (k, items[-1][1] + 1)
    return items, items[-1]


LEARNERS = {
    "frame": (lambda: pandas.DataFrame({"total": [1.0], "name": ["first"]}), add_row),
    "module attribute": (RunningMean, lambda module, k: (module, module(k))),
    "optimiser": (trained, train),
    "later module": (lambda: None, copy_later),
    "later closure": (lambda: None, close_later),
    "tensor view": (tensor_view, move_view),
    "torch generator": (torch.Generator, lambda g, k: (g, torch.rand(1, generator=g).item())),
    "bytes": (collections.Counter, count_bytes),
    "module global": (lambda: None, count_globally),
    "huge list": (lambda: [(0, 0)] * 8000, change_the_last),
}
KINDS = mixes.KINDS | LEARNERS


class Holder(mixes.Keeper):
    kinds = KINDS

    def size(self, number):
        return self.advance(number % 3) / 9973


class Algorithm(Holder, a2c.PPO):
    def __init__(self, *args, parts=(), hidden_for=0):
        super().__init__(*args)
        self.keep(parts, hidden_for)

    def update(self, progress):
        self.entropy_coef = self.size(int(progress * 100))
        return super().update(progress)


class Transform(Holder, a2c.RewardTransform):
    def __init__(self, *args, parts=(), hidden_for=0):
        super().__init__(*args)
        self.keep(parts, hidden_for)

    def apply(self):
        self.storage.rewards[0] += self.size(self.age)


class Callback(Holder):
    def __init__(self, parts=(), hidden_for=0):
        self.keep(parts, hidden_for)

    def on_update(self, run, update):
        run.envs.set_attr("stride", self.size(update.update))


class Tempered(a2c.ActorCritic):
    temperature = 1.0

    def distribution(self, outputs, features, mask):
        return super().distribution(outputs / self.temperature, features, mask)


class Anneal:
    """Cools the policy, freezes one layer by its flag and another by a hook."""

    def on_update(self, run, update):
        run.policy.temperature = 0.9 * getattr(run.policy, "temperature", 1.0)
        if update.update == 1:
            self.layer = run.policy.critic[0].requires_grad_(False)
            run.policy.actor[0].weight.register_hook(torch.zeros_like)
        self.layer.bias.data *= 0.5
