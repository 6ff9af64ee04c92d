"""What a plug-in can reach resumes to the unbroken hash, and ``exact`` is honest."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.state import table
from tests.support import holders, mixes
from tests.support.runs import crash, last_resume, read_json, tiny_config, tiny_run
from tests.support.unruly import UNRULY, Walk

SMALL = {"env_name": f"{UNRULY}:Walk", "num_processes": 2, "num_steps": 4, "num_env_steps": 40}
SMALL |= {"ppo_epoch": 1, "num_mini_batch": 1, "warmup_steps": 0, "hidden_sizes": (4,)}
SMALL |= {"engine": "torch", "save_interval": 2, "quiet": True}
SAVED = [*mixes.RESTORED, *holders.LEARNERS]


def forget_globals():
    holders.VISITS.clear()
    holders.CALLS = 0


def hashes(**settings):
    """Return the hash of a whole run, and that of its resume from update 2."""
    forget_globals()
    whole = tiny_run("run", **SMALL | settings)
    crash()
    forget_globals()
    return whole.weights_sha256, a2c.resume("run").weights_sha256


def held_by(holder, parts, hidden_for=0):
    kwargs = {"parts": parts, "hidden_for": hidden_for}
    return {
        "algo": {"algo": holders.Algorithm, "algo_kwargs": kwargs},
        "transform": {"reward_transform": [holders.Transform], "reward_transform_kwargs": kwargs},
        "callback": {"callback": [holders.Callback], "callback_kwargs": kwargs},
        "env": {"env_name": "tests.support.mixes:mixed", "env_kwargs": kwargs},
    }[holder]


@pytest.mark.parametrize("holder", ["algo", "transform", "callback"])
def test_every_kind_at_once(holder):
    whole, resumed = hashes(**held_by(holder, [[kind, "attribute", True] for kind in SAVED]))
    assert resumed == whole and last_resume()["inexact_because"] == [] and last_resume()["exact"]


@pytest.mark.parametrize("seed", range(16))
def test_a_random_mix(seed):
    """Some parts show only after the updates that can be compared, or after the run."""
    draw, settings, is_reachable = random.Random(seed), {}, True
    for holder in draw.sample(["algo", "transform", draw.choice(["callback", "env"])], 2):
        kinds = draw.choices(list(mixes.KINDS) if holder == "env" else SAVED, k=draw.randint(1, 5))
        parts = [[kind, draw.choice(mixes.PLACES[:-1]), True] for kind in kinds]
        settings |= held_by(holder, parts, draw.choice([0, 14 if holder == "env" else 3]))
        is_reachable &= not mixes.NOT_RESTORED.keys() & kinds
    forget_globals()
    whole = tiny_run("run", **SMALL | settings).weights_sha256
    crash()
    with Path("run/digests.bin").open("r+b") as digests:  # as if it was killed after update 3
        digests.truncate(digests.seek(0, 2) - 40)
    forget_globals()
    is_same, record = a2c.resume("run").weights_sha256 == whole, last_resume()
    assert is_same or not record["exact"], settings
    assert bool(record["exact"]) == (not record["inexact_because"])
    assert not is_reachable or (is_same and record["exact"]), (settings, record["inexact_because"])


def test_the_policys_attributes_frozen_layers_and_hooks_come_back():
    whole, resumed = hashes(network=holders.Tempered, callback=[holders.Anneal])
    assert resumed == whole != tiny_run("plain", **SMALL).weights_sha256
    assert last_resume()["exact"]


@pytest.mark.parametrize("holder", ["algo", "transform", "callback"])
@pytest.mark.parametrize("kind", ["iterator", "suspended"])
def test_what_cannot_be_saved_is_refused_by_name_before_training(holder, kind):
    with pytest.raises(a2c.UsageError, match=r"\.part0 holds a (count|generator)"):
        tiny_run("run", **SMALL | held_by(holder, [[kind, "attribute", True]]))
    assert not Path("run").exists()


def test_state_past_the_limit_is_refused_by_name_unless_it_is_never_saved(monkeypatch):
    class Hoards(a2c.PPO):
        def __init__(self, *args):
            super().__init__(*args)
            self.hoard = np.zeros(2**17)

    monkeypatch.setattr(table, "MOST_BYTES", 2**19)
    with pytest.raises(
        a2c.UsageError, match="Hoards.hoard holds more than 4,194,304 values or 2 GB"
    ):
        tiny_run("run", algo=Hoards, **SMALL)
    spares = type("Spares", (Hoards,), {"never_saved": ("hoard",)})
    assert tiny_run("run", algo=spares, **SMALL).status == "finished"


class Notifies:
    def __init__(self):
        self.token, self.count = "hunter2-hunter2", 0
        self.log = Path("notes.txt").open("a")  # noqa: SIM115

    def on_update(self, run, update):
        self.run, self.count = run, self.count + 1
        print(self.count, file=self.log, flush=True)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_callback_may_hold_files_and_the_run_and_its_constants_are_not_stored():
    hashes(callback=[Notifies])
    assert Path("notes.txt").read_text().split() == list("12345345") and last_resume()["exact"]
    assert b"hunter2" not in Path("run/checkpoints/best.pt").read_bytes()


class OnDisk(a2c.RewardTransform):
    def apply(self):
        with Path("tally").open("a") as tally:
            tally.write("x")
            self.storage.rewards[0] += tally.tell()


def test_state_out_of_reach_is_seen_and_a_second_resume_is_not_fooled_by_the_first():
    whole, resumed = hashes(reward_transform=[OnDisk])
    assert resumed != whole and last_resume()["exact"] is False
    assert "update 3 gave another result" in last_resume()["inexact_because"][0]
    crash()
    Path("run/digests.bin").unlink()
    for _ in range(2):  # both lose the same state, so they agree with each other
        Path("tally").unlink()
        a2c.resume("run")
        assert last_resume()["exact"] is None
        crash()


def test_a_loops_own_variable_is_missed_only_where_that_is_said():
    def loop(killed_at=None):
        with a2c.Run(tiny_config(log_dir="run", resume=True, **SMALL)) as run:
            for count, update in zip(itertools.count(1), run):
                run.envs.set_attr("stride", count)
                if update.update == killed_at:
                    raise KeyboardInterrupt

    for killed_at, exact in ((3, None), (4, False)):
        with pytest.raises(KeyboardInterrupt):
            loop(killed_at)
        loop()
        assert last_resume()["exact"] is exact
        Path("run").rename(f"run-{killed_at}")


def test_a_changed_setting_is_among_the_causes():
    tiny_run("run", **SMALL)
    a2c.resume("run", num_env_steps=48)
    assert last_resume()["exact"] is False
    assert last_resume()["inexact_because"] == ["--num-env-steps: 40 -> 48"]


class Prints(Walk):
    observation_space = type(Walk.observation_space)(-np.inf, np.inf, (1,))

    def noise(self):
        return len(str(self.observation_space)) if getattr(self, "steps", 0) > 5 else 0.0


def test_printing_a_space_of_the_class_changes_nothing():
    tiny_run("run", **SMALL | {"env_name": Prints, "num_workers": 0})
    assert read_json("run/run.json")["repeatable"]
