import csv
import json
import math
import sys
import tomllib
from pathlib import Path

import optuna
import pytest
import tomli_w

from a2c_ppo_acktr import load_config, train
from a2c_ppo_acktr.core.errors import DivergenceError, RunError
from a2c_ppo_acktr.experiments import search_results, work
from a2c_ppo_acktr.experiments.study import scaled_scores
from tests.analysis.folders import monitor
from tests.support.runs import TINY, read_json

TOP = 'environments = ["Small-v0", "Large-v0"]\nseeds = [1, 2]\n'
RATES = "[search]\nlr = { low = 1e-5, high = 1e-1, log = true }\n"
SUITE = f"""{TOP}
[settings]
preset = "cartpole"
[overrides.Large-v0]
gamma = 0.5
{RATES}
hidden_sizes = {{ choices = [[8], [8, 8]] }}
"""


@pytest.fixture
def landscape(monkeypatch, in_process):
    """Runs whose return peaks at a rate of 1e-3, and which diverge above 0.03. Lists the jobs."""
    jobs = []

    def run(settings, until, episodes):
        jobs.append((settings["log_dir"], until))
        if len(jobs) == getattr(work, "interrupt_at", None):
            raise KeyboardInterrupt
        if settings["lr"] > 0.03:
            raise DivergenceError("The loss is nan.")
        if len(jobs) in getattr(work, "disk_full_at", ()):
            raise RunError("No space left on device.")
        scale = {"Small-v0": 1e-3, "Large-v0": 1e3}[settings["env_name"]]
        score = -scale * (abs(math.log10(settings["lr"]) + 3) + settings["seed"] / 100)
        folder = monitor(Path(settings["log_dir"], "0.monitor.csv"), [score]).parent
        status = "interrupted" if until else "finished"
        (folder / "summary.json").write_text(json.dumps({"status": status}))

    monkeypatch.setattr(work, "_run", run)
    monkeypatch.setattr(work, "_check", lambda **_: None)
    monkeypatch.setattr(search_results, "picture", lambda *_: b"")
    Path("s.toml").write_text(SUITE)
    return jobs


def trials(out="out"):
    return list(
        csv.DictReader(Path(out, "trials.csv").read_text().replace(out, "out").splitlines())
    )


def test_the_search_finds_the_peak_past_failures_and_prunes_on_the_way(cli, landscape):
    status, out, err = cli("tune", "s.toml", "--trials", 25, "--out", "out", "--jobs", 3)
    assert status == 0, err
    rows = trials()
    assert len(rows) == 25 and {row["state"] for row in rows} == {"complete", "pruned", "failed"}
    assert all((float(row["lr"]) > 0.03) == ("is nan" in row["error"]) for row in rows)
    for row in rows:
        ends = [
            until
            for folder, until in landscape
            if f"trials/Small-v0/trial-{row['trial']}/" in folder
        ]
        assert (None in ends) == (row["state"] == "complete")
    best = load_config(file="out/best.toml")
    assert best.lr == min(
        (float(row["lr"]) for row in rows), key=lambda lr: abs(math.log(lr / 1e-3))
    )
    assert 7e-4 < best.lr < 1.4e-3 and best.num_steps == load_config(preset="cartpole").num_steps
    large = load_config(file="out/best-Large-v0.toml")
    assert (large.env_name, large.gamma, large.lr) == (
        "Large-v0",
        0.5,
        best.lr,
    ) and best.gamma > 0.5
    assert {path.name for path in Path("out/final").glob("*/*/*")} == {"seed-3", "seed-4", "seed-5"}
    assert {path.name for path in Path("out/winner").glob("*/*/*")} == {
        "seed-6",
        "seed-7",
        "seed-8",
    }
    title, *_, winner = out.partition("\n\nThe finalists")[0].splitlines()
    assert title.startswith("The winner on fresh seeds (6, 7, 8)")
    assert float(winner.split()[3]) == pytest.approx(-1e3 * abs(math.log10(best.lr) + 3) - 70, 0.01)
    assert out.partition("What mattered")[2].split()[5] == "lr"


