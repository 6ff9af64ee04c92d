"""Logged infos, plug-ins and their metrics, in runs whose source is nowhere to be found."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest

from a2c_ppo_acktr import train
from a2c_ppo_acktr.analysis.figures import draw_curves
from a2c_ppo_acktr.analysis.groups import group_runs
from a2c_ppo_acktr.analysis.results import load_results
from a2c_ppo_acktr.analysis.runs import find_runs
from tests.analysis.folders import monitor, run_folder
from tests.support.runs import ROOT, run_python, tiny_config

PROGRESS = "env_steps,decay,'=odd,info/decay,eval/is_success\n10,4,1,9,0.25\n20,2,,9,0.75\n"


def with_infos(folder, successes, **settings):
    run_folder(folder, [1], progress=PROGRESS, **settings)
    rows = "".join(f"1,10,{n},{value}\n" for n, value in enumerate(successes))
    Path(folder, "0.monitor.csv").write_text(f"r,l,t,is_success\n{rows}")


def plug_in(folder, facts=None, **settings):
    path = run_folder(folder, [1], **settings) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (facts or {})))


def groups():
    return {group.label: len(group.runs) for group in group_runs(find_runs(["."]))}


def lines(*ys, **options):
    drawn = draw_curves(group_runs(find_runs(["."])), ys=ys, **options)
    return [[np.array(line.get_data()).tolist() for line in axes.lines] for axes in drawn.axes]


@pytest.mark.parametrize(
    ("metric", "score"),
    [("is_success", 0.25), ("info/is_success", 0.25), ("decay", 2), ("=odd", 1), ("info/decay", 9)],
)
def test_a_report_on_an_info_or_a_plug_ins_metric(cli, metric, score):
    with_infos("r", [1] * 50 + [1, 0, "", 0, 0] * 25, algo="gone:Decayed")
    (row,) = json.loads(cli("report", "r", f"--metric={metric}", "--json")[1])
    assert (row["label"], row["mean"]) == ("Decayed", score)


def test_an_info_is_drawn_from_the_episodes_that_had_it():
    with_infos("r", [1, "", 0, 0])
    training = [[10, 30, 40], [1, 0.5, 0]]
    assert lines("info/is_success", window=2) == [[training]]
    assert lines("is_success", window=2) == [[[[10, 20], [0.25, 0.5]], training]]
    assert lines("decay") == [[[[10, 20], [4, 2]]]]


def test_less_may_be_better(cli):
    for name, decay in (("low", 1), ("high", 5)):
        run_folder(name, [1], progress=f"env_steps,decay\n1,{decay}\n")
    both = ("low", "high", "--labels", "low", "high", "--json", "--metric")
    for metric, best in (("decay", "high"), ("decay:min", "low")):
        for table in ("scores", "improvement", "overall"):
            assert json.loads(cli("report", *both, metric, "--table", table)[1])[0]["label"] == best
    Path("ref.csv").write_text("env_name,low,high\nTask-v0,5,0\n")
    out = cli("report", *both, "decay:min", "--table", "overall", "--reference", "ref.csv")[1]
    assert [row["mean"] for row in json.loads(out)] == [0.8, 0]


def test_plug_ins_group_by_class_and_keywords():
    for seed in (1, 2):
        plug_in(f"a{seed}", seed=seed, algo="my:Decayed", algo_kwargs={"decay": 0.1, "k": 1})
    plug_in("b", algo="my:Decayed", algo_kwargs={"k": 1})
    plug_in("c", algo="one:Twin")
    plug_in("d", algo="two:Twin")
    plug_in("e")
    assert groups() == {
        "Decayed, algo_kwargs.decay=0.1": 2,
        "Decayed, algo_kwargs.decay=default": 1,
        "PPO": 1,
        "one:Twin": 1,
        "two:Twin": 1,
    }


@pytest.mark.parametrize(
    ("one", "other", "count"),
    [
        ({}, {"network": "my:Net"}, 2),
        ({"network": "my:Net"}, {"network": "my:Net", "network_kwargs": {"width": 3}}, 2),
        ({}, {"reward_transform": ("my:Bonus",)}, 2),
        ({"reward_transform_kwargs": {"k": 1}}, {"reward_transform_kwargs": {"k": 2}}, 2),
        ({}, {"callback": ("my:Levels",)}, 2),
        ({"callback_kwargs": {"at": np.ones(2)}}, {"callback_kwargs": {"at": np.zeros(2)}}, 2),
        ({}, {"init_from": "earlier"}, 2),
        ({}, {"stop_at": "mean_return>=3"}, 2),
        ({"optimiser": "rmsprop"}, {"optimiser": "rmsprop", "alpha": 0.5}, 2),
        ({}, {"tracker": ("wandb",), "quiet": True, "log_info": ("x",), "best_by": "x"}, 1),
        ({"algo": "my:Own"}, {"algo": "my:Own", "kfac_decay": 0.5}, 2),
        ({"algo": "my:Own"}, {"algo": "my:Own", "clip_param": 0.5}, 1),
    ],
)
def test_what_splits_a_group(one, other, count):
    for seed, settings in enumerate((one, other)):
        plug_in(str(seed), {"unused_settings": ["clip_param"]}, seed=seed, **settings)
    assert len(groups()) == count


def test_a_source_that_held_other_weights_splits_a_group():
    for seed, (path, digest) in enumerate(["a1", "a1", "a2", "b3"]):
        plug_in(str(seed), {"init_from_sha256": digest}, seed=seed, init_from=path)
    found = {label.rpartition("=")[2]: count for label, count in groups().items()}
    assert found == {"a (1)": 2, "a (2)": 1, "b": 1}


def test_runs_of_an_edited_class_are_pooled_only_if_asked(cli):
    for seed in (1, 2, 3):
        code = {"my:Own": str(min(seed, 2)), "a2c_ppo_acktr": str(seed)}
        plug_in(str(seed), {"code": code}, seed=seed, algo="my:Own")
    plug_in("other", {"code": {"my:Other": "1"}}, algo="my:Other")
    found = groups()
    assert found.pop("Other") == 1 and sorted(found.values()) == [1, 2]
    assert all(label.startswith("Own, code=") for label in found)
    (row,) = json.loads(cli("report", "1", "2", "3", "--same-code", "--json")[1])
    assert row["runs"] == 3


def test_what_a_script_adds_to_a_run_makes_it_another_method():
    plug_in("plain")
    plug_in("callback", {"callbacks": ["__main__:Levels"]}, seed=2)
    plug_in("loop", {"driven_by_script": True}, seed=3)
    assert groups() == {
        "PPO, callback=__main__:Levels, own_loop=false": 1,
        "PPO, callback=none, own_loop=false": 1,
        "PPO, callback=none, own_loop=true": 1,
    }


class Pushes:
    def __init__(self, force):
        self.force, self.updates = force, 0

    def on_update(self, run, update):
        self.updates += 1
        run.envs.set_attr("force_mag", self.force)


def test_real_runs_of_one_closure_or_callback_are_told_apart_by_what_it_holds():
    def run(folder, seed, name="CartPole-v1", limit=500, callbacks=()):
        config = tiny_config(log_dir=folder, seed=seed, num_env_steps=64, engine="torch")
        train(config, lambda: gymnasium.make(name, max_episode_steps=limit), callbacks)

    def counts(*folders):
        return {group.title: len(group.runs) for group in group_runs(find_runs(folders))}

    for seed in (1, 2):
        run(f"plain/{seed}", seed)
        run(f"pushed/{seed}", seed, callbacks=[Pushes(5.0)])
    run("harder", 3, callbacks=[Pushes(9.0)])
    run("acrobot", 3, "Acrobot-v1")
    run("short", 3, limit=9)
    assert counts("plain", "acrobot") == {"PPO on Acrobot-v1": 1, "PPO on CartPole-v1": 2}
    assert counts("plain", "pushed") == {
        f"PPO, callback={name} on CartPole-v1": 2 for name in ("none", f"{__name__}:Pushes")
    }
    assert sorted(counts("pushed", "harder").values()) == [1, 2]
    tasks = counts("plain", "short")
    assert sorted(tasks.values()) == [1, 2] and all("on CartPole-v1 (" in each for each in tasks)


def test_results_are_columns_that_pandas_takes():
    with_infos("all/a", [1, ""], algo="gone:Own", algo_kwargs={"k": 1}, seed=4)
    run_folder("all/b", [5, 6, 7], seed=5, status=None, progress="env_steps,seed\n10,3\n20,")
    monitor("all/theirs/monitor.csv", [8])
    settings, episodes, progress = map(pd.DataFrame, load_results("all"))
    assert settings.label.tolist() == ["Own", "PPO", "theirs"]
    assert settings.algo_kwargs.tolist() == [{"k": 1}, {}, None]
    assert settings.status.tolist()[:2] == ["finished", "unfinished"]
    assert episodes.groupby("run")["return"].sum().to_dict() == {
        "all/a": 2,
        "all/b": 18,
        "all/theirs": 8,
    }
    assert episodes[episodes.seed == 5].env_steps.tolist() == [10, 20, 30]
    assert episodes["info/is_success"].count() == 1
    assert progress[["seed", "env_steps"]].to_numpy().tolist() == [[4, 10], [4, 20], [5, 10]]
    assert progress["logged/seed"].dropna().tolist() == [3] and progress["=odd"][0] == 1
    assert pd.DataFrame(load_results("all/theirs").progress).empty


def test_results_of_released_runs_load_without_torch():
    code = "from a2c_ppo_acktr.analysis.results import *; import sys\n"
    code += "print(len(load_results(sys.argv[1]).progress['run']) > 0, 'torch' in sys.modules)"
    assert run_python("-c", code, ROOT / "tests/data/runs").stdout == "True False\n"
