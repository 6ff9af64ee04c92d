"""The loop in the user's hands, and callbacks."""

from pathlib import Path

import gymnasium
import numpy as np
import pandas
import pytest

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.training.run import train_until
from tests.support.methods import Heavier, StopsAt
from tests.support.runs import (
    episodes,
    progress,
    read_json,
    run_python,
    tiny_config,
    tiny_flags,
    tiny_run,
)

METHODS = "tests.support.methods"


def leave_after(updates, config, **options):
    with a2c.Run(config, **options) as run:
        for update in run:
            if update.update == updates:
                break
    return run.summary


def last_resume(folder="run"):
    return read_json(f"{folder}/run.json")["resumes"][-1]


def test_an_empty_loop_is_train():
    with a2c.Run(tiny_config(log_dir="loop")) as run:
        updates = list(run)
    assert [each.env_steps for each in updates] == [64, 128, 192, 256]
    assert run.summary.status == "finished"
    assert run.summary.weights_sha256 == tiny_run("train").weights_sha256
    scores = [episode.score for each in updates for episode in each.episodes]
    assert scores == [score for score, _ in episodes("loop")]
    assert updates[-1].metrics["mean_return"] == pytest.approx(np.mean(scores))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_left_after_set_attr_resumes_to_the_unbroken_hash(workers):
    def loop(folder, leave=None, **settings):
        with a2c.Run(tiny_config(log_dir=folder, lr_schedule="linear", **settings)) as run:
            for update in run:
                if update.update == 2:
                    run.envs.set_attr("gravity", 30.0)
                if update.update == leave:
                    break
            assert run.envs.get_attr("gravity") == [30.0] * 4
        return run.summary

    unbroken = loop("whole").weights_sha256
    assert unbroken != tiny_run("plain", lr_schedule="linear").weights_sha256
    assert loop("run", leave=2).status == "interrupted"
    assert a2c.resume("run", num_workers=workers).weights_sha256 == unbroken
    assert read_json("run/run.json")["driven_by_script"]
    assert last_resume()["exact"] is None and episodes("run") == episodes("whole")


def test_a_second_loop_goes_on_where_the_first_was_left():
    with a2c.Run(tiny_config(log_dir="run")) as run:
        assert next(run).update == 1
        assert [update.update for update in run] == [2, 3, 4]
    assert run.summary.weights_sha256 == tiny_run("whole").weights_sha256


def test_what_is_logged_between_rows_reaches_the_next_one():
    with a2c.Run(tiny_config(log_dir="run", log_interval=2)) as run:
        for update in run:
            if update.update == 1:
                run.log({"once": np.float32(2), "flag": True})
            if update.update == 3:
                run.log({"late": 5})
                break
    first, last = progress("run")
    assert (float(first["once"]), float(first["flag"]), first["late"]) == (2, 1, "")
    assert (last["update"], last["once"], float(last["late"])) == ("3", "", 5)
    a2c.resume("run")
    assert [(row["update"], row["late"]) for row in progress("run")] == [("2", ""), ("4", "5")]


@pytest.mark.parametrize(
    ("metrics", "said"), [({"x": "3"}, "x must be one number"), ({"lr": 1}, "the run logs it")]
)
def test_a_bad_metric_is_refused(metrics, said):
    with a2c.Run(tiny_config(log_dir="run")) as run, pytest.raises(a2c.UsageError, match=said):
        run.log(metrics)


def test_an_exception_in_the_loop_is_the_users_and_leaves_the_last_checkpoint():
    config = tiny_config(log_dir="run", save_interval=1)
    with pytest.raises(KeyError, match="mine"), a2c.Run(config) as run:
        for update in run:
            if update.update == 3:
                raise KeyError("mine")
    assert run.summary.status == "failed"
    assert a2c.resume("run").weights_sha256 == tiny_run("whole").weights_sha256
    assert last_resume()["env_steps"] == 128


def test_a_run_that_is_not_open_says_how_to_open_it():
    with pytest.raises(a2c.UsageError, match="with Run"):
        next(a2c.Run(tiny_config()))


def test_a_callbacks_state_and_draws_survive_a_resume(cli):
    unbroken = a2c.train(tiny_config(log_dir="whole"), callbacks=[Heavier(5)]).weights_sha256
    leave_after(2, tiny_config(log_dir="run"), callbacks=[Heavier(5)])
    assert a2c.resume("run", callbacks=[Heavier(5)]).weights_sha256 == unbroken
    assert last_resume()["exact"] is None and len(last_resume()["inexact_because"]) == 1
    named = tiny_flags(log_dir="cli", callback=f"{METHODS}:Heavier", callback_kwargs={"by": 5})
    assert unbroken in cli("train", *named)[1]


def test_a_resume_says_when_a_callback_is_missing(caplog):
    class Counts:
        count = 0

        def on_update(self, run, update):
            self.count += 1

    leave_after(2, tiny_config(log_dir="run"), callbacks=[Heavier(), Counts()])
    a2c.resume("run", callbacks=[Counts()], drop_callbacks=True)
    assert "Heavier was not given again" in caplog.text
    assert not last_resume()["exact"]