def test_a_search_that_is_cut_or_extended_goes_on_as_if_unbroken(cli, landscape, monkeypatch):
    flags = ("s.toml", "--jobs", 1, "--prune-at", 0.5, "--out")
    assert cli("tune", *flags, "whole", "--trials", 12)[0] == 0
    monkeypatch.setattr(work, "interrupt_at", len(landscape) + 23, raising=False)
    assert cli("tune", *flags, "out", "--trials", 8)[0] == 130
    assert cli("tune", *flags, "out", "--trials", 8)[0] == 0
    assert cli("tune", *flags, "out", "--trials", 12)[0] == 0
    assert trials() == trials("whole")
    done = len(landscape)
    assert cli("tune", *flags, "out", "--trials", 12)[0] == 0 and len(landscape) == done
    Path("s.toml").write_text(SUITE.replace("1e-5", "1e-6"))
    status, _, err = cli("tune", *flags, "out")
    assert status == 2 and "had other search" in err


def test_trials_that_crashed_teach_nothing_and_run_again(cli, landscape, monkeypatch):
    command = ("tune", "s.toml", "--jobs", 1, "--trials", 4, "--prune-at", "--out")
    monkeypatch.setattr(work, "disk_full_at", range(6, 8), raising=False)
    taught, add_trials = [], optuna.Study.add_trials
    monkeypatch.setattr(
        optuna.Study, "add_trials", lambda s, t: add_trials(s, t) or taught.append(len(s.trials))
    )
    assert cli(*command, "out")[0] == 0
    assert sum("No space" in row["error"] for row in trials()) == 2 and taught[-1] == 2
    assert cli(*command, "out")[0] == 0 and taught[-1] == 4
    assert not any("No space" in row["error"] for row in trials())


def test_crashed_trials_run_on_edited_code_and_finished_ones_are_stale(cli, in_process, own_method):
    def edit(old, new):
        Path("mine.py").write_text(Path("mine.py").read_text().replace(old, new))
        del sys.modules["mine"]

    settings = {k: v for k, v in TINY.items() if k != "env_name"} | {"callback": ["mine:Spy"]}
    suite = {"environments": ["CartPole-v1"], "seeds": [1], "search": {"lr": [0.001, 0.003]}}
    Path("s.toml").write_text(tomli_w.dumps(suite | {"settings": settings | {"engine": "torch"}}))
    command = ("tune", "s.toml", "--out", "out", "--prune-at", "--finalists", 1, "--final-seeds", 1)
    Path("mine.py").write_text(Path("mine.py").read_text().replace("0.002", "0.00001"))
    assert cli(*command)[0] == 1 and [row["state"] for row in trials()] == ["failed"] * 2
    edit("0.00001", "0.002")
    assert cli(*command)[0] == 0 and [row["state"] for row in trials()] == ["complete", "failed"]
    edit("update.updat", "update.update")
    status, _, err = cli(*command)
    assert status == 2 and "the code of mine has changed" in err and "--same-code" in err
    assert cli(*command, "--same-code")[0] == 0
    assert [row["state"] for row in trials()] == ["complete"] * 2


def test_a_small_space_is_tried_once_and_less_may_be_better(cli, landscape):
    Path("s.toml").write_text(TOP + "[search]\nlr = [1e-3, 1e-4, 1e-5]")
    status, _, err = cli("tune", "s.toml", "--out", "out", "--metric", "trainig:min")
    assert status == 2 and "Did you mean training" in err
    status, _, err = cli("tune", "s.toml", "--out", "out", "--metric", "training:min")
    assert status == 0 and "tried all 3 points" in err
    assert tomllib.loads(Path("out/best.toml").read_text()) == {"lr": 1e-5}


def test_contradictory_points_are_recorded_and_so_is_a_search_with_no_survivor(cli, landscape):
    search = "[settings]\nalgo = 'ppo'\n[search]\nlr = [0.5]\nnum_mini_batch = [2, 99999]"
    Path("s.toml").write_text(TOP + search)
    status, _, err = cli("tune", "s.toml", "--out", "out")
    assert status == 1 and "No trial came to its end" in err and not Path("out/best.toml").exists()
    errors = {row["num_mini_batch"]: row["error"] for row in trials()}
    assert "is nan" in errors["2"] and "--num-mini-batch 99999 is more" in errors["99999"]


def test_each_task_counts_the_same_whatever_its_units_and_outliers():
    small, large = [0.4, 0.1, 0.2, 0.3], [3000, 4000, -1e20, 2000]
    scores = {n: {"small": [small[n]], "large": [large[n]]} for n in range(4)}
    assert scaled_scores(scores, 1) == pytest.approx({0: 0.75, 1: 0.25, 2: -0.5, 3: 0.25})
    at_the_ceiling = {n: {"task": [score]} for n, score in enumerate([500, 500, 500, 20])}
    assert scaled_scores(at_the_ceiling, 1) == {0: 1, 1: 1, 2: 1, 3: 0}


