"""Natural ways to write a plug-in: each counts and resumes exactly, or the run says otherwise."""

import dataclasses
import enum
from collections import Counter, deque, namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.state.user_code import UserCode
from tests.support.methods import Forgetful, Heavier
from tests.support.runs import (
    crash,
    last_resume,
    progress,
    tiny_config,
    tiny_run,
    tiny_trainer,
)

Phase = enum.Enum("Phase", "EARLY LATE", module=__name__)
Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass
class Entry:
    value: float


class Smoother:
    def __init__(self, owner):
        self.owner, self.mean = owner, 0.0

    def __call__(self, value):
        self.mean += 0.5 * (value - self.mean)
        return self.mean


class Keeps(a2c.PPO):
    def __init__(self, *args):
        super().__init__(*args)
        self.phase, self.smooth, self.entries = Phase.EARLY, Smoother(self), []
        self.generator = torch.Generator().manual_seed(1)
        self.heads = {"all": [nn.Linear(1, 1)]}

    def schedule(self, progress):
        self.lr *= 0.5
        self.entries.append(Pair(Entry(self.smooth(1.0)), self.phase))
        self.entropy_coef = sum(each.a.value * each.b.value for each in self.entries)
        self.phase = Phase.LATE

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        guess = self.heads["all"][0](self.policy.value(batch.inputs)[:, None])
        return loss + (guess - 1).square().mean(), metrics


class Window:
    def __init__(self):
        self.recent, self.seen = deque(maxlen=2), Counter()
        self.dice = np.random.default_rng(np.random.randint(1000))

    def on_update(self, run, update):
        self.recent.append(self.dice.random())
        self.seen[update.update] += 1
        run.envs.set_attr("gravity", 30 * sum(self.recent))

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def leave_half_way(callbacks=(), **settings):
    with a2c.Run(tiny_config(log_dir="run", **settings), callbacks=callbacks) as run:
        next(run), next(run)


@pytest.mark.parametrize(
    "settings",
    [{"algo": Keeps}, {"algo": Forgetful, "lr_schedule": "adaptive"}, {"callback": [Window]}],
)
def test_it_resumes_to_the_unbroken_hash(settings):
    unbroken = tiny_run("run", engine="torch", save_interval=2, **settings)
    crash()
    assert a2c.resume("run", **settings).weights_sha256 == unbroken.weights_sha256
    assert last_resume()["exact"]


def test_a_module_in_a_container_is_trained():
    with tiny_trainer(algo=Keeps) as trainer:
        (learner,) = trainer.learners.values()
        bias = learner.algorithm.heads["all"][0].bias
        before = bias.item()
        trainer.start()
        trainer.update()
    assert bias.item() != before


def transform(apply):
    return {"reward_transform": [type("Mine", (a2c.RewardTransform,), {"apply": apply})]}


def test_rewards_may_be_assigned_or_carry_a_gradient():
    def in_place(self):
        self.storage.rewards.sub_(3)

    def assigned(self):
        self.storage.rewards = self.storage.rewards - 3
        return {"entropy": 0, "episodes": 0}

    def attached(self):
        self.storage.rewards -= torch.tensor(3.0, requires_grad=True)

    runs = [
        tiny_run(each.__name__, engine="torch", **transform(each))
        for each in (in_place, assigned, attached)
    ]
    assert len({each.weights_sha256 for each in runs}) == 1
    row = progress("assigned")[-1]
    assert (row["entropy_2"], row["episodes_2"]) == ("0", "0") and float(row["entropy"]) > 0


class Bare(a2c.PPO):
    def loss(self, batch):
        return super().loss(batch)[0]


class Counts(a2c.PPO):
    def update(self, progress):
        self.step = 0
        return super().update(progress)


class OnlySaves(a2c.PPO):
    def state_dict(self):
        return {}


class Replaces(a2c.PPO):
    def __init__(self, *args):
        super().__init__(*args)
        self.optimiser = torch.optim.SGD(self.policy.parameters())


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"algo": Bare}, "return loss, metrics"),
        ({"algo": Counts}, "self.step hides a method"),
        ({"algo": OnlySaves}, "needs both"),
        ({"algo": Replaces}, "another name"),
        (transform(lambda self: self.storage.rewards + 1), "return a dict of metrics"),
        (transform(lambda self: setattr(self.storage, "rewards", torch.ones(4))), "not .16, 4."),
    ],
)
def test_a_slip_is_named(settings, said):
    with pytest.raises((a2c.RunError, a2c.UsageError), match=said):
        tiny_run("run", engine="torch", **settings)


def test_a_metric_of_some_minibatches_is_their_mean():
    class Sometimes(a2c.PPO):
        calls = 0

        def loss(self, batch):
            loss, metrics = super().loss(batch)
            self.calls += 1
            return loss, metrics | ({"rare": 7.0} if self.calls % 4 == 2 else {})

    tiny_run("run", algo=Sometimes, engine="torch")
    assert progress("run")[-1]["rare"] == "7"


@pytest.mark.parametrize(
    ("first", "again", "settings", "said"),
    [
        (Heavier(5), Heavier(6), {}, "Heavier.by now starts with another value"),
        (Heavier(), Heavier(), {"eval_episodes": 1}, "--eval-episodes changes the metrics"),
    ],
)
def test_a_callback_that_may_act_otherwise_is_not_exact(first, again, settings, said):
    leave_half_way(first, engine="torch")
    a2c.resume("run", callbacks=again, **settings)
    assert not last_resume()["exact"] and said in last_resume()["inexact_because"][0]


def test_a_script_that_is_run_again_evaluates_its_finished_run():
    results = []
    for _ in range(2):
        with a2c.Run(tiny_config(log_dir="run", resume=True, engine="torch")) as run:
            list(run)
        results.append(a2c.evaluate(run, episodes=1))
    assert results[0] == results[1]


def test_a_scripts_fingerprint_follows_its_constants_and_helpers():
    def fingerprint(constant=1, power=2, unused=0):
        script = {"__name__": "__main__"}
        exec(
            f"SCALE, OTHER = {constant}, {unused}\ndef size(x): return SCALE * x ** {power}\n"
            "class Mine:\n    def loss(self, x): return size(x), Mine",
            script,
        )
        return str(UserCode([script["Mine"]]).fingerprints())

    assert fingerprint() == fingerprint(unused=1)
    assert len({fingerprint(), fingerprint(constant=2), fingerprint(power=3)}) == 3
