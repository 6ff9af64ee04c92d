import dataclasses
import re

import pytest

from a2c_ppo_acktr import Config, UsageError, load_config
from a2c_ppo_acktr.config.other_libraries import OURS


def test_their_names_get_ours(cli):
    assert "Here that is --num-env-steps." in cli("train", "--total-timesteps", 5)[2]
    assert "Here that is --lr-schedule linear." in cli("train", "--no-anneal-lr")[2]
    with pytest.raises(UsageError, match="for PPO, twice Stable-Baselines3's"):
        load_config(vf_coef=0.5)


def test_every_hint_names_flags_that_exist():
    settings = {field.name for field in dataclasses.fields(Config)}
    named = {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", " ".join(OURS.values()))}
    assert named - settings == {"config", "from_zoo", "video", "trials", "episodes"}
    assert not settings & OURS.keys()
