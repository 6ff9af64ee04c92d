"""``--init-from``."""

import shutil
from pathlib import Path

import pytest
import torch
from stable_baselines3 import PPO

from a2c_ppo_acktr import load_config, train
from a2c_ppo_acktr.runs.policies import read_policies, read_policy
from a2c_ppo_acktr.training.run import train_until
from tests.support.runs import ENVS, ROOT, TINY, read_json, tiny_config, tiny_flags, tiny_run

TASK = {"env_name": "Pendulum-v1"}


@pytest.mark.parametrize("engine", ["torch", "compiled"])
def test_it_starts_from_the_weights_statistics_and_network(engine, caplog):
    source = tiny_run("source", hidden_sizes=(8,), activation="relu", **TASK)
    own = {"lr": 0, "freeze_obs_stats": True, "seed": 5, "algo": "a2c", "engine": engine}
    summary = tiny_run("run", init_from="source", **own, **TASK)
    assert summary.weights_sha256 == source.weights_sha256
    assert "Taking --activation relu" in caplog.text
    (scaling,) = read_policies("run")["trainer"]["learners"]["agent"]["rewards"]
    assert scaling["moments"]["count"].item() == pytest.approx(512)


def test_a_typed_flag_wins_even_if_it_is_the_default(cli):
    tiny_run("source", activation="relu", engine="torch")
    flags = tiny_flags(log_dir="run", init_from="source", activation="tanh", engine="torch")
    assert "was trained with --activation relu" in cli("train", *flags)[2]
    assert read_policy("run").config.activation == "tanh"


@pytest.mark.parametrize(
    "own",
    [
        {"normalize_reward": False, "clip_rewards": True},
        {"env_name": f"{ENVS}:nested", "critic_keys": ("secret",)},
        {"hidden_sizes": (8,), "activation": "tanh", "layer_norm": False},
    ],
    ids=str,
)
def test_what_belongs_to_the_weights_beats_the_preset(own):
    tiny_run("source", engine="torch", **own)
    task = TINY | {"env_name": own.get("env_name", "CartPole-v1"), "engine": "torch"}
    train(load_config(**task | {"preset": "control"}, log_dir="run", init_from="source"))
    assert {name: getattr(read_policy("run").config, name) for name in own} == own


@pytest.mark.parametrize("command", ["train --init-from", "eval"])
def test_a_model_of_stable_baselines3_is_sent_to_import(cli, command):
    PPO("MlpPolicy", "CartPole-v1").save("model.zip")
    status, _, err = cli(*command.split(), "model.zip")
    assert status == 2 and "a2c-ppo import" in err


def test_a_policy_file_and_an_earlier_releases_run_bring_the_scale_of_their_rewards():
    def count(run):
        return read_policies(run)["policies"]["agent"]["return_statistics"]["count"].item()

    tiny_run("source", save_dir="models", **TASK)
    tiny_run("run", init_from="models/ppo/Pendulum-v1.pt", **TASK)
    assert count("run") == pytest.approx(512)
    earlier = shutil.copytree(ROOT / "tests/data/runs/v1-ppo", "earlier")
    tiny_run("later", init_from=earlier)
    assert count("later") == pytest.approx(count(earlier) + 256)


def test_statistics_move_on_and_exploration_can_start_again():
    tiny_run("source", **TASK)
    tiny_run("run", init_from="source", lr=0, reset_log_std=True, log_std_init=-2, **TASK)
    then, now = read_policy("source").weights, read_policy("run").weights
    assert now["log_std"].tolist() == [-2] and torch.equal(
        now["actor.0.weight"], then["actor.0.weight"]
    )
    assert now["scaler.moments.0.count"] == pytest.approx(then["scaler.moments.0.count"] + 256)


@pytest.mark.parametrize("source", ["run", "run/checkpoints/best.pt"])
def test_the_source_is_recorded_and_never_overwritten(cli, source):
    trained = tiny_run("run").weights_sha256
    status, _, err = cli("train", *tiny_flags(log_dir="run", init_from=source), "--overwrite")
    assert status == 2 and "would delete" in err
    tiny_run("next", init_from="run")
    assert read_json("next/run.json")["init_from_sha256"] == trained


def test_it_resumes_without_its_source():
    tiny_run("source", hidden_sizes=(8,), activation="relu")
    unbroken = tiny_run("whole", init_from="source").weights_sha256
    train_until(tiny_config(log_dir="run", init_from="source"), 128)
    shutil.rmtree("source")
    assert tiny_run("run", init_from="source", resume=True).weights_sha256 == unbroken
    assert read_json("run/run.json")["resumes"][0]["exact"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"hidden_sizes": "64,32"}, "actor.2.weight: (64, 64) there, (32, 64) here"),
        ({"hidden_sizes": "8"}, "It has --hidden-sizes 64 64: leave yours out"),
        ({"env_name": "Acrobot-v1"}, "critic.0.weight: (64, 4) there, (64, 6) here"),
        ({"init_from": "nowhere"}, "--init-from: There is no run folder"),
    ],
)
def test_what_does_not_fit_is_listed(cli, settings, said):
    tiny_run("source")
    status, _, err = cli(
        "train", *tiny_flags(**{"log_dir": "run", "init_from": "source"} | settings)
    )
    assert status == 2 and said in err and not Path("run").exists()
