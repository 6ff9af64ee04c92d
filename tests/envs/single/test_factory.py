import sys
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from a2c_ppo_acktr import Config, UsageError
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.single.factory import make_factory
from tests.support.continuations import play, source_of

LAB = """
import gymnasium
from tests.support.envs import CueRecall

gymnasium.register("LabCue-v0", lambda delay: CueRecall(delay), kwargs={"delay": 1})

def cue(delay=1):
    return CueRecall(delay)

class PayOne(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 1.0

def tenfold(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 10 * reward)

def forgetful(env=None):
    pass

def the_class():
    return CueRecall

def batch():
    return gymnasium.make_vec("CartPole-v1", 2)
"""


@pytest.fixture(autouse=True)
def _lab_module(monkeypatch):
    Path("lab.py").write_text(LAB)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("lab", None)
    gymnasium.registry.pop("LabCue-v0", None)


@pytest.mark.parametrize(
    ("given", "runs"),
    [
        ("CartPole", "CartPole-v1"),
        ("Reacher-v2", "Reacher-v4"),
        ("Hopper-v3", "Hopper-v4"),
        ("Pusher-v2", "Pusher-v5"),
        ("LunarLander-v3", "LunarLander-v3"),
        ("dm.ball_in_cup.catch", "dm_control/ball_in_cup-catch-v0"),
        ("ALE/Pong", "ALE/Pong-v5"),
        ("ale_py:ALE/Pong-v5", "ale_py:ALE/Pong-v5"),
        ("lab:LabCue", "lab:LabCue-v0"),
    ],
)
def test_the_recipe_names_the_id_that_really_runs(given, runs, caplog):
    factory = make_factory(Config(env_name=given))
    assert (factory.name, factory.atari) == (runs, "Pong" in given)
    assert ("mujoco-py" in caplog.text) == given.startswith(("Reacher", "Hopper", "Pusher"))


@pytest.mark.parametrize("name", ["lab:LabCue-v0", "lab:cue"])
def test_the_users_code_arguments_and_wrappers_reach_a_worker(name):
    settings = {"env_kwargs": {"delay": 2}, "wrapper": ("lab:PayOne", "lab:tenfold")}
    with closing(source_of(name, num_workers=1, **settings).open(1, 1)) as envs:
        packet = envs.reset()[0][MAIN_GROUP]
        play(envs, 3)
        assert np.array_equal([packet.game_over, packet.length, packet.score], [[1], [3], [30]])


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("cartpole-v1", "CartPole-v1"),
        ("PongNoFramskip-v4", "PongNoFrameskip-v4"),
        ("ALE/Brekout-v5", "ALE/Breakout-v5"),
        ("dm.cheetah.runn", "dm_control/cheetah-run-v0"),
        ("HopperBuletEnv-v0", "HopperBulletEnv-v0"),
        ("Minigrid-Empty-8x8-v0", "MiniGrid-Empty-8x8-v0"),
        ("MinAtr/Freeway-v1", "MinAtar/Freeway-v1"),
        ("popgym-RepeatFirstEsy-v0", "popgym-RepeatFirstEasy-v0"),
        ("lab:LabQue-v0", "LabCue-v0"),
        ("lab:the_clas", "the_class"),
        ("tests.support.old_gym:OldWolk-v0", "OldWalk-v0"),
    ],
)
def test_a_mistyped_id_offers_the_nearest(given, meant):
    with pytest.raises(UsageError, match=f"Did you mean {meant}"):
        make_factory(Config(env_name=given))


def test_a_mistyped_id_exits_with_2(cli):
    status, _, errors = cli("train", "--env-name", "PongNoFramskip-v4")
    assert (status, "Did you mean PongNoFrameskip-v4" in errors) == (2, True)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("brax/ant", {}, "add --env-backend tensor"),
        ("not an id!", {}, "there is no environment 'not an id!'"),
        ("nowhere:Cue-v0", {}, "there is no module 'nowhere'"),
        ("lab:forgetful", {}, "returned None, which is not an environment"),
        ("lab:the_class", {}, "returned the class CueRecall"),
        ("lab:batch", {}, "--env-backend vector"),
        ("lab:cue", {"env_kwargs": {"dely": 1}}, "cannot be built with the arguments"),
        ("lab:cue", {"env_kwargs": {"render_mode": "human"}}, "takes no render_mode"),
        ("lab:cue", {"wrapper": ("lab:forgetful",)}, "--wrapper forgetful returned None"),
        ("lab:cue", {"wrapper": ("lab:PayOn",)}, "Did you mean PayOne"),
        ("lab:cue", {"wrapper": ("PayOne",)}, "must look like module:Name"),
    ],
)
def test_what_is_not_an_environment_is_refused(name, settings, message):
    with pytest.raises(UsageError, match=message):
        source_of(name, **settings)
