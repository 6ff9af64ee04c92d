"""Folders and demonstrations that earlier releases wrote. Never rewrite them; add new ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from a2c_ppo_acktr import load_policy, resume
from a2c_ppo_acktr.runs.manifest import machine_changes
from tests.support.runs import ROOT, episodes, progress, read_json

KEPT = ROOT / "tests" / "data" / "runs"
EXPECTED = read_json(KEPT / "expected.json")


@pytest.fixture(autouse=True)
def _copies():
    shutil.copytree(KEPT, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", EXPECTED)
def test_its_policy_acts_as_it_did(name, cli):
    policy = load_policy(name)
    actions = [policy(np.array(each)) for each in EXPECTED[name]["observations"]]
    np.testing.assert_allclose(actions, EXPECTED[name]["actions"], atol=1e-5)
    assert cli("eval", name, "--best", "--episodes", "1")[0] == 0


@pytest.mark.parametrize("name", EXPECTED)
def test_it_resumes_to_where_it_went_then(name):
    """To within rounding, since it was written on another machine."""
    before = episodes(name)
    assert read_json(Path(name, "summary.json"))["status"] == "interrupted"
    assert resume(name).status == "finished"
    manifest = read_json(Path(name, "run.json"))
    record = manifest["resumes"][-1]
    assert record["inexact_because"] == machine_changes(manifest, record["env_steps"], record)
    assert not record["changes"] and not record["episodes_restarted"]
    assert episodes(name)[: len(before)] == before
    np.testing.assert_allclose(episodes(name), EXPECTED[name]["episodes"], rtol=1e-4)
    assert float(progress(name)[-1]["value_loss"]) == pytest.approx(
        EXPECTED[name]["value_loss"], rel=1e-3
    )
