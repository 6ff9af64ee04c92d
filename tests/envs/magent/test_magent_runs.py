"""The MAgent2 presets and their benchmark, from end to end."""

import json
from contextlib import ExitStack

import pytest

from a2c_ppo_acktr import load_config, train
from a2c_ppo_acktr.bench import agents
from a2c_ppo_acktr.bench.agents import Case
from a2c_ppo_acktr.cli.main import main
from a2c_ppo_acktr.core.errors import RunError
from a2c_ppo_acktr.envs.magent.backend import make_magent
from a2c_ppo_acktr.envs.magent.games import GAMES
from a2c_ppo_acktr.training.run import train_until

CROWDED_BATTLE = {"map_size": 8, "red_density": 0.28, "blue_density": 0.28, "max_steps": 70}


def preset(game, folder, **settings):
    common = {"log_dir": str(folder), "save_dir": "", "device": "cpu", "engine": "torch"}
    return load_config(preset=f"magent-{game}", **common | settings)


@pytest.mark.parametrize("game", GAMES)
def test_a_preset_trains_and_then_plays_on_another_map(game, tmp_path, capsys):
    kwargs = {"map_size": 16, "max_steps": 10}
    train(preset(game, tmp_path, env_kwargs=kwargs, num_env_steps=200))
    other = json.dumps({"map_size": 24, "max_steps": 3})
    assert main(["eval", str(tmp_path), "--episodes", "2", "--env-kwargs", other, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert list(result["groups"]) == [kind.name for kind in GAMES[game].players]
    assert result["lengths"] == [3, 3]


def test_a_run_with_deaths_resumes_in_mid_round_to_the_same_weights(tmp_path):
    settings = {"env_kwargs": CROWDED_BATTLE, "num_env_steps": 3000, "recurrent_policy": True}
    whole = train(preset("battle", tmp_path / "whole", **settings))
    assert whole.env_steps % (36 * 16)  # so some had died
    cut = preset("battle", tmp_path / "cut", resume=True, **settings)
    assert train_until(cut, 1500).env_steps < whole.env_steps
    assert train(cut).weights_sha256 == whole.weights_sha256


@pytest.mark.parametrize(("mode", "steps"), [("simulator", 1), ("acting", 16), ("training", 16)])
def test_the_benchmark_counts_every_agents_steps(mode, steps):
    config = agents.case_config(Case(mode, 60))
    assert sum(spec.slots for spec in make_magent(config).groups.values()) == 60
    with ExitStack() as stack:
        work = agents.MODES[mode](config, stack)
        assert [work(), work()] == [60 * steps] * 2


def test_the_simulator_is_timed_on_the_cpu_alone():
    cases = agents.list_cases([100], ["simulator", "acting"], gpus=2)
    expected = [("simulator", 0), ("acting", 0), ("acting", 1), ("acting", 2)]
    assert [(case.mode, case.gpus) for case in cases] == expected


def test_a_trial_reports_its_own_process(capsys):
    assert main(["bench", "agents", "--agents", "1e2", "--modes", "simulator", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)
    assert (result["mode"], result["agents"], result["gpus"]) == ("simulator", 100, 0)
    assert result["steps_per_second"] > 0
    assert 10e6 < result["peak_bytes"] < 150e6  # this process, with torch, holds more


def test_a_size_that_cannot_run_is_explained(capsys):
    assert main(["bench", "agents", "--agents", "1e3", "5e7", "--no-cuda"]) == 2
    assert "Cannot time --agents 50000000" in capsys.readouterr().err
    with pytest.raises(RunError, match="simulator trial of 50,000,000 agents failed: .*can hold"):
        agents.measure(Case("simulator", 50_000_000))
