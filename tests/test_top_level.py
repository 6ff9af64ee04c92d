"""The files beside the package, the examples, and the wheel."""

import json
import shutil
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
import torch

import a2c_ppo_acktr
from envs import make_vec_envs
from storage_tor import ExperienceBuffer
from tests.support.runs import ENVS, ROOT, episodes, read_json, run_python, tiny_flags


def test_help_and_completion_see_the_api():
    assert set(a2c_ppo_acktr.__all__) <= set(dir(a2c_ppo_acktr))


def test_experience_buffer():
    buffer = ExperienceBuffer(3, 2, 4, 5)
    assert buffer.rewards.shape == buffer.action_log_probs.shape == (3, 2, 1)
    assert buffer.returns.shape == buffer.pred_state_values.shape == (4, 2, 1)
    assert (buffer.actions.shape, buffer.observations.shape) == ((3, 2, 5), (4, 2, 4))
    assert buffer.masks.equal(torch.ones(4, 2, 1))
    for step, masks in enumerate([[1.0, 1], [1, 0], [0, 1]]):
        tag = torch.tensor([[2.0 * step], [2 * step + 1]])
        mask = torch.tensor(masks)[:, None]
        buffer.insert(
            tag.expand(2, 5), -tag, tag * 3, torch.ones(2, 1), (tag + 2).expand(2, 4), mask
        )
    assert buffer.step_idx == 0
    buffer.observations[0, 1] = 1

    buffer.compute_returns(torch.full((2, 1), 8.0), 0.5)
    assert buffer.returns[..., 0].T.tolist() == [[1.75, 1.5, 1, 8], [1.5, 1, 5, 8]]

    batches = list(buffer.feed_forward_generator(10 * torch.arange(6.0).view(3, 2, 1), 4))
    observs, actions, log_probs, returns, advantages = map(torch.cat, zip(*batches, strict=True))
    rows = actions[:, :1]
    assert len(batches) == 4 and sorted(rows[:, 0].tolist()) == list(range(6))
    assert (
        observs.equal(rows.expand(6, 4)) and log_probs.equal(-rows) and advantages.equal(10 * rows)
    )
    assert returns.equal(buffer.returns.view(-1, 1)[rows[:, 0].long()])

    buffer.after_update()
    assert buffer.observations[0, :, 0].tolist() == [6, 7]
    assert buffer.masks[0, :, 0].tolist() == [0, 1]


def test_make_vec_envs_steps_stacks_and_logs():
    with closing(make_vec_envs(f"{ENVS}:Faulty", 1, 3, None, "logs", "cpu", False, 2)) as envs:
        before = envs.reset()
        assert before.shape == (3, *envs.observation_space.shape) == (3, 6)
        assert before[:, :3].abs().max() == 0 < before[:, 3:].abs().min()
        for step in range(1, 11):
            obs, reward, done, infos = envs.step(torch.full((3, 2), 0.25))
            assert reward.tolist() == [[0.25]] * 3 and done.tolist() == [step == 10] * 3
        assert obs.dtype == torch.float32 and infos[2]["bad_transition"]
        assert [info["episode"]["r"] for info in infos] == [2.5] * 3
        with pytest.raises(RuntimeError, match="allow_early_resets"):
            envs.reset()
        with pytest.raises(ValueError, match="shape"):
            envs.step(torch.zeros(2, 3))
    envs.close()
    assert episodes("logs") == [(2.5, 10)] * 3


def test_make_vec_envs_normalises_vectors_and_leaves_pixels():
    with closing(make_vec_envs("CartPole-v1", 1, 16, 0.99, None, "cpu", True)) as envs:
        assert envs.reset().mean(0).abs().max() < 1e-3
        for _ in range(30):
            _, reward, _, _ = envs.step(torch.ones(16, 1, dtype=torch.long))
        assert 0.2 < reward.min() <= reward.max() < 0.6
    with closing(make_vec_envs(f"{ENVS}:pixels", 1, 2, 0.99, None, "cpu", True)) as envs:
        obs = envs.reset()
        assert obs.shape == (2, 12, 36, 40) and obs[:, :9].max() == 0 and obs.max() == 255


def test_the_python_example_trains_and_plays():
    result = run_python(ROOT / "examples" / "python_api.py", "20000")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) > 100


def test_the_imitation_example_trains_and_reports():
    result = run_python(ROOT / "examples" / "imitate_a_script.py", "1.0", "1", "4096")
    assert result.returncode == 0, result.stderr
    assert (
        "Script:   return 500, cart at +1.0" in result.stdout
        and "Imitator: return" in result.stdout
    )


def test_the_default_preset_solves_cartpole(cli):
    assert cli("train", "--preset", "cartpole", "--log-dir", "run", "--no-cuda")[0] == 0
    summary = read_json("run/summary.json")
    assert summary["mean_return"] >= 475 and summary["env_steps"] <= 200_000


def test_the_benchmark_runs_both_sides():
    arguments = "speed --workloads W5 pool --repeats 1 --percent 1 --json"
    result = run_python(ROOT / "scripts" / "benchmark.py", *arguments.split())
    rows = json.loads(result.stdout)
    assert [row["peer"] for row in rows] == ["Stable-Baselines3", "AsyncVectorEnv"]
    assert all(row["ratio"] == row["our_rates"][0] / row["peer_rates"][0] for row in rows)


def test_the_wheel_holds_only_the_package_and_trains_from_another_folder(monkeypatch):
    for name in ("pyproject.toml", "README.md", "LICENSE", "main.py", "envs.py"):
        Path("source").mkdir(exist_ok=True)
        shutil.copy(ROOT / name, "source")
    shutil.copytree(ROOT / "a2c_ppo_acktr", "source/a2c_ppo_acktr")
    built = run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", ".", "source")
    assert built.returncode == 0, built.stdout + built.stderr
    (wheel,) = Path().glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"a2c_ppo_acktr"}
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    assert "/site/" in run_python("-c", "import a2c_ppo_acktr as a; print(a.__file__)").stdout
    flags = tiny_flags(num_workers=1, engine="torch", log_dir="run")
    assert (
        run_python("-m", "a2c_ppo_acktr", "train", "--preset", "cartpole", *flags).returncode == 0
    )
