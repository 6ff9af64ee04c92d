import re
import runpy
from pathlib import Path

from a2c_ppo_acktr.config.zoo import zoo_settings
from tests.support.runs import ROOT, read_json


def block(language):
    page = (ROOT / "docs/porting.md").read_text("utf-8")
    return re.search(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]


def test_its_zoo_entry_trains(cli):
    Path("ppo.yml").write_text(block("yaml"))
    flags = ("--num-steps", 8, "--num-env-steps", 32, "--num-workers", 0, "--log-dir", "run")
    status, _, notes = cli("train", "--from-zoo", "ppo.yml", "--env-name", "Pendulum-v1", *flags)
    assert status == 0 and "no effect" not in notes, notes
    config, entry = read_json("run/run.json")["config"], zoo_settings("ppo.yml", "Pendulum-v1")
    assert (config["num_steps"], entry["num_steps"]) == (8, 1024)
    assert (config["algo"], config["distribution"], config["gamma"]) == ("ppo", "gsde", 0.9)


def test_its_script_runs(capsys):
    Path("script.py").write_text(block("python"))
    runpy.run_path(str(Path("script.py").resolve()), run_name="__main__")
    assert capsys.readouterr().out.split()[-1] in ("0", "1")
    assert "pole_length" in Path("runs/pole/progress.csv").read_text()
