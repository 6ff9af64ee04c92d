"""Algorithms and reward transforms from the user's own file."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.core.types import MAIN_GROUP
from tests.support import methods
from tests.support.runs import (
    ROOT,
    crash,
    last_resume,
    progress,
    read_json,
    tiny_flags,
    tiny_run,
    tiny_trainer,
    updates_of,
)

METHODS = "tests.support.methods"
PETTINGZOO = {"env_backend": "pettingzoo", "env_name": "mpe2.simple_tag_v4:parallel_env"}
CASES = {
    "every kind of state": {"algo": f"{METHODS}:Restless"},
    "recurrent": {"algo": f"{METHODS}:Restless", "recurrent_policy": True, "recurrent_size": 8},
    "many agents": {"algo": f"{METHODS}:Restless", "reward_transform": [methods.Bonus]}
    | PETTINGZOO
    | {"num_env_steps": 1024},
    "own state_dict": {"algo": methods.Forgetful},
    "from the base": {"algo": methods.Reinforce},
    "transforms": {"reward_transform": [f"{METHODS}:Bonus", methods.Halved]},
    "surrogate": {"algo": "examples.surrogate:Rollback", "lr": 0.01},
    "rnd": {"reward_transform": ["examples.rnd:RND"]},
    "ppg": {"algo": "examples.ppg:Phasic", "algo_kwargs": {"interval": 3}},
    "recurrent ppg": {"algo": "examples.ppg:Phasic", "algo_kwargs": {"interval": 3}}
    | {"recurrent_policy": True, "env_name": "Pendulum-v1"},
    "curriculum": {"env_name": "examples.curriculum:Reach", "env_kwargs": {"radius": 9}}
    | {"callback": ["examples.curriculum:Curriculum"], "callback_kwargs": {"threshold": -1}},
    "adaptive rate": {"lr_schedule": "adaptive"},
    "muon": {"optimiser": "muon", "weight_decay": 0.1, "surrogate": "spo"},
}
PLUGGED_IN = ("algo", "reward_transform", "callback", "lr_schedule", "optimiser")


@pytest.fixture(autouse=True)
def _examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


@pytest.mark.parametrize("case", CASES)
def test_it_counts_and_resumes_to_the_unbroken_hash(case):
    unbroken = tiny_run("run", save_interval=2, keep_checkpoints=9, **CASES[case]).weights_sha256
    plain = {name: value for name, value in CASES[case].items() if name not in PLUGGED_IN}
    assert unbroken != tiny_run("plain", **plain).weights_sha256
    crash()
    assert a2c.resume("run").weights_sha256 == unbroken
    assert (last_resume()["exact"], last_resume()["inexact_because"]) == (True, [])


def test_the_total_that_loss_returns_is_what_is_optimised():
    def gradient(**settings):
        fixed = {"ppo_epoch": 1, "num_mini_batch": 1, "lr": 0, "max_grad_norm": 1e9}
        with tiny_trainer(engine="torch", **fixed, **settings) as trainer:
            trainer.start()
            trainer.update()
            weight = trainer.policies[MAIN_GROUP].actor[0].weight
            return weight.grad, weight.detach()

    (plain, weight), (decayed, _) = (
        gradient(),
        gradient(algo=methods.Decayed, algo_kwargs={"decay": 3}),
    )
    torch.testing.assert_close(decayed - plain, 6 * weight)


def test_its_keywords_are_stored_and_its_metrics_become_columns():
    transforms = {"reward_transform": [methods.Bonus, methods.Halved]}
    transforms |= {"reward_transform_kwargs": {"bonus": 0, "factor": 0.25}}
    tiny_run("run", algo=methods.Decayed, algo_kwargs={"decay": 0.5}, **transforms)
    stored, (row,) = read_json("run/run.json")["config"], progress("run")
    assert (stored["algo"], stored["algo_kwargs"]) == (f"{METHODS}:Decayed", {"decay": 0.5})
    assert float(row["size"]) > 0 and (row["calls"], row["mean_reward"]) == ("4", "0.25")


def test_a_subclass_takes_its_bases_preset_and_defaults():
    assert a2c.load_config(preset="mujoco", algo=f"{METHODS}:Decayed").num_steps == 256
    assert a2c.Config(algo=a2c.PPO).algo == "ppo"
    tiny_run("run", algo=f"{METHODS}:Decayed")
    assert read_json("run/run.json")["config"]["advantage_norm"] == "rollout"


def test_a_head_that_trains_less_often_keeps_its_own_count_of_steps():
    with tiny_trainer(algo=methods.Restless) as trainer:
        trainer.start()
        list(updates_of(trainer))
        state = trainer.learners[MAIN_GROUP].algorithm.optimiser.state_dict()
    own = {"own.head.weight": 8, "own.head.bias": 8, "own.scale": 8}
    assert (state["steps"], state["fewer_steps"]) == (16, own)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"algo": "nowhere:Mine"}, "there is no module 'nowhere'"),
        ({"algo": f"{METHODS}:Decayd"}, "Did you mean Decayed"),
        ({"algo": f"{METHODS}:Bonus"}, "Bonus must be a subclass of a2c_ppo_acktr.PPO"),
        ({"algo": "a2c_ppo_acktr:Algorithm"}, "must define loss"),
        ({"algo": f"{METHODS}:Decayed", "algo_kwargs": {"dekay": 1}}, "'dekay'. It takes decay"),
        ({"reward_transform": f"{METHODS}:Decayed"}, "subclass of a2c_ppo_acktr.RewardTransform"),
        (
            {"reward_transform": f"{METHODS}:Bonus,{METHODS}:Halved"}
            | {"reward_transform_kwargs": {"x": 1}},
            "neither Bonus nor Halved names a keyword 'x'",
        ),
        ({"callback": f"{METHODS}:Bonus"}, "must be a class with on_update"),
        ({"callback": f"{METHODS}:Heavier", "callback_kwargs": {"x": 1}}, "no keyword 'x'"),
        ({"algo": f"{METHODS}:HoldsAnIterator"}, "HoldsAnIterator.thing holds"),
    ],
)
def test_a_class_that_does_not_fit_is_refused_by_name_before_any_work(cli, settings, said):
    status, _, err = cli("train", *tiny_flags(log_dir="run", **settings))
    assert status == 2 and said in err
    assert not Path("run").exists()


def test_an_exception_shows_the_users_line_and_leaves_a_whole_checkpoint(cli):
    flags = tiny_flags(log_dir="run", algo=f"{METHODS}:Breaks", save_interval=1)
    status, _, err = cli("train", *flags)
    assert status == 1 and 'raise ZeroDivisionError("my own mistake")' in err
    assert "a2c_ppo_acktr/" not in err
    assert read_json("run/summary.json")["status"] == "failed"
    assert cli("eval", "run", "--episodes", 1)[0] == 0


def test_a_resume_notices_an_edit_but_not_a_comment_and_playing_needs_no_source(cli, caplog):
    def write(text):
        Path("mine.py").write_text(
            f"import a2c_ppo_acktr as a2c\nclass Mine(a2c.PPO):\n    {text}\n"
        )
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()

    for folder, edit, exact in (("a", "x = 1  # why", True), ("b", "x = 200", None)):
        write("x = 1")
        tiny_run(folder, algo="mine:Mine", save_interval=2)
        crash(folder)
        write(edit)
        a2c.resume(folder)
        assert read_json(f"{folder}/run.json")["resumes"][0]["exact"] == exact
        assert ("Mine.x has changed" in caplog.text) != bool(exact)
    Path("mine.py").unlink()
    del sys.modules["mine"]
    for command in (
        "eval a --episodes 1",
        "plot a --out a.png",
        "report a",
        "export a --out a.pt2",
    ):
        assert cli(*command.split())[0] == 0
