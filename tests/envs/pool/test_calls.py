"""Environments that are given as objects, and the calls that reach them."""

import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest

from a2c_ppo_acktr import Config, Run, RunError, UsageError
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.plugins import Reference
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.pool.layout import WorkerLayout
from a2c_ppo_acktr.runs.checkpoints import load_plain, serialise
from tests.envs.pettingzoo import test_pettingzoo as zoo
from tests.support.continuations import play, source_of
from tests.support.games import GAMES, Farm
from tests.support.runs import read_json, tiny_config
from tests.support.unruly import UNRULY, Walk, Window, wrapped_dial


def dials(workers=0):
    source = source_of(f"{UNRULY}:wrapped_dial", num_processes=3, num_workers=workers)
    return closing(source.open(1, 1))


def stored(state):
    Path("state.pt").write_bytes(serialise(state))
    return load_plain(Path("state.pt"))


@pytest.mark.parametrize("workers", [0, 2])
def test_calls_reach_through_wrappers_and_their_faults_leave_the_workers_alive(workers):
    with dials(workers) as envs:
        envs.reset()
        envs.set_attr("stride", 3)
        envs.set_attr("_max_episode_steps", 2)
        assert envs.call("lengthen", by=2) == envs.get_attr("stride") == [5] * 3
        assert len(set(envs.call("process"))) == max(workers, 1)
        for attempt in (envs.get_attr, envs.call, lambda name: envs.set_attr(name, 1)):
            with pytest.raises(UsageError, match="Dial has no attribute 'strid'.*mean stride"):
                attempt("strid")
        with pytest.raises(RunError, match="(?s)Environment 0 .*unruly.py.*the dial is stuck"):
            envs.call("jam")
        with pytest.raises(UsageError, match="cannot be copied"):
            envs.set_attr("stride", threading.Lock())
        with pytest.raises(UsageError, match="break into the episodes"):
            envs.call("reset")
        play(envs, 2)
        assert envs.packets[0].reward.tolist() == [9] * 3 and envs.packets[0].truncated.all()


def test_each_environment_gets_a_value_of_its_own():
    with dials() as envs:
        envs.set_attr("stride", np.ones(1))
        assert envs.call("lengthen") == [2] * 3


def test_calls_are_repeated_at_their_steps_in_any_process():
    with dials() as original, dials(1) as restored, dials() as again:
        original.reset()
        for stride in (4, 3, 2):
            original.set_attr("stride", stride)
            play(original, 3)
        original.call("lengthen")
        play(original, 2)
        original.set_attr("stride", 1)
        state = stored(original.state_dict())
        assert len(state["calls"]) == 3  # the first two strides were overwritten
        assert (restored.load_state_dict(state), restored.why_inexact()) == (None, None)
        assert play(restored, 1) == play(original, 1)
        assert (again.load_state_dict(restored.state_dict()), again.why_inexact()) == (None, None)
        assert play(again, 12) == play(original, 12)


def test_a_value_that_cannot_be_stored_is_named():
    with dials() as original, dials() as restored:
        original.reset()
        original.set_attr("render_mode", iter([1]))
        assert restored.load_state_dict(stored(original.state_dict())) is None
        assert "set_attr('render_mode') was given a value" in restored.why_inexact()


def test_new_environments_take_over_the_calls():
    with dials() as old, dials() as new:
        old.call("lengthen", 4)
        new.repeat_calls(old.calls)
        assert new.get_attr("stride") == [5] * 3 and new.calls.entries == old.calls.entries


class Taxed(Farm):
    def __init__(self, number):
        super().__init__()
        self.number, self.tax = number, 0

    def _reward(self, agent, action):
        return super()._reward(agent, action) - self.tax


