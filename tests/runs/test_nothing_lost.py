"""What a run has learned and logged outlasts other runs, failures and resumes."""

import shutil
from pathlib import Path

import gymnasium
import pytest
import torch

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.deploy.enjoy import locate
from a2c_ppo_acktr.runs.policies import checkpoint_sha256, read_policies
from tests.support.methods import Heavier
from tests.support.runs import episodes, read_json, tiny_config, tiny_run

SHARED = Path("models/ppo/CartPole-v1.pt")
TORCH = {"engine": "torch", "warmup_steps": 0}


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    monkeypatch.setattr("a2c_ppo_acktr.training.summary.draw_learning_curve", lambda *_: None)


def weights(source):
    return checkpoint_sha256(read_policies(source))


def run_until(folder, last, callbacks=(), **settings):
    with a2c.Run(tiny_config(log_dir=folder, **TORCH | settings), callbacks=callbacks) as run:
        for update in run:
            if update.update == last:
                break
    return run.summary.weights_sha256


class Breaks(gymnasium.Wrapper):
    """Raises in the third rollout."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 40:
            raise OSError("the simulator has gone")
        return self.env.step(action)


class FailsHalfway(a2c.PPO):
    def update(self, progress):
        metrics = super().update(progress)
        if progress >= 0.5:
            raise ZeroDivisionError
        return metrics


def test_each_run_has_a_file_of_its_own_in_the_save_dir():
    def train(folder, **settings):
        return tiny_run(folder, save_dir="models", **TORCH | settings).weights_sha256

    first, second = train("first"), train("second", seed=2, init_from=str(SHARED))
    later = SHARED.with_name("CartPole-v1.run2.pt")
    assert (weights(SHARED), weights(later)) == (first, second)
    assert locate(SHARED.parent, "CartPole-v1") == later
    shutil.copytree("first", "copy")
    a2c.resume("copy", num_env_steps=320)
    assert weights(SHARED) == first
    assert a2c.resume("first", num_env_steps=320).weights_sha256 == weights(SHARED)
    replaced = train("first", seed=3, overwrite=True)
    assert weights(SHARED) == replaced
    train("first", overwrite=True, init_from=str(SHARED))
    assert (weights(SHARED), weights(later)) == (replaced, second)


@pytest.mark.parametrize(
    "fault",
    [{"wrapper": Breaks}, {"algo": FailsHalfway, "engine": "compiled"}],
    ids=["env", "algo"],
)
def test_a_run_that_fails_keeps_its_last_whole_update(fault):
    with pytest.raises(a2c.RunError):
        tiny_run("run", save_dir="models", **TORCH | fault)
    (copy,) = Path("models").rglob("*.pt")
    assert weights("run") == weights(copy) == run_until("whole", 2, **fault)


def test_a_script_that_exits_in_its_loop_keeps_the_policy():
    with pytest.raises(SystemExit), a2c.Run(tiny_config(log_dir="run", **TORCH)) as run:
        next(run)
        raise SystemExit
    assert weights("run") == run_until("whole", 1)


@pytest.mark.parametrize("source", [{"init_from": "~/run"}, {"group_policy": ["hen=run"]}], ids=str)
def test_overwrite_spares_a_run_that_the_new_one_reads(source, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    game = {"env_name": "tests.support.games:Farm", "env_backend": "pettingzoo"}
    run_until("run", 1, **game)
    before = weights("run")
    with pytest.raises(a2c.UsageError, match="--overwrite would delete"):
        tiny_run("run", overwrite=True, **TORCH | game | source)
    assert weights("run") == before


def test_a_failed_run_resumes_exactly_and_keeps_the_logs_that_it_must_start_again():
    with pytest.raises(ZeroDivisionError), a2c.Run(tiny_config(log_dir="run", **TORCH)) as run:
        for update in run:
            1 / (3 - update.update)
    logged = Path("run/0.monitor.csv").read_bytes()
    assert a2c.resume("run").weights_sha256 == run_until("whole", 4) == weights("run")
    assert Path("run/0.monitor.csv.kept-1").read_bytes() == logged


def test_a_failed_run_whose_checkpoints_are_gone_keeps_its_logs():
    with pytest.raises(a2c.RunError):
        tiny_run("run", wrapper=f"{__name__}:Breaks", save_interval=1, **TORCH)
    shutil.rmtree("run/checkpoints")
    before = episodes("run")
    with pytest.raises(a2c.UsageError, match="checkpoints are gone"):
        a2c.resume("run")
    assert episodes("run") == before != []


def test_each_final_policy_outlasts_the_extensions():
    finals = {4: tiny_run("run", keep_checkpoints=1, save_interval=1, **TORCH).weights_sha256}
    for updates in (6, 8):
        finals[updates] = a2c.resume("run", num_env_steps=64 * updates).weights_sha256
    kept = sorted(Path("run/checkpoints").glob("update-*"))
    assert {int(path.stem[-2:]): weights(path) for path in kept} == finals


@pytest.mark.parametrize(
    "change",
    [
        {"eval_env_kwargs": {"sutton_barto_reward": True}},
        {"eval_max_steps": 2},
        {"best_by": "value_loss:min"},
    ],
    ids=str,
)
def test_another_measure_has_a_best_of_its_own_and_the_old_one_stays(change):
    run_until("run", 2, eval_interval=1, eval_episodes=2)
    old = weights("run/checkpoints/best.pt")
    a2c.resume("run", **change)
    assert torch.load("run/checkpoints/best.pt")["trainer"]["updates"] > 2
    assert [weights(path) for path in Path("run/checkpoints").glob("best-*")] == [old]


def test_a_resume_without_a_scripts_callback_is_refused_unless_that_is_meant(cli):
    run_until("run", 2, callbacks=[Heavier(), Heavier()])
    manifest = Path("run/run.json").read_bytes()
    status, _, error = cli("resume", "run")
    assert status == 2 and "methods:Heavier" in error and "--drop-callbacks" in error
    with pytest.raises(a2c.UsageError, match="another method"):
        a2c.resume("run", callbacks=[Heavier()])
    assert Path("run/run.json").read_bytes() == manifest
    assert cli("resume", "run", "--drop-callbacks")[0] == 0
    assert not read_json("run/run.json")["resumes"][-1]["exact"]


def test_only_a_loop_resumes_a_run_whose_loop_kept_changing_the_environments():
    def loop(last, **settings):
        with a2c.Run(tiny_config(log_dir="run", **TORCH | settings)) as run:
            for update in run:
                run.envs.set_attr("gravity", 10.0 + update.update)
                if update.update == last:
                    break

    loop(2)
    with pytest.raises(a2c.UsageError, match="a loop that kept changing"):
        a2c.resume("run")
    loop(3, resume=True)
    assert a2c.resume("run", drop_callbacks=True).status == "finished"


def test_what_a_callback_writes_under_a_runs_names_is_kept():
    names = ["summary.json", "curve.png", "checkpoints/best.pt", "checkpoints/last.pt"]

    class Writes:
        def on_update(self, run, update):
            (run.run_dir / "checkpoints").mkdir(exist_ok=True)
            for name in names:
                (run.run_dir / name).write_text("mine")

    run_until("run", 1, callbacks=[Writes()])
    assert [Path("run", f"{name}.kept-1").read_text() for name in names] == ["mine"] * 4
