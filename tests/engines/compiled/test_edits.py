"""An edit to our code or to the user's counts, on whichever engine runs it."""

import shutil
from pathlib import Path

import pytest

from tests.support.runs import ROOT, run_python

# The cache is the real one, keys and all, but what it holds is the tape and not its machine code.
SCRIPT = """
import os, pickle, sys
from a2c_ppo_acktr.engines.compiled import aot, cache, support
from tests.support.runs import tiny_run

def build(tape, threads, entry, name):
    entry.mkdir()
    (entry / aot.LIBRARY).write_bytes(pickle.dumps(tape))
    (entry / "sha256").write_bytes(cache._checksum(entry))

cache._build, support._SECONDS_TO_COMPILE = build, 0
aot.load = lambda entry: pickle.loads((entry / aot.LIBRARY).read_bytes()).replay
for engine in ("auto", "compiled", "torch"):
    summary = tiny_run(f"{engine}-{os.getpid()}", engine=engine, algo=sys.argv[1], log_interval=1)
    rows = (summary.run_dir / "progress.csv").read_text().splitlines()
    print(summary.engine, rows[-1].split(",")[rows[0].split(",").index("entropy")])
"""
MINE = """
import a2c_ppo_acktr as a2c

class Mine(a2c.PPO):
    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss - self.entropy_coef * metrics["entropy"], metrics
"""


def entropies(algo):
    result = run_python("-B", "-c", SCRIPT, algo)
    assert result.returncode == 0, result.stderr
    engines, values = zip(*map(str.split, result.stdout.splitlines()), strict=True)
    return engines, list(map(float, values))


def edit(file):
    text = file.read_text()
    assert "- self.entropy_coef *" in text
    file.write_text(text.replace("- self.entropy_coef *", "+ 90 * self.entropy_coef *"))


@pytest.mark.parametrize("algo", ["ppo", "mine:Mine"])
def test_an_edit_between_two_runs_counts(algo, monkeypatch):
    monkeypatch.setenv("CXX", "true")
    monkeypatch.setenv("A2C_PPO_CACHE_DIR", "cache")
    shutil.copytree(ROOT / "a2c_ppo_acktr", "a2c_ppo_acktr")  # `python -c` looks here first
    Path("mine.py").write_text(MINE)
    _, before = entropies(algo)
    edit(Path("a2c_ppo_acktr/algo/ppo.py" if algo == "ppo" else "mine.py"))
    engines, after = entropies(algo)
    assert engines == ("compiled", "compiled", "torch")
    assert after == pytest.approx([after[2]] * 3, abs=1e-5)
    assert abs(after[2] - before[2]) > 1e-4
