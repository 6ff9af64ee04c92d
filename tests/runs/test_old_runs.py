"""Folders and demonstrations that earlier releases wrote. Never rewrite them; add new ones."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from a2c_ppo_acktr import Config, UsageError, evaluate, load_policy, resume
from tests.experiments.conftest import in_process  # noqa: F401
from tests.support.runs import ROOT, episodes, progress, read_json, tiny_run

KEPT = ROOT / "tests" / "data" / "runs"
EXPECTED = read_json(KEPT / "expected.json")
ENGINES = {"v1-ppo": "fused", "v1-fused": "fused", "v1-inductor": "Inductor"}


@pytest.fixture(autouse=True)
def _copies(monkeypatch):
    shutil.copytree(KEPT, ".", dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("a2c_ppo_acktr.training.summary.draw_learning_curve", lambda *_: None)
    yield
    sys.modules.pop("kept", None)


def observation(stored):
    return stored if isinstance(stored, dict) else np.array(stored)


@pytest.mark.parametrize("name", EXPECTED)
def test_its_policy_acts_and_scores_as_it_did(name, cli):
    policy, expected = load_policy(name, trust=True), EXPECTED[name]
    actions = [policy(observation(each)) for each in expected["observations"]]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    np.testing.assert_allclose(
        evaluate(name, 3, trust=True)["returns"], expected["returns"], rtol=1e-4
    )
    assert cli("eval", name, "--best", "--episodes", "1", "--trust")[0] == 0


@pytest.mark.parametrize("name", EXPECTED)
def test_it_resumes_to_where_it_went_then(name):
    """To within rounding, since it was written on another machine."""
    before, rows = episodes(name), progress(name)
    assert read_json(Path(name, "summary.json"))["status"] == "interrupted"
    assert resume(name, trust=True).status == "finished"
    assert episodes(name)[: len(before)] == before
    assert all(old.items() <= new.items() for old, new in zip(rows, progress(name), strict=False))
    np.testing.assert_allclose(episodes(name), EXPECTED[name]["episodes"], rtol=1e-4)
    assert float(progress(name)[-1]["value_loss"]) == pytest.approx(
        EXPECTED[name]["value_loss"], rel=1e-3
    )
    record = read_json(Path(name, "run.json"))["resumes"][-1]
    assert not record["episodes_restarted"]
    replaced = [why.split()[1] for why in record["inexact_because"] if "rounds differently" in why]
    assert replaced == ([ENGINES[name]] if name in ENGINES else [])
    assert record["changes"].keys() <= {"engine"}


def test_a_policy_file_scores_as_its_run():
    returns = evaluate("v1-trained-models/ppo/kept_Slider.pt", 3, trust=True)["returns"]
    np.testing.assert_allclose(returns, EXPECTED["v1-fused"]["returns"], rtol=1e-4)


def test_demonstrations_with_wide_bounds_are_imitated():
    experts = {"gail_experts": "v1-slider-demonstrations.pt", "gail_subsample": 1}
    small = {"gail_warmup_epoch": 1, "num_env_steps": 64, "engine": "torch"}
    assert tiny_run("run", env_name="kept:Slider", gail=True, **experts, **small).env_steps == 64


@pytest.mark.usefixtures("in_process")
def test_a_suite_has_nothing_left_to_run(cli):
    before = Path("v1-suite/results.csv").read_text().splitlines()
    status, _, said = cli("bench", "run", "v1-suite.toml", "--out", "v1-suite")
    assert status == 0 and "All 2 runs have finished already" in said
    after = Path("v1-suite/results.csv").read_text().splitlines()
    assert all(
        set(old.split(",")) <= set(new.split(",")) for old, new in zip(before, after, strict=True)
    )


@pytest.mark.usefixtures("in_process")
def test_a_search_goes_on_once_its_file_names_the_new_engine(cli):
    command = "tune v1-search.toml --out v1-search --trials 3 --finalists 1 --final-seeds 1"
    command += " --jobs 1 --prune-at"
    status, _, said = cli(*command.split())
    assert status == 2 and "--engine compiled" in said
    file, before = Path("v1-search.toml"), read_json("v1-search/search.json")["trials"]
    file.write_text(file.read_text().replace("fused", "compiled"))
    assert cli(*command.split())[0] == 0
    after = read_json("v1-search/search.json")["trials"]
    assert len(after) == 3
    assert [each["stages"] for each in after[:2]] == [each["stages"] for each in before]


def test_the_fused_engine_is_refused_with_its_replacement():
    with pytest.raises(UsageError, match="--engine compiled"):
        Config(engine="fused")
