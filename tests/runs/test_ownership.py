"""A run removes only what a run wrote."""

import json
import shutil
from pathlib import Path

import gymnasium
import pytest
import torch
from matplotlib.figure import Figure
from stable_baselines3.common.monitor import Monitor
from torch.utils.tensorboard import SummaryWriter

from a2c_ppo_acktr import UsageError
from a2c_ppo_acktr.runs.folder import RunFolder
from tests.support.runs import ROOT, read_json, tiny_run

OLD = ROOT / "tests" / "data" / "runs"


def contents():
    files = (path for path in Path("run").rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to("run")): path.read_bytes() for path in files}


def sb3_monitor(path):
    with Monitor(gymnasium.make("CartPole-v1"), str(path)) as env:
        env.reset(seed=0)
        while not env.step(0)[2]:
            pass


FOREIGN = {
    "0.monitor.csv": sb3_monitor,
    "3.monitor.csv": sb3_monitor,
    "monitor.csv": sb3_monitor,
    "run.json": lambda path: path.write_text('{"format_version": 1, "config": {"lr": 1}}'),
    "summary.json": lambda path: path.write_text('{"status": "done"}'),
    "evaluation.json": lambda path: path.write_text("[1, 2]"),
    "trackers.json": lambda path: path.write_text("{}"),
    "progress.csv": lambda path: path.write_text("time/fps,update\n7,1\n"),
    "curve.png": lambda path: path.write_bytes(b"\x89PNG a photograph"),
    "checkpoints/best.pt": lambda path: torch.save({"model": torch.ones(1)}, path),
}


@pytest.mark.parametrize("beside_ours", [False, True])
@pytest.mark.parametrize("name", FOREIGN)
def test_another_programs_file_is_never_replaced(name, beside_ours):
    if beside_ours:
        shutil.copytree(OLD / "v1-ppo", "run")
    Path("run/checkpoints").mkdir(parents=True, exist_ok=True)
    FOREIGN[name](Path("run", name))
    before = contents()
    for overwrite in (False, True):
        with pytest.raises(UsageError, match=f"{name}.*Move them away"):
            tiny_run("run", overwrite=overwrite)
    assert contents() == before


@pytest.mark.parametrize("name", read_json(OLD / "expected.json"))
def test_a_folder_of_an_earlier_release_is_cleared_whole(name):
    shutil.copytree(OLD / name, "run")
    Path("run/checkpoints/update-000000000009.damaged").write_text("noise")
    with SummaryWriter("run") as writer:
        for tag in ("collect_seconds", "wall_seconds", "env_steps"):
            writer.add_scalar(tag, 1)
    RunFolder("run").remove_run()
    assert not contents()


def test_a_folder_of_ours_is_cleared_whole_though_its_logs_were_saved_again():
    tiny_run("run", tracker=["tensorboard"])
    for log in Path("run").glob("*.csv"):
        log.write_text(log.read_text().replace(",", ";"), encoding="utf-16", newline="\r\n")
    Path("run/evaluation.json").write_text(json.dumps({"returns": [], "weights_sha256": ""}))
    RunFolder("run").remove_run()
    assert not contents()


def test_what_only_looks_like_ours_outlasts_a_crash_clean_up_an_overwrite_and_pruning(caplog):
    shutil.copytree(OLD / "v1-ppo", "run")
    with SummaryWriter("run") as writer:
        writer.add_scalar("mine", 1)
    (events,) = (path.name for path in Path("run").glob("events.*"))
    mine = [".thesis.partial", ".thesis.tex.12.partial", ".run.json.old.partial"]
    mine += ["checkpoints/.best.pt.partial", "checkpoints/update-000000000001-keep.pt"]
    mine += ["checkpoints/update-0.pt", "checkpoints/update-notes.txt"]
    ours = [".run.json.12.partial", ".0.monitor.csv.7.partial"]
    ours += ["checkpoints/.update-000000000004.pt.12.partial", "checkpoints/.best.pt.3.partial"]
    for name in mine + ours:
        Path("run", name).write_text("text")
    tiny_run("run", overwrite=True, save_interval=1, keep_checkpoints=1)
    assert contents().keys() >= {*mine, events} and not contents().keys() & {*ours}
    assert f"{events} is another program's" in caplog.text


def test_a_figure_saved_over_our_curve_is_kept():
    tiny_run("run")
    Figure().savefig("run/curve.png")
    before = contents()
    with pytest.raises(UsageError, match=r"curve\.png"):
        tiny_run("run", overwrite=True)
    assert contents() == before
