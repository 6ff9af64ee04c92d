"""A setting counts, or the run says that it does not; and automatic ones stay automatic."""

import dataclasses
import pickle
import tomllib

import pytest
import yaml

from a2c_ppo_acktr import A2C, Config, UsageError, load_config
from a2c_ppo_acktr.config.files import preset_names, to_toml
from a2c_ppo_acktr.training.plan import plan
from tests.support.runs import read_json, tiny_flags, tiny_run

UNUSED = [
    ({"use_gae": False}, {"gae_lambda": 0.5}),
    ({}, {"alpha": 0.5}),
    ({}, {"kfac_damping": 0.5}),
    ({}, {"gail_lr": 0.5}),
    ({}, {"desired_kl": 0.5}),
    ({}, {"log_std_init": -1}),
    ({}, {"cnn": "nature"}),
    ({}, {"eval_episodes": 3}),
    ({}, {"learn_slots": 1}),
    ({}, {"algo_kwargs": {"x": 1}}),
    ({}, {"cuda_deterministic": True}),
    ({"ppo_epoch": 1}, {"target_kl": 1e-9}),
    ({"algo": "a2c"}, {"clip_param": 0.01}),
    ({"algo": "a2c"}, {"surrogate": "spo"}),
    ({"algo": "acktr"}, {"max_grad_norm": 1e-3}),
    ({"algo": "acktr"}, {"weight_decay": 1}),
    ({"hidden_sizes": ()}, {"activation": "relu"}),
    ({"minibatch_size": 8}, {"num_mini_batch": 3}),
    ({"normalize_obs": False}, {"warmup_steps": 99}),
]


@pytest.mark.parametrize(("base", "change"), UNUSED, ids=str)
def test_what_is_said_to_have_no_effect_has_none(base, change, caplog):
    base, (name,) = base | {"engine": "torch"}, change
    expected = tiny_run("a", **base).weights_sha256
    caplog.clear()
    assert tiny_run("b", **base | change).weights_sha256 == expected
    (notice,) = (each for each in caplog.messages if f"--{name.replace('_', '-')}" in each)
    assert "no effect" in notice and name in read_json("b/run.json")["unused_settings"]


def test_a_flag_is_named_even_at_its_default(cli):
    err = cli("train", *tiny_flags(use_gae=False, gae_lambda=Config.gae_lambda))[2]
    assert err.count("--gae-lambda has no effect without --use-gae") == 1


@pytest.mark.parametrize("algo", ["ppo", "a2c", "acktr"])
@pytest.mark.parametrize("preset", preset_names())
def test_a_preset_holds_nothing_unused(preset, algo, caplog):
    plan(load_config(preset=preset, algo=algo, num_workers=0))
    assert "no effect" not in caplog.text


@pytest.mark.parametrize("name", ["ppo_epoch", "frame_stack", "gail_epoch"])
def test_a_huge_count_is_refused_with_its_limit(name):
    with pytest.raises(UsageError, match="past its limit"):
        tiny_run("run", **{name: 10**9})


def test_an_unset_rate_follows_the_algorithm_through_copies_and_files():
    rate = Config().lr
    assert dataclasses.replace(Config(), algo="acktr").lr == 0.25 != rate
    assert dataclasses.replace(Config(lr=rate), algo="acktr").lr == rate
    assert dataclasses.replace(pickle.loads(pickle.dumps(Config())), algo="acktr").lr == 0.25
    assert yaml.safe_load(yaml.safe_dump(dataclasses.asdict(Config())))["lr"] == rate
    assert "lr" not in tomllib.loads(to_toml(Config()))
    assert tomllib.loads(to_toml(Config(lr=rate)))["lr"] == rate


def test_batch_size_is_pointed_to_the_minibatch(cli):
    assert "--minibatch-size" in cli("train", "--batch-size", 64)[2]


def test_a_setting_that_ones_own_algorithm_reads_counts():
    class Clipped(A2C):
        def loss(self, batch):
            return super().loss(batch._replace(advantages=batch.advantages.clamp(self.clip_param)))

    unused = plan(Config(algo=Clipped, env_name="CartPole-v1", num_workers=0)).unused
    assert "clip_param" not in unused and "clip_value_loss" in unused
