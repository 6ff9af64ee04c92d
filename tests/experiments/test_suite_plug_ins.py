import csv
import json
import sys
from pathlib import Path

import tomli_w

from a2c_ppo_acktr import Run
from a2c_ppo_acktr.experiments.grid import read_suite
from tests.support.runs import TINY, read_json, tiny_config, tiny_run

SETTINGS = {name: value for name, value in TINY.items() if name != "env_name"}
OWN = {"algo": "mine:Decayed", "wrapper": ["mine:Infos"]}


def write_suite(settings, **more):
    suite = {"environments": ["CartPole-v1"], "seeds": [1], "settings": SETTINGS | settings}
    Path("s.toml").write_text(tomli_w.dumps(suite | more))


def test_a_dotted_key_sets_one_keyword_and_any_name_makes_a_folder():
    variants = {"": {}, "蛇" * 99: {"algo_kwargs": {"other": 1}}}
    grid = {"algo": ["a.b:Own"], "algo_kwargs": {"decay": [0.5]}}
    settings = {"algo_kwargs": {"k": 1}, "algo_kwargs.j": 2}
    suite = {"environments": ["CartPole-v1"], "seeds": [1], "settings": settings}
    Path("s.toml").write_text(tomli_w.dumps(suite | {"variants": variants, "grid": grid}))
    plain, long = read_suite(Path("s.toml"), Path("out")).cells
    assert plain.config.algo_kwargs == {"k": 1, "j": 2, "decay": 0.5}
    assert long.config.algo_kwargs == {"other": 1, "decay": 0.5}
    assert plain.folder.parent.name == "algo_a.b_Own_algo_kwargs.decay_0.5"
    long.folder.mkdir(parents=True)


def test_a_suite_runs_a_plug_in_as_train_does_and_keeps_its_infos(cli, in_process, own_method):
    write_suite(OWN | {"algo_kwargs.decay": 0.1}, final_evaluation_episodes=2)
    status, _, err = cli("bench", "run", "s.toml")
    assert status == 0, err
    folder = Path("runs/s/CartPole-v1/Decayed/seed-1")
    assert read_json(folder / "run.json")["config"]["lr"] == 0.003  # the class's own default
    assert read_json(folder / "evaluation.json")["info/is_success"] == 1
    (row,) = csv.DictReader(Path("runs/s/results.csv").read_text().splitlines())
    assert (row["info/is_success"], row["evaluation/is_success"]) == ("1.0", "1.0")
    plain = tiny_run("plain", algo_kwargs={"decay": 0.1}, **OWN)
    assert row["weights_sha256"] == plain.weights_sha256
    assert "finished already" in cli("bench", "run", "s.toml")[2]
    write_suite(OWN | {"algo_kwargs.decay": 0.2})
    assert 'is now algo_kwargs={"decay": 0.2}' in cli("bench", "run", "s.toml")[2]


def test_runs_of_edited_code_are_listed_and_not_reported(cli, in_process, own_method):
    Path("prices.py").write_text("BONUS = 1")
    Path("mine.py").write_text(Path("mine.py").read_text() + "def unused():\n    import prices")
    write_suite({"wrapper": ["mine:Infos"], "engine": "torch"})
    assert cli("bench", "run", "s.toml")[0] == 0
    Path("prices.py").write_text("BONUS = 1  # a comment is no edit")
    assert "finished already" in cli("bench", "run", "s.toml")[2]
    Path("prices.py").write_text("BONUS = 20")
    status, out, err = cli("bench", "run", "s.toml")
    assert (status, out) == (2, "") and "seed-1: the code of prices has changed" in err
    assert "finished already" in cli("bench", "run", "s.toml", "--same-code")[2]
    Path("prices.py").write_text("BONUS = 300")
    assert "Running 1 of 1" in cli("bench", "run", "s.toml", "--overwrite")[2]


def test_a_network_taken_from_init_from_is_no_change(cli, in_process):
    tiny_run("first", activation="relu", engine="torch")
    write_suite({"init_from": "first", "engine": "torch"})
    assert cli("bench", "run", "s.toml")[0] == 0
    assert "finished already" in cli("bench", "run", "s.toml")[2]


def test_reproduce_repeats_plug_ins_and_names_what_it_cannot(cli, in_process, own_method):
    evaluated = {"eval_interval": 1, "eval_episodes": 1, "stop_at": "episodes>=4"}
    tiny_run("run", callback=["mine:Shrink"], algo_kwargs={"decay": 0.1}, **evaluated | OWN)
    assert cli("reproduce", "run")[0] == 0
    config = tiny_config(log_dir="script", engine="torch")
    with Run(config, callbacks=[sys.modules["mine"].Shrink()]) as run:
        for _ in run:
            run.envs.set_attr("gravity", 30.0)
    loop, callback = json.loads(cli("reproduce", "script", "--json")[1])["obstacles"]
    assert "own loop" in loop and "a script gave the run mine:Shrink" in callback
    Path("mine.py").write_text(Path("mine.py").read_text().replace("loss + self", "loss - self"))
    del sys.modules["mine"]
    status, out, _ = cli("reproduce", "run")
    assert status == 1 and "Differs: the code of mine," in out
