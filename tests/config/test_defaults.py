"""Where the settings that are not given come from."""

import dataclasses
import pickle
from pathlib import Path

import pytest

import arguments
from a2c_ppo_acktr import PPO, Algorithm, Config, load_config, train
from a2c_ppo_acktr.config.files import override, to_toml
from a2c_ppo_acktr.training.plan import plan
from tests.support.runs import read_json


def planned(**settings):
    return plan(load_config(**{"env_name": "CartPole-v1", "num_workers": 0} | settings)).config


def test_the_default_is_ppo_with_settings_for_the_kind_of_task():
    vectors, screens = planned(), planned(env_name="PongNoFrameskip-v4")
    assert (vectors.algo, vectors.use_gae, vectors.lr_schedule) == ("ppo", True, "linear")
    assert vectors.rollout_size // vectors.minibatches >= 64
    assert (screens.lr, screens.clip_param, screens.ppo_epoch) == (2.5e-4, 0.1, 4)
    assert planned(env_name="PongNoFrameskip-v4", ppo_epoch=vectors.ppo_epoch).ppo_epoch > 4
    assert planned(env_name="Pendulum-v1").recompute_advantages > vectors.recompute_advantages
    assert planned(use_linear_lr_decay=False).lr_schedule == "constant"


def test_the_rollout_keeps_its_size_and_fits_the_budget():
    assert Config(num_processes=1).rollout_size == Config().rollout_size
    assert Config(num_processes=4096).num_steps == 32
    assert Config(num_processes=2, num_env_steps=6).minibatches == 6


def test_upstreams_defaults_stay_with_its_command_and_its_preset():
    for found in (arguments.get_args([]), load_config(preset="upstream")):
        assert (found.algo, found.num_processes, found.num_steps) == ("a2c", 16, 5)
        assert (found.lr, found.use_gae, found.entropy_coef) == (7e-4, False, 0.01)
    ppo = planned(preset="upstream", algo="ppo")
    assert (ppo.rollout_size, ppo.minibatches, ppo.ppo_epoch) == (1024, 4, 4)
    assert ppo.lr_schedule == "constant"
    Path("own.toml").write_text('preset = "classic"')
    assert arguments.get_args(["--config", "own.toml"]).gamma == 0.98


def test_a_preset_builds_on_upstreams_values():
    config = planned(preset="cartpole", algo="acktr")
    assert (config.lr, config.advantage_norm, config.kfac_kl_clip) == (0.25, "none", 0.001)
    assert planned(preset="classic").log_std_init == 0


@pytest.mark.parametrize("preset", [None, "cartpole"])
def test_a_written_file_leaves_the_same_settings_to_the_task(preset):
    config = load_config(preset=preset, algo="acktr")
    Path("a.toml").write_text(to_toml(config))
    again = load_config(file="a.toml")
    assert (again, again.automatic) == (config, config.automatic)


def test_an_algorithms_own_defaults_win():
    class Slow(PPO):
        defaults = PPO.defaults | {"lr": 1e-5}

    assert planned(algo=Slow).lr == 1e-5 and planned(algo=Slow).use_gae


def test_an_algorithm_that_is_no_ppo_gets_only_the_defaults_that_it_can_take():
    class Own(Algorithm):
        def loss(self, batch):
            raise NotImplementedError

    config = planned(env_name="Pendulum-v1", algo=Own)
    assert (config.minibatches, config.recompute_advantages) == (16, False)


def test_given_names_are_those_that_the_user_chose():
    config = load_config(preset="control", layer_norm=False)
    assert config.given == pickle.loads(pickle.dumps(config)).given == {"layer_norm"}
    assert override(config, {"seed": 1}).given == {"layer_norm", "seed"}
    assert dataclasses.replace(config, activation="elu").given == {"layer_norm", "activation"}
    assert Config(activation="tanh").given == {"activation"}


def test_a_resume_keeps_the_values_that_nobody_chooses():
    run = {"env_name": "CartPole-v1", "num_workers": 0, "log_dir": "run", "engine": "torch"}
    train(Config(**run, num_env_steps=64, num_steps=4, ppo_epoch=1))
    train(Config(**run, num_env_steps=128, resume=True))
    assert read_json("run/run.json")["resumes"][0]["changes"] == {"num_env_steps": [64, 128]}