def test_worlds_take_numbers_and_calls():
    settings = {"wrapper": f"{GAMES}:Doubled", "env_index_kwarg": "number", "num_processes": 2}
    config = Config(env_backend="pettingzoo", env_name=Reference.to(Taxed), **settings)
    source = make_envs(env_view(config, num_workers=0, first_env_index=5))
    with closing(source.open(1, 1)) as original, closing(source.open(1, 2)) as restored:
        original.reset()
        assert original.get_attr("number") == [5, 6]
        for tax in (1, 2, 3):
            original.set_attr("tax", tax)
            zoo.play(original, 4 - tax // 3 * 2)
        assert restored.load_state_dict(stored(original.state_dict())) is None
        assert restored.why_inexact() is None and zoo.play(restored, 9) == zoo.play(original, 9)


def test_a_closure_over_slices_of_data_moves_between_processes_exactly():
    prices = np.random.default_rng(0).random((2000, 2))[::2, 0]
    table = pd.DataFrame({"open": prices * 2, "close": prices + 1}).iloc[100:]
    name = Reference.to(lambda prices: Window(prices, table))
    here, there = (source_of(name, env_kwargs={"prices": prices}, num_workers=n) for n in (0, 1))
    with closing(here.open(1, 1)) as original, closing(there.open(1, 1)) as restored:
        original.reset()
        play(original, 10)
        assert restored.load_state_dict(original.state_dict()) is None
        assert restored.why_inexact() is None
        assert play(restored, 9) == play(original, 9)


def test_a_message_shows_only_the_shape_of_data():
    kwargs = {"prices": np.zeros(900), "tabel": pd.DataFrame(np.zeros((40, 3)))}
    with pytest.raises(UsageError, match="{'prices': <ndarray 900>, 'tabel': <DataFrame 40x3>}"):
        source_of(Reference.to(Window), env_kwargs=kwargs)


def test_automatic_workers_give_way_to_what_cannot_be_sent(monkeypatch, caplog):
    monkeypatch.setattr(WorkerLayout, "automatic", lambda *_: WorkerLayout(1, True))
    lock = threading.Lock()
    source = source_of(Reference.to(lambda: lock and Walk()), num_processes=2, num_workers=None)
    with closing(source.open(1, 1)) as envs:
        assert envs.workers == 0 and "Using no workers" in caplog.text


SCRIPT = """
import enum, gymnasium
from a2c_ppo_acktr.core.plugins import Reference
from tests.support.continuations import play, source_of
from tests.support.unruly import Walk

Gait = enum.Enum("Gait", "SLOW FAST")
class Mine(Walk):
    gait = Gait.SLOW
    def noise(self):
        return super().noise() + (self.gait is Gait.FAST)
gymnasium.register("Mine-v0", "__main__:Mine")

name = Reference.to(lambda: gymnasium.make("Mine-v0"))
there, here = (source_of(name, num_workers=n).open(1, 1) for n in (1, 0))
there.reset(); there.set_attr("gait", Gait.FAST); play(there, 9)
print(here.load_state_dict(there.state_dict()), here.why_inexact(), play(here, 9) == play(there, 9))
"""


@pytest.mark.parametrize("how", ["-", "script.py"])
def test_workers_start_from_a_main_module_that_cannot_be_run_again(how):
    Path("script.py").write_text(SCRIPT)
    command = [sys.executable, how]
    result = subprocess.run(command, input=SCRIPT, capture_output=True, text=True, timeout=300)
    assert (result.stdout, result.stderr) == ("None None True\n", "")


def test_a_loop_that_is_left_after_calls_resumes_to_the_unbroken_hash():
    def go(folder, leave_at=None, **settings):
        config = tiny_config(log_dir=folder, engine="torch", resume=True, **settings)
        with Run(config, env=lambda: wrapped_dial()) as run:
            for update in run:
                run.envs.set_attr("stride", update.update)
                run.envs.call("lengthen", 2)
                if update.update == leave_at:
                    break
        return run.summary.weights_sha256

    go("cut", leave_at=2)
    assert go("cut", num_workers=1) == go("whole")
    assert read_json("cut/run.json")["resumes"][0]["exact"] is None  # nothing was done twice


def test_a_stock_environment_checks_its_actions_as_gymnasium_does():
    source = source_of("CartPole-v1", num_processes=1, num_workers=0)
    with closing(source.open(1, 1)) as envs:
        (used,), plain = envs.get_attr("action_space"), source.spec.action_space
    assert type(plain) is gymnasium.spaces.Discrete and used == plain
    for value in (*np.arange(-1, 3), 1, 2, 1.0, np.int8(1), np.uint64(1), np.array([1]), None):
        assert used.contains(value) == plain.contains(value)
