"""``run.save_policy`` writes the policy of that moment, and replaces nobody else's file."""

from pathlib import Path

import pytest

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.runs.policies import weights_sha256
from tests.support.runs import tiny_config


def saved_hash(path):
    return weights_sha256({"agent": a2c.load_policy(path).module})


def test_it_writes_the_present_policy_and_keeps_other_files():
    Path("theirs.pt").write_text("precious")
    with a2c.Run(tiny_config(log_dir="run", engine="torch")) as run:
        hashes = {}
        for update in run:
            run.save_policy(f"pool/{update.update}.pt")
            run.save_policy("latest.pt")
            hashes[update.update] = weights_sha256({"agent": run.policy})
        with pytest.raises(a2c.UsageError, match=r"theirs\.pt is in the way"):
            run.save_policy("theirs.pt")
    assert {number: saved_hash(f"pool/{number}.pt") for number in hashes} == hashes
    assert saved_hash("latest.pt") == run.summary.weights_sha256 != hashes[1]
    assert Path("theirs.pt").read_text() == "precious"
