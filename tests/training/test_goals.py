"""Evaluation that decides: the best checkpoint, stopping early, other tasks, and ``evaluate``."""

import json

import pytest

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.runs.policies import read_policies
from tests.support.runs import progress, tiny_config, tiny_flags, tiny_run

REACH = {"env_name": "examples.curriculum:Reach", "env_kwargs": {"radius": 9}}
ENDLESS = {"env_name": "gymnasium.envs.classic_control:PendulumEnv"}


def best_update(folder="run"):
    return read_policies(folder, best=True)["trainer"]["updates"]


def test_the_final_update_is_evaluated_and_competes_for_best():
    class Scores:
        def on_update(self, run, update):
            if "eval_return" in update.metrics:
                update.metrics["eval_return"] = update.update

    a2c.train(tiny_config(log_dir="run", eval_interval=3, eval_episodes=1), callbacks=[Scores()])
    assert [(row["update"], row["eval_return"]) for row in progress("run")] == [
        ("3", "3"),
        ("4", "4"),
    ]
    assert best_update() == 4


@pytest.mark.parametrize(("best_by", "best"), [("score", 1), ("score:min", 3)])
def test_any_metric_can_choose_the_best(best_by, best):
    with a2c.Run(tiny_config(log_dir="run", best_by=best_by)) as run:
        for update in run:
            if update.update % 2:
                run.log({"score": -update.update})
    assert best_update() == best


def test_stop_at_finishes_early_and_a_higher_bar_goes_on():
    summary = tiny_run("run", stop_at="episodes>=1")
    assert summary.status == "finished" and summary.env_steps < 256
    assert a2c.resume("run") == summary
    assert (
        a2c.resume("run", stop_at="episodes>1e3").weights_sha256 == tiny_run("all").weights_sha256
    )


def test_a_few_lucky_episodes_do_not_end_a_run():
    tiny_run("run", stop_at="mean_return>0", num_env_steps=640, log_interval=1)
    *_, before, last = progress("run")
    assert int(before["episodes"]) < 10 <= int(last["episodes"])


def test_success_is_logged_unasked_and_evaluation_may_have_another_task(cli):
    tiny_run("run", eval_interval=4, eval_episodes=2, eval_env_kwargs={"radius": 0}, **REACH)
    (row,) = progress("run")
    assert (float(row["info/is_success"]), float(row["eval/is_success"])) == (1, 0)
    assert json.loads(cli("eval", "run", "--json")[1])["info/is_success"] == 0
    assert a2c.evaluate("run", 2, env_kwargs={"radius": 9})["info/is_success"] == 1


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"stop_at": "mean_return=3"}, "must look like"),
        ({"stop_at": "mean_return>=nan"}, "must look like"),
        ({"stop_at": "mean_retrun>3"}, "Did you mean mean_return"),
        ({"best_by": "info/speed"}, "needs --log-info"),
        ({"best_by": "explained_variance"}, "only for the log"),
        ({"best_by": "eval_return"}, "Add --eval-interval"),
        ({"log_info": "x:sum,x:max"}, "has x twice"),
    ],
)
def test_a_goal_that_cannot_be_met_is_refused(cli, settings, said):
    status, _, err = cli("train", *tiny_flags(**settings))
    assert status == 2 and said in err


def test_the_step_count_is_a_metric():
    assert tiny_run("run", stop_at="env_steps>=128").env_steps == 128


def test_a_policy_loaded_to_sample_is_evaluated_so():
    tiny_run("run")
    sampled = a2c.evaluate(a2c.load_policy("run", deterministic=False), 3)
    assert sampled == a2c.evaluate("run", 3, deterministic=False) != a2c.evaluate("run", 3)


def test_a_metric_that_never_comes_is_named(caplog):
    tiny_run("run", best_by="info/is_success")
    assert "no metric 'info/is_success'" in caplog.text and best_update() == 4


def test_evaluate_scores_a_folder_a_policy_and_a_run_alike(cli):
    with a2c.Run(tiny_config(log_dir="run")) as run:
        scores = [a2c.evaluate(run, episodes=3) for _ in run]
    assert run.summary.weights_sha256 == tiny_run("undisturbed").weights_sha256
    assert scores[-1] == a2c.evaluate("run", 3) == a2c.evaluate(a2c.load_policy("run"), 3)
    assert scores[-1] == json.loads(cli("eval", "run", "--episodes", 3, "--json")[1])


@pytest.mark.parametrize("steps", [10, 33])
def test_an_endless_task_gets_a_hint_and_is_cut_at_the_very_step(cli, monkeypatch, steps):
    assert "give it a time limit" in cli("train", *tiny_flags(log_dir="run", **ENDLESS))[2]
    monkeypatch.setattr("a2c_ppo_acktr.training.evaluation._SECONDS_BETWEEN_LINES", 0)
    _, out, err = cli("eval", "run", "--episodes", 2, "--eval-max-steps", steps, "--json")
    assert json.loads(out)["lengths"] == [steps] * 2 and "0 of 2 episodes done" in err


def test_the_hinted_time_limit_works():
    limit = 'gymnasium.wrappers:TimeLimit {"max_episode_steps": 7}'
    tiny_run("run", wrapper=[limit], **ENDLESS)
    assert progress("run")[-1]["mean_length"] == "7"
