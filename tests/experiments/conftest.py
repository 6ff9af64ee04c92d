import sys
from pathlib import Path

import pytest

from a2c_ppo_acktr.core.errors import RunError, UsageError
from a2c_ppo_acktr.experiments import launcher, work
from a2c_ppo_acktr.experiments.jobs import DONE, JobResult

OWN_METHOD = """
import os, pathlib, signal
import gymnasium
import a2c_ppo_acktr as a2c

class Decayed(a2c.PPO):
    defaults = a2c.PPO.defaults | {"lr": 0.003}

    def __init__(self, *arguments, decay=0.0):
        super().__init__(*arguments)
        self.decay = decay

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        size = sum(p.square().sum() for p in self.policy.parameters())
        return loss + self.decay * size, metrics | {"size": size.detach()}

class Infos(gymnasium.Wrapper):
    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, {"is_success": True, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES") != ""}

class Quits:
    def on_update(self, run, update):
        os._exit(0)

class Holds:
    def on_update(self, run, update):
        if update.update == 2 and pathlib.Path("hold").exists():
            woken, waker = os.pipe()
            os.set_blocking(waker, False)
            signal.set_wakeup_fd(waker)
            pathlib.Path("hold").unlink()
            os.read(woken, 1)  # until a signal comes, however long that takes

class Spy:
    def on_update(self, run, update):
        if run.config.lr > 0.002:
            run.log({"seen": update.updat})

class Shrink:
    def on_update(self, run, update):
        if "eval_return" in update.metrics:
            next(run.policy.actor.parameters()).data.mul_(0.5)
"""


class InProcess:
    """A job without the seconds that a process takes to start."""

    def __init__(self, spec):
        self.outcome = JobResult(DONE, None)
        try:
            work.perform(spec.task, spec.arguments)
        except (UsageError, RunError) as error:
            self.outcome = JobResult(work.exit_status(error), str(error))

    def poll(self):
        return self.outcome

    stop = kill = poll


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(launcher, "LocalJob", InProcess)


@pytest.fixture
def own_method(monkeypatch):
    """The user's module ``mine``, in the working folder."""
    Path("mine.py").write_text(OWN_METHOD)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)
