import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from stable_baselines3.common.monitor import load_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from a2c_ppo_acktr import UsageError
from a2c_ppo_acktr.analysis.curve import trailing_mean
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.policies import read_policy
from tests.support.runs import (
    ENVS,
    ROOT,
    episodes,
    progress,
    read_json,
    run_python,
    tiny_flags,
    tiny_run,
)


def test_main_py_runs_upstreams_reacher_command():
    command = (
        "--env-name Reacher-v2 --algo ppo --use-gae --log-interval 1 --num-steps 2048 "
        "--num-processes 1 --lr 3e-4 --entropy-coef 0 --value-loss-coef 0.5 --ppo-epoch 10 "
        "--num-mini-batch 32 --gamma 0.99 --gae-lambda 0.95 --num-env-steps 5000 "
        "--use-linear-lr-decay --use-proper-time-limits --no-cuda"
    )
    result = run_python(ROOT / "main.py", *command.split())
    assert result.returncode == 0, result.stderr
    (folder,) = Path("runs").iterdir()
    assert str(folder / "curve.png") in result.stdout and imread(folder / "curve.png").std() > 0
    assert (
        "Reacher-v4" in result.stderr and "steps/s" in result.stderr and "\x1b" not in result.stderr
    )
    manifest, summary = read_json(folder / "run.json"), read_json(folder / "summary.json")
    assert (manifest["requested_env_name"], manifest["config"]["env_name"]) == (
        "Reacher-v2",
        "Reacher-v4",
    )
    assert manifest["format_version"] == 2 and manifest["command"][1:] == command.split()
    assert manifest.keys() >= {"versions", "git_commit", "hardware", "threads"}
    expected = {"status": "finished", "env_steps": 4096, "engine": "compiled", "device": "cpu"}
    assert summary.items() >= expected.items()
    assert [length for _, length in episodes(folder)] == [50] * 81
    assert read_policy("trained_models/ppo/Reacher-v4.pt").spec.actions.continuous == 2


def test_the_logs_agree_with_one_another_and_with_their_readers():
    summary = tiny_run(
        "run", env_name=f"{ENVS}:Counting", num_env_steps=448, log_interval=3, tensorboard=True
    )
    logged, rows = episodes("run"), progress("run")
    assert len(logged) > 100
    assert all(n * (n + 1) / 2 <= score <= n * (n + 5) / 2 for score, n in logged)  # raw returns
    assert summary.mean_return == pytest.approx(np.mean([score for score, _ in logged[-100:]]))
    assert [(row["update"], row["env_steps"]) for row in rows] == [
        ("3", "192"),
        ("6", "384"),
        ("7", "448"),
    ]
    assert [name for name, cell in rows[-1].items() if not cell] == [
        "eval_return",
        "imitation_reward",
        "discriminator_loss",
        "discriminator_accuracy",
    ]
    assert list(load_results("run")[["r", "l"]].itertuples(index=False)) == logged
    events = EventAccumulator("run").Reload().Scalars("mean_return")
    assert (events[-1].step, events[-1].value) == (448, pytest.approx(summary.mean_return))
    assert not Path("trained_models").exists()


def test_a_run_too_short_for_an_episode_still_ends_well():
    assert tiny_run("run", env_name="Pendulum-v1").mean_return is None
    assert Path("run/curve.png").exists()


def test_the_curve_is_a_trailing_mean():
    assert trailing_mean(np.array([1.0, 3, 5, 9]), 2).tolist() == [1, 2, 4, 7]


def test_an_earlier_run_is_replaced_only_on_request_and_only_by_one_that_starts():
    tiny_run("run", save_interval=1)
    Path("run/gpu-monitor.csv").write_text("mine")

    def contents():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(UsageError, match="already holds a run.*--overwrite"):
        tiny_run("run")
    with pytest.raises(UsageError, match="no environment"):
        tiny_run("run", overwrite=True, env_name="Nowhere-v0")
    assert contents() == before
    tiny_run("run", overwrite=True, num_env_steps=64)
    assert Path("run/gpu-monitor.csv").read_text() == "mine"
    assert sorted(os.listdir("run/checkpoints")) == ["best.pt", "update-000000000001.pt"]  # noqa: PTH208


def test_someone_elses_monitor_files_count_as_a_run():
    Path("3.monitor.csv").touch()
    with pytest.raises(UsageError, match="already holds a run"):
        tiny_run(".")


def test_a_dangling_link_to_the_runs_is_refused():
    Path("runs").symlink_to("gone")
    with pytest.raises(UsageError, match="runs is not a folder"):
        tiny_run(None)


def test_a_policy_copy_that_cannot_be_written_does_not_stop_the_run(caplog):
    Path("models/ppo").mkdir(parents=True)
    Path("models/ppo/.a2c-ppo").touch()  # where the folder of receipts would be
    assert tiny_run("run", save_dir="models").status == "finished"
    assert "Cannot write models" in caplog.text and read_policy("run").weights


def test_runs_that_start_together_get_their_own_folders():
    assert len({tiny_run(None, num_env_steps=64).run_dir for _ in range(3)}) == 3


def test_a_lock_keeps_a_second_process_out():
    with RunFolder("run").locked():
        result = run_python(ROOT / "main.py", *tiny_flags(log_dir="run", overwrite=True))
    assert result.returncode == 2 and "holds its lock" in result.stderr


def test_no_speed_is_shown_for_the_update_that_warms_up(capfd):
    tiny_run("run")
    first, *_, last = (line for line in capfd.readouterr().err.splitlines() if "% " in line)
    assert "steps/s" not in first and "steps/s" in last


def test_a_terminal_gets_a_live_bar():
    reader, terminal = pty.openpty()
    command = [sys.executable, ROOT / "main.py", *tiny_flags()]
    subprocess.run(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    shown = os.read(reader, 100_000).decode()
    assert all(part in shown for part in ("━", "100%", "return", "steps/s", "left"))


def test_the_display_has_the_evaluation_the_kl_and_the_infos_unless_quiet(capfd):
    settings = {"env_name": "scripts.stateful_envs:Corridor", "eval_interval": 3}
    tiny_run("run", **settings)
    last = [line for line in capfd.readouterr().err.splitlines() if "% " in line][-1]
    row = {name: float(cell) for name, cell in progress("run")[-1].items() if cell}
    assert last.endswith(
        f"eval {row['eval_return']:.3f} | KL {row['approx_kl']:.2g} | "
        f"is_success {row['info/is_success']:.3g}"
    )
    assert load_results("run")["is_success"][-100:].mean() == pytest.approx(row["info/is_success"])
    tiny_run("quiet", quiet=True, **settings)
    assert capfd.readouterr() == ("", "")