def test_a_stopped_run_has_finished_until_its_reason_is_gone():
    config = tiny_config(log_dir="run", eval_interval=10, eval_episodes=1)
    summary = a2c.train(config, callbacks=[StopsAt(2)])
    assert (summary.status, summary.env_steps) == ("finished", 128)
    assert progress("run")[-1]["eval_return"]
    assert a2c.resume("run", callbacks=[StopsAt(2)]) == summary
    Path("run/summary.json").unlink()  # as if it had crashed just before
    assert a2c.resume("run", callbacks=[StopsAt(2)]).weights_sha256 == summary.weights_sha256
    assert a2c.resume("run", drop_callbacks=True).weights_sha256 == tiny_run("whole").weights_sha256


class Priced(gymnasium.Wrapper):
    def __init__(self, prices):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.price = float(np.asarray(prices).sum())

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward * self.price, *rest


def test_a_closure_is_an_environment_and_must_be_given_again(caplog):
    frame = pandas.DataFrame({"price": [1.0, 2.0]})

    def make():
        return Priced(frame)

    unbroken = a2c.train(tiny_config(log_dir="whole"), env=make)
    assert all(score == 3 * length for score, length in episodes("whole"))
    assert "Only this script" in caplog.text
    leave_after(2, tiny_config(log_dir="run"), env=make)
    for call in (a2c.resume, a2c.evaluate):
        with pytest.raises(a2c.UsageError, match="give it again as env="):
            call("run")
    assert a2c.resume("run", env=make).weights_sha256 == unbroken.weights_sha256
    with pytest.raises(a2c.UsageError, match="Pass its class"):
        a2c.train(tiny_config(), env=make())


def test_arguments_may_hold_data_and_a_resume_notices_other_data():
    def kwargs(*prices):
        return {"prices": pandas.DataFrame({"price": prices})}

    for folder, again, exact in (("same", (1.0, 2.0), None), ("other", (2.0, 1.0), False)):
        leave_after(2, tiny_config(log_dir=folder, env_kwargs=kwargs(1.0, 2.0)), env=Priced)
        with pytest.raises(a2c.UsageError, match="DataFrame as 'prices'"):
            a2c.resume(folder, env=Priced)
        a2c.resume(folder, env=Priced, env_kwargs=kwargs(*again))
        assert last_resume(folder)["exact"] == exact


SCRIPT = """
import gymnasium, a2c_ppo_acktr as a2c
from a2c_ppo_acktr.training.run import train_until
from tests.support.runs import tiny_config

class Pole(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

class Mine(a2c.PPO):
    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return 2 * loss, metrics

whole = a2c.train(tiny_config(algo=Mine, log_dir="whole"), env=Pole)
with a2c.Run(tiny_config(algo=Mine, log_dir="run", num_workers=2), env=Pole) as run:
    next(run)
print(a2c.resume("run", num_workers=1).weights_sha256 == whole.weights_sha256)
"""


def test_classes_of_a_notebook_train_and_resume_there_and_elsewhere_only_play(cli):
    result = run_python("-c", SCRIPT)  # like a notebook, it has no file
    assert result.stdout == "True\n", result.stderr
    assert "Only this script or notebook" in result.stderr and last_resume()["exact"] is None
    status, _, err = cli("resume", "run", "--num-env-steps", 512)
    assert status == 2 and "__main__:Mine belongs to the script" in err
    assert cli("eval", "run", "--env-name", "CartPole-v1", "--episodes", 1)[0] == 0
    assert cli("report", "run", "whole")[0] == 0


def test_a_finished_run_without_its_checkpoints_is_left_alone():
    summary = tiny_run("run", save_interval=1)
    logs = {path: path.read_bytes() for path in Path("run").glob("*.csv")}
    for pattern in ("*4.pt", "*"):
        for path in Path("run/checkpoints").glob(pattern):
            path.unlink()
        assert a2c.resume("run") == summary
    with pytest.raises(a2c.UsageError, match="checkpoints are gone"):
        a2c.resume("run", num_env_steps=512)
    assert logs == {path: path.read_bytes() for path in Path("run").glob("*.csv")}


def test_a_manifest_without_resumes_is_read():
    train_until(tiny_config(log_dir="run"), 128)
    path = Path("run/run.json")
    path.write_text(path.read_text().replace('"resumes"', '"other"'))
    assert a2c.resume("run").status == "finished" and last_resume()["exact"]


def test_warm_up_steps_are_reported(cli):
    _, out, err = cli("train", *tiny_flags(log_dir="run", warmup_steps=70))
    assert read_json("run/summary.json")["warmup_env_steps"] == 320
    assert "320 warm-up steps" in out and "more than --num-env-steps" in err


def test_a_run_that_was_left_before_its_first_update_resumes():
    with a2c.Run(tiny_config(log_dir="run")):
        pass
    assert a2c.resume("run").weights_sha256 == tiny_run("whole").weights_sha256
