"""Plug-ins, as a user would write them."""

import random
from collections import deque

import numpy as np
import torch
from torch import nn

import a2c_ppo_acktr as a2c


class Decayed(a2c.PPO):
    def __init__(self, *args, decay=1e-2):
        super().__init__(*args)
        self.decay = decay

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        size = sum(p.square().sum() for p in self.policy.parameters())
        return loss + self.decay * size, metrics | {"size": size.detach()}


class Reinforce(a2c.Algorithm):
    def loss(self, batch):
        now = self.policy.evaluate(batch.inputs, batch.actions)
        means = batch.means(gain=now.log_probs * batch.returns)
        return -means["gain"], means


class Tally:
    def __init__(self):
        self.total = np.float64(0)


class Forgetful(a2c.PPO):
    """Its own state_dict leaves out the optimiser."""

    level = np.zeros(1)

    def update(self, progress):
        self.level = self.level + 1
        self.entropy_coef = 0.1 * self.level.item()
        return super().update(progress)

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Restless(a2c.PPO):
    """Keeps every kind of state, draws from every generator, and trains a head now and then."""

    def __init__(self, *args):
        super().__init__(*args)
        self.head, self.other = nn.Linear(1, 1), nn.Linear(1, 1)
        self.sgd = torch.optim.SGD(self.other.parameters(), 0.1, momentum=0.9)
        self.scale = nn.Parameter(torch.ones(()))
        self.count, self.recent, self.table = 0, deque(maxlen=2), {(0, 1): np.zeros(2)}
        self.dice, self.tally = np.random.default_rng(0), Tally()

    def update(self, progress):
        self.count += 1
        draws = [self.dice.random(), np.random.rand(), random.random(), torch.rand(()).item()]
        self.tally.total += draws[0]
        self.recent.append(sum(draws) + self.tally.total)
        self.table[0, 1] += 1
        self.entropy_coef += 1e-3 * sum(self.recent) * float(self.table[0, 1][0])
        self.sgd.zero_grad()
        self.other(self.storage.rewards.flatten()[:, None] * draws[0]).square().mean().backward()
        self.sgd.step()
        return super().update(progress)

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        if self.count % 2:
            return loss, metrics
        values = self.policy.value(batch.inputs)[:, None] * self.scale + self.other.bias.detach()
        error = (self.head(values) - 1).square().mean()
        return loss + error, metrics | {"head_error": error}


class Breaks(a2c.PPO):
    def update(self, progress):
        if progress > 0.4:
            raise ZeroDivisionError("my own mistake")
        return super().update(progress)


class HoldsAnIterator(a2c.PPO):
    def __init__(self, *args):
        super().__init__(*args)
        self.thing = iter(range(9))


class Bonus(a2c.RewardTransform):
    def __init__(self, *args, bonus=1.0):
        super().__init__(*args)
        self.bonus, self.calls = bonus, 0

    def apply(self):
        self.calls += 1
        noise = torch.rand(self.storage.rewards.shape, generator=self.generator)
        self.storage.rewards += self.bonus * self.calls * noise
        return {"calls": self.calls}


class Halved(a2c.RewardTransform):
    def __init__(self, *args, factor=0.5):
        super().__init__(*args)
        self.factor = factor

    def apply(self):
        self.storage.rewards.mul_(self.factor)
        return {"mean_reward": self.storage.rewards.mean()}


class Heavier:
    """Makes CartPole's gravity grow."""

    def __init__(self, by=1.0):
        self.by, self.gravity = by, 9.8

    def on_update(self, run, update):
        self.gravity += self.by * np.random.rand()
        run.envs.set_attr("gravity", self.gravity)
        run.log({"gravity": self.gravity})

    def state_dict(self):
        return {"gravity": self.gravity}

    def load_state_dict(self, state):
        self.gravity = state["gravity"]


class StopsAt:
    def __init__(self, update=2):
        self.update = update

    def on_update(self, run, update):
        if update.update == self.update:
            run.stop()
