"""A restore brings back state, and neither handles nor the constants of an older file."""

import importlib
import sys
from contextlib import closing
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.box2d import LunarLander
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from minigrid.envs import DynamicObstaclesEnv

from a2c_ppo_acktr import resume
from a2c_ppo_acktr.migrations.v1_state import _environment
from tests.support.continuations import play, resume_outcome, source_of
from tests.support.runs import read_json, tiny_run
from tests.support.unruly import UNRULY, Walk


def saved(name, steps=17):
    with closing(source_of(name).open(1, 1)) as envs:
        envs.reset()
        play(envs, steps)
        return envs.state_dict()


def test_handles_stay_those_of_the_new_instance():
    source = source_of(f"{UNRULY}:Client")
    with closing(source.open(1, 1)) as original, closing(source.open(1, 1)) as restored:
        original.reset()
        play(original, 17)
        (old,), (new,) = (envs._own_steppers[0]._envs for envs in (original, restored))
        before = new.server.pid, new.server.stdin, new.ends[0].fileno()
        assert restored.load_state_dict(original.state_dict()) is None
        assert (new.server.pid, new.server.stdin, new.ends[0].fileno()) == before
        assert new.log_fd != old.log_fd and "cannot be read" in restored.why_inexact()
        assert play(restored, 9) == play(original, 9)


def test_an_older_checkpoint_restores_no_process_id():
    with closing(source_of(f"{UNRULY}:Client").open(1, 1)) as envs:
        envs.reset()
        state, (env,) = envs.state_dict(), envs._own_steppers[0]._envs
        old = {"attributes": '{"0.server:Popen": {"pid": 1}, "0": {"steps": 0}}', "opaque": None}
        state["slots"][0]["snapshot"], pid = _environment(old), env.server.pid
        assert envs.load_state_dict(state) is None and env.server.pid == pid


def test_an_edited_constant_counts_and_is_named_while_its_neighbour_is_restored(monkeypatch):
    state = saved(f"{UNRULY}:Configured")
    monkeypatch.setenv("STRIDE", "5")
    with closing(source_of(f"{UNRULY}:Configured").open(1, 1)) as envs:
        assert envs.load_state_dict(state) is None
        assert envs.get_attr("settings") == [{"stride": 5, "games": 3}]
        assert envs.get_attr("stride") == [5]
        assert 'another Configured.settings["stride"]' in envs.why_inexact()


LAB = """
import gymnasium
from tests.support.unruly import Walk

class Paid(Walk):
    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward + 1, *rest
"""


@pytest.mark.parametrize(
    ("old", "new", "exact"), [("+ 1", "+ 2", False), ("\nclass", "\n# A remark.\nclass", True)]
)
def test_an_edit_to_the_code_is_recorded(old, new, exact, monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("edited.py").write_text(LAB)
    importlib.invalidate_caches()
    try:
        tiny_run("run", env_name="edited:Paid", save_interval=2, engine="torch")
        Path("run/checkpoints/update-000000000004.pt").unlink()
        Path("run/summary.json").unlink()
        Path("edited.py").write_text(LAB.replace(old, new) + "\n")
        del sys.modules["edited"]
        resume("run")
    finally:
        sys.modules.pop("edited", None)
    assert read_json("run/run.json")["resumes"][0]["exact"] == exact
    assert ("the code of edited has changed" in caplog.text) != exact


class OwnHopper(HopperEnv):
    def reset_model(self):
        self.model.body_mass[1] = self.np_random.uniform(3, 4)
        return super().reset_model()


class OwnGrid(DynamicObstaclesEnv):
    pass


class OwnLander(LunarLander):
    pass


class Bonus(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seen = set()

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.seen.add(str(observation)[:9])
        return observation, reward + len(self.seen), *rest


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (f"{__name__}:OwnHopper", {"wrapper": ("gymnasium.wrappers:NormalizeObservation",)}),
        (f"{__name__}:OwnGrid", {"wrapper": ("gymnasium.wrappers:RecordEpisodeStatistics",)}),
        ("Hopper-v5", {"wrapper": (f"{__name__}:Bonus",)}),
        ("LunarLander-v3", {"wrapper": (f"{__name__}:Bonus",)}),
        ("HopperBulletEnv-v0", {"wrapper": (f"{__name__}:Bonus",)}),
        ("Taxi", {"wrapper": (f"{__name__}:Bonus",)}),
        ("PongNoFrameskip-v4", {"wrapper": (f"{__name__}:Bonus",)}),
    ],
)
def test_own_code_over_a_simulator_is_restored_exactly(name, settings):
    assert resume_outcome(source_of(name, **settings), 60, 40) == "exact"


def test_a_native_world_that_cannot_be_read_is_replayed_but_not_vouched_for():
    assert "whose state cannot be read" in resume_outcome(source_of(f"{__name__}:OwnLander"), 9, 9)


class Market(Walk):
    """Its state has the names that Gymnasium gives to its own notes."""

    def __init__(self):
        self.metadata, self.stride = {"render_modes": [], "clock": 0}, 1

    def reset(self, **options):
        self.episode_start_time = self.metadata["clock"]
        return super().reset(**options)

    def noise(self):
        self.metadata["clock"] += 1
        return self.metadata["clock"] * self.episode_start_time


class Spawning(Walk):
    def noise(self):
        return self.np_random.spawn(1)[0].normal()


class Visits(Walk):
    def __init__(self):
        self.found, self.stride = set(), 1

    def noise(self):
        cell = tuple(self.np_random.integers(30, size=2).tolist())
        is_new = cell not in self.found
        self.found.add(cell)
        return is_new + len(self.found) + sorted(self.found)[0][0]


@pytest.mark.parametrize("name", ["Market", "Spawning", "Visits"])
def test_state_that_is_easily_overlooked_is_restored(name):
    assert resume_outcome(source_of(f"{__name__}:{name}"), 200, 40) == "exact"


class Schedule:
    def reset(self):
        self.count = 0

    def step(self):
        self.count += 1


class Scheduled(Walk):
    def __init__(self, schedule):
        self.schedule, self.stride = schedule, 1

    def noise(self):
        self.schedule.step()
        return 0.0


def test_a_shared_object_with_step_and_reset_is_not_taken_for_an_environment():
    schedule = Schedule()
    schedule.reset()
    source = source_of(f"{__name__}:Scheduled", env_kwargs={"schedule": schedule})
    assert "does not repeat" in resume_outcome(source, 9, 9)
