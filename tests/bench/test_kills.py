"""The kill drill passes a sound run, and fails one that a resume changes."""

import os

import gymnasium

from tests.support.runs import ROOT, run_python

DRILL = ROOT / "scripts" / "kill_and_resume.py"


class PaidByProcess(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + os.getpid() * 1e-6


def test_runs_killed_at_random_moments_and_in_a_checkpoint_write_end_the_same():
    result = run_python(DRILL, "--kills", "3", "--only", "compiled")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "3 of 3 kills" in result.stdout and " 0 were inside" not in result.stdout


def test_a_run_that_ends_otherwise_fails_the_drill(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # the drill keeps the runs that fail
    wrapper = "tests.bench.test_kills:PaidByProcess"
    result = run_python(DRILL, "--kills", "1", "--num-env-steps", "960", "--wrapper", wrapper)
    assert result.returncode == 1 and "differs in its weights and episodes" in result.stdout
    assert "0 of 1 kills" in result.stdout
