"""Logged infos, from an environment's dictionaries to an episode's numbers."""

from contextlib import closing

import numpy as np
import pytest

from tests.envs.pettingzoo.test_pettingzoo import game, step
from tests.support.envs import Counting
from tests.support.games import Farm
from tests.support.runs import tiny_trainer


class Talkative(Counting):
    def step(self, action):
        *result, _ = super().step(action)
        info = {"at": self.steps, "sum": np.float32(self.steps), "mean": np.array([self.steps])}
        info |= {"max": -self.steps, "word": "3", "nan": np.nan}
        info |= {"opening": 2} if self.steps == 1 else {}
        info |= {"is_success": np.bool_(self.steps > 2)} if self.episode % 2 else {}
        return *result, info


class TalkativeFarm(Farm):
    def step(self, actions):
        *result, _ = super().step(actions)
        infos = {agent: {"time": self.time, "steps": 1} for agent in actions}
        return *result, infos | {"fox_0": infos["fox_0"] | {"is_success": self.time == 6}}


def collected(rollouts=2, **settings):
    with tiny_trainer(env_name=f"{__name__}:Talkative", engine="torch", **settings) as trainer:
        trainer.collector.reset()
        return [e for _ in range(rollouts) for e in trainer.collector.collect(16).episodes]


@pytest.mark.parametrize("workers", [0, 1])
def test_each_reduction(workers, caplog):
    keys = ("at", "sum:sum", "mean:mean", "max:max", "opening:mean")
    episodes = collected(log_info=keys, num_workers=workers)
    for episode in episodes:
        n, infos = episode.length, dict(episode.infos)
        assert infos.pop("is_success", n > 2) == (n > 2)
        total = n * (n + 1) / 2
        assert infos == {"at": n, "sum": total, "mean": total / n, "max": -1, "opening": 2}
    assert {episode.infos.get("is_success") for episode in episodes} == {None, 0.0, 1.0}
    assert "info" not in caplog.text


def test_success_needs_no_flag():
    assert {key for episode in collected() for key in episode.infos} == {"is_success"}


@pytest.mark.parametrize("rollouts", [1, 8])
def test_a_key_that_gives_no_number_is_named_once(rollouts, caplog):
    episodes = collected(rollouts, log_info=("typo", "word:sum", "nan"))
    assert {key for episode in episodes for key in episode.infos} == {"is_success"}
    for phrase in ("has had 'typo'", "info['word'] is not", "info['nan'] is not"):
        assert caplog.text.count(phrase) == 1


def test_running_sums_survive_a_restore():
    settings = {"env_name": f"{__name__}:Talkative", "log_info": ("sum:sum",), "engine": "torch"}
    with tiny_trainer(**settings) as first, tiny_trainer(**settings) as second:
        first.collector.reset()
        first.collector.collect(16)
        state = first.collector.envs.state_dict()
        for slot in state["slots"]:
            slot["actions"] = None  # as for an environment that saves itself
        assert any(slot["length"] for slot in state["slots"])
        assert second.collector.envs.load_state_dict(state) is None
        for episode in second.collector.collect(16).episodes:
            assert episode.infos["sum"] == episode.length * (episode.length + 1) / 2


def test_a_round_has_the_mean_over_its_agents_also_after_a_restore():
    source = game(f"{__name__}:TalkativeFarm", log_info=("time", "steps:sum"), num_processes=1)
    with closing(source.open(0, 1)) as first, closing(source.open(0, 1)) as second:
        first.reset()
        for _ in range(4):
            step(first)
        assert second.load_state_dict(first.state_dict()) is None
        step(second), step(second)
        (result,) = second.finished_rounds()
    assert result.infos == {"is_success": 1, "time": (6 + 3 + 6 + 4 + 6) / 5, "steps": 20 / 5}
    assert result.of_group("hen").infos == result.infos
