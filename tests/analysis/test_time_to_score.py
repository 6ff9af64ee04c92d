"""The script that compares our runs with a peer's by the clock."""

from tests.analysis.folders import monitor, run_folder
from tests.support.runs import ROOT, run_python


def compare():
    return run_python(ROOT / "scripts/time_to_score.py", "ours", "peer")


def test_the_mean_curve_must_reach_the_peers_mean_ending():
    # The running means are 0, 1, 2, 3 and 0, 3, 6, 9, so their mean is 4 in the third second.
    run_folder("ours/1", [0, 2, 4, 6], seed=1)
    run_folder("ours/2", [0, 6, 12, 18], seed=2)
    monitor("peer/task_1/0.monitor.csv", [2, 4], times=[10, 20])
    monitor("peer/task_2/0.monitor.csv", [4, 6], times=[20, 40])
    assert compare().stdout.splitlines() == [
        "Task-v0",
        "  ours: 6 in 4 s (3 in 4 s; 9 in 4 s)",
        "  peer: 4 in 30 s (3 in 20 s; 5 in 40 s)",
        "  reached after 3 s, 10.0 times as soon",
    ]


def test_one_lucky_seed_does_not_reach_it():
    run_folder("ours/1", [1, 1], seed=1)
    run_folder("ours/2", [9, 9], seed=2)
    monitor("peer/0.monitor.csv", [6, 6])
    assert compare().stdout.endswith("not reached\n")


def test_runs_that_cannot_be_compared_are_refused():
    monitor("peer/0.monitor.csv", [6, 6], env="Other-v0")
    run_folder("ours/1", [1, 1], seed=1)
    assert "ours has no run on Other-v0" in compare().stderr
    run_folder("ours/2", [1, 1], seed=2, status=None)
    assert "has not finished" in compare().stderr
    run_folder("ours/2", [1, 1], seed=2, lr=0.5)
    assert "Keep one" in compare().stderr