def test_a_plug_ins_keyword_is_tuned_for_its_own_metric(cli, in_process, own_method):
    settings = {k: v for k, v in TINY.items() if k != "env_name"} | {"algo": "mine:Decayed"}
    suite = {"environments": ["CartPole-v1"], "seeds": [1], "settings": settings}
    flags = ("s.toml", "--out", "out", "--metric", "size:min", "--prune-at", 0.5, "--jobs", 1)
    Path("s.toml").write_text(tomli_w.dumps(suite | {"search": {"algo_kwargs.decai": [0, 1]}}))
    status, _, err = cli("tune", *flags)
    assert status == 2 and "no keyword 'decai'" in err and not Path("out").exists()
    search = {"algo_kwargs": {"decay": [0.0, 1.0]}, "kfac_decay": [0.5]}
    Path("s.toml").write_text(tomli_w.dumps(suite | {"search": search}))
    status, _, err = cli("tune", *flags, "--final-seeds", 1)
    assert status == 0 and "kfac_decay has no effect in trial-1" in err, err
    assert Path("out/importance.png").read_bytes().startswith(b"\x89PNG")
    best = load_config(file="out/best.toml", log_dir="again")
    assert best.algo_kwargs == {"decay": 1.0}
    paused = Path(f"out/trials/CartPole-v1/trial-{trials()[0]['trial']}/seed-1")
    assert read_json(paused / "run.json")["resumes"][0]["env_steps"] == 128
    assert read_json(paused / "summary.json")["weights_sha256"] == train(best).weights_sha256


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", "", "nothing to search"),
        ("[search]\ngama = [0.9]", "", "unknown setting 'gama'. Did you mean gamma"),
        ("[search]\nlr = { low = 0.1, high = 0.1 }", "", "lr: the range from 0.1 to 0.1 is empty"),
        (
            "[search]\nlr = { low = 0.2, high = 0.1 }",
            "",
            "lr: the range from 0.2 to 0.1 is reversed",
        ),
        ("[search]\nlr = { low = 0, high = 1, log = true }", "", "lr: a log range cannot reach"),
        ("[search]\nlr = { low = 0 }", "", "lr: a range needs both"),
        ("[search]\nlr = { low = 0, hihg = 1 }", "", "Did you mean high"),
        ("[search]\nlr = { low = '0', high = 1 }", "", "lr: low must be a finite number"),
        ("[search]\nlr = { low = 0, high = 1, step = 2 }", "", "lr: step must be"),
        ("[search]\nlr = { choices = [] }", "", "lr: choices must be a list"),
        ("[search]\nlr = 0.1", "", "goes under [settings]"),
        (
            "[search]\ngamma = { low = 0.9, high = 2 }",
            "",
            "--gamma must be at least 0 and at most 1",
        ),
        ("[search]\nnum_steps = { low = 1.5, high = 9 }", "", "--num-steps must be a whole"),
        ("[search]\nhidden_sizes = { low = 8, high = 9 }", "", "has no range"),
        ("[search]\nactivation = ['tanh', 'rleu']", "", "--activation must be one of"),
        ("[search]\nseed = [1, 2]", "", "List it in seeds"),
        ("[search]\n'algo_kwarg.decay' = [1]", "", "Did you mean algo_kwargs"),
        ("[settings]\nlrr = 1\n" + RATES, "", "unknown setting 'lrr'"),
        ("[grid]\ngamma = [0.9]\n" + RATES, "", "no [variants] or [grid]"),
        ("[overrides.Small-v0]\nlr = 1\n" + RATES, "", "both set lr"),
        (RATES, "--prune-at 25", "above 0 and below 1"),
        (RATES, "--metric evaluation", "needs final_evaluation_episodes"),
        (RATES, "--metric eval_return", "needs eval_interval"),
    ],
)
def test_mistakes_are_refused_by_name_before_any_trial(cli, text, flags, message):
    Path("s.toml").write_text(TOP + text)
    status, _, err = cli("tune", "s.toml", *flags.split())
    assert status == 2 and message in err and not Path("runs").exists()
