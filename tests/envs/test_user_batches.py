"""A batch with the user's code in it repeats and resumes, or says why it does not."""

import collections
import os
import random
from contextlib import closing

import numpy as np
import pytest
import torch

from a2c_ppo_acktr.core.plugins import Reference
from a2c_ppo_acktr.runs.checkpoints import load_plain, serialise
from tests.envs.tensor import envs as tensors
from tests.support import envs
from tests.support.batches import open_batch, play, same_play


class Bonus(envs.Counting):
    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward + self.bonus(), *rest


class TensorBonus(tensors.Counting):
    def step(self, actions):
        seen, reward, *rest = super().step(actions)
        return seen, reward + self.bonus(), *rest


class Dice:
    """Only in ``step``, where a look at ``reset`` would miss it."""

    def bonus(self):
        return np.random.rand() + random.random() + torch.rand(()).item()


class Shares:
    steps_of_all = 0

    def bonus(self):
        Shares.steps_of_all += 1
        return 0.0


class Tallies(Bonus):
    def __init__(self):
        super().__init__()
        self.visits = collections.Counter()

    def bonus(self):
        self.visits[self.steps] += 1
        return 1 / self.visits[self.steps]


class Entropy(Bonus):
    def bonus(self):
        return int.from_bytes(os.urandom(2))


class Numbered(envs.Counting):
    def __init__(self, port):
        super().__init__()
        self.port = port


def opened(backend, *kinds, **options):
    base = {"vector": Bonus, "tensor": TensorBonus}[backend]
    kind = kinds[0] if issubclass(kinds[0], envs.Counting) else type("Made", (*kinds, base), {})
    return closing(open_batch(backend, Reference.to(kind), **options))


def saved(batch, folder):
    (folder / "saved.pt").write_bytes(serialise(batch.state_dict()))
    return load_plain(folder / "saved.pt")


@pytest.mark.parametrize(
    ("backend", "kind"), [("vector", Dice), ("tensor", Dice), ("vector", Tallies)]
)
def test_it_repeats_and_resumes_whatever_else_draws(backend, kind, tmp_path):
    with opened(backend, kind) as batch:
        before = play(batch, 9)
        state = saved(batch, tmp_path)
        outside = torch.get_rng_state(), random.getstate()
        unbroken = play(batch, 9, start=before.records[-1])
        assert torch.get_rng_state().equal(outside[0]) and random.getstate() == outside[1]
        assert batch.why_unrepeatable() is None
    Dice().bonus()
    with opened(backend, kind) as again, opened(backend, kind) as resumed:
        assert same_play(play(again, 9), before)
        assert resumed.load_state_dict(state) is None and resumed.why_inexact() is None
        assert same_play(play(resumed, 9, start=before.records[-1]), unbroken)


@pytest.mark.parametrize("backend", ["vector", "tensor"])
def test_what_a_checkpoint_cannot_hold_is_named(backend, tmp_path):
    with opened(backend, Shares) as batch:
        play(batch, 3)
        state = saved(batch, tmp_path)
    with opened(backend, Shares) as resumed:
        assert resumed.load_state_dict(state) is None
        assert "steps_of_all" in resumed.why_inexact()


def test_what_no_seed_reaches_is_named(caplog):
    with opened("vector", Entropy) as batch:
        assert "behaved differently" in batch.why_unrepeatable()
    with closing(open_batch("tensor", f"{tensors.__name__}:Unseeded")) as batch:
        batch.reset(), batch.reset()
        assert batch.why_unrepeatable() == batch.why_unrepeatable() is not None
    assert caplog.text.count("Two copies") == caplog.text.count("Two resets") == 1


def test_each_member_gets_its_number():
    with opened("vector", Numbered, lanes=2, settings={"env_index_kwarg": "port"}) as batch:
        assert batch.get_attr("port") == [0, 1, 2]
