"""A resume that is marked exact ends as the unbroken run does, and any other names the cause."""

import importlib
import itertools
import json
import sys
from pathlib import Path

import gymnasium
import pytest
from torch import nn

from a2c_ppo_acktr import resume
from a2c_ppo_acktr.core import machine
from a2c_ppo_acktr.runs.manifest import machine_changes
from a2c_ppo_acktr.training import plugins
from tests.support.runs import crash, last_resume, read_json, tiny_run
from tests.support.unruly import Walk

GOALS = (goal for goal in itertools.count())


class Learned(Walk, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        Walk.__init__(self)


class Dealt(Walk):
    def reset(self, **options):
        self.goal = next(GOALS)
        return super().reset(**options)


class Forgetful(gymnasium.Wrapper):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def cut_run(**settings):
    whole = tiny_run("run", save_interval=2, engine="torch", **settings)
    crash()
    return whole.weights_sha256


def is_exact():
    return last_resume()["exact"]


@pytest.mark.parametrize("family", [23, 25])
def test_another_generation_of_a_processor_is_named(monkeypatch, caplog, family):
    text = "processor\t: 0\ncpu family\t: {}\nmodel\t\t: 1\nmodel name\t: AMD EPYC\n\n"
    monkeypatch.setattr(machine, "_CPU_INFO", Path("cpuinfo").absolute())
    Path("cpuinfo").write_text(text.format(23))
    cut_run()
    Path("cpuinfo").write_text(text.format(family))
    resume("run")
    assert is_exact()  # since the updates that it computed again came out the same
    assert ("was family 23, model 1, and is now family 25, model 1" in caplog.text) == (
        family == 25
    )


@pytest.mark.parametrize(
    ("resumes", "now", "others"),
    [
        ([(10, "b")], "a", ["b"]),  # there and back
        ([(10, "b")], "b", ["a"]),
        ([(0, "b")], "b", []),  # b began anew
        ([(20, "b")], "a", []),  # b saved nothing
        ([(15, "b"), (10, "a")], "a", []),  # what b saved was lost
    ],
)
def test_a_resume_is_compared_with_the_machines_that_trained_its_checkpoint(resumes, now, others):
    def process(cpu, **facts):
        return {"hardware": {"cpu": cpu}, "versions": {}} | facts

    manifest = process("a", resumes=[process(cpu, env_steps=steps) for steps, cpu in resumes])
    changes = machine_changes(manifest, 20, process(now))
    assert changes == [f"cpu was {other}, and is now {now}" for other in others]


@pytest.mark.parametrize(("package", "exact"), [("torch", False), ("a2c-ppo-acktr", True)])
def test_another_version_of_a_library_that_computes_is_named(caplog, package, exact):
    cut_run()
    manifest = read_json("run/run.json")
    manifest["versions"][package] = "0.1"
    del manifest["hardware"]["cpu_model"]  # as in an older run
    Path("run/run.json").write_text(json.dumps(manifest))
    Path("run/digests.bin").unlink()
    resume("run")
    assert is_exact() == (exact or None) and (f"{package} was 0.1" in caplog.text) != exact


def test_the_state_dict_of_a_torch_module_is_not_taken_for_the_environments():
    whole = cut_run(env_name=f"{__name__}:Learned")
    assert resume("run").weights_sha256 == whole


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env_name": f"{__name__}:Dealt"}, "GOALS"),
        ({"wrapper": [f"{__name__}:Forgetful"]}, "TimeLimit._elapsed_steps"),
    ],
)
def test_state_that_was_lost_is_named(settings, cause, caplog):
    cut_run(**settings)
    caplog.clear()
    resume("run")
    assert not is_exact() and cause in caplog.text


LAB = """
import a2c_ppo_acktr as a2c
from tests.support.unruly import Walk

class Shaped(Walk):
    def step(self, action):
        from lab_terms import SCALE
        seen, reward, *rest = super().step(action)
        return seen, reward * SCALE, *rest

class Scaled(a2c.PPO):
    def surrogate(self, ratios, advantages):
        from lab_terms import SCALE
        return SCALE * super().surrogate(ratios, advantages)
"""


@pytest.mark.parametrize("settings", [{"env_name": "lab:Shaped"}, {"algo": "lab:Scaled"}])
@pytest.mark.parametrize(("edited", "exact"), [("SCALE = 2", False), ("SCALE = 1  # yes", True)])
def test_an_edit_to_a_helper_module_is_recorded(settings, edited, exact, monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("lab.py").write_text(LAB)
    Path("lab_terms.py").write_text("SCALE = 1")
    importlib.invalidate_caches()
    try:
        cut_run(**settings)
        Path("lab_terms.py").write_text(edited)
        del sys.modules["lab_terms"]
        resume("run")
    finally:
        for name in ("lab", "lab_terms"):
            sys.modules.pop(name, None)
    assert is_exact() == exact != ("the code of lab_terms has changed" in caplog.text)


def test_an_edit_to_the_package_is_recorded(monkeypatch, caplog):
    monkeypatch.setattr(plugins, "__file__", "copy/training/plugins.py")
    Path("copy/algo").mkdir(parents=True)
    Path("copy/algo/ppo.py").write_text("WEIGHT = 0.5")
    cut_run()
    Path("copy/algo/ppo.py").write_text("WEIGHT = 5.0")
    resume("run")
    assert not is_exact() and "the code of a2c_ppo_acktr has changed" in caplog.text
