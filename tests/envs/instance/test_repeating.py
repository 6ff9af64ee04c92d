"""One seed gives one result, or the run says why not."""

import random
from contextlib import closing

import numpy as np
import pytest
import torch

from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.policy.actor_critic import torch_threads
from tests.support.continuations import play, resume_outcome, source_of
from tests.support.runs import read_json, tiny_run
from tests.support.unruly import UNRULY


def course(name, seed=1, **settings):
    source = source_of(f"{UNRULY}:{name}", **{"num_processes": 3} | settings)
    with closing(source.open(seed, 1)) as envs:
        envs.reset()
        return play(envs, 16), envs.why_unrepeatable()


@pytest.mark.parametrize(
    "name", ["UsesGlobals", "ReseedsGlobals", "DropsTheSeed", "ForgetsTheSeed", "LoadsOnce"]
)
def test_loose_randomness_is_made_to_repeat(name, caplog):
    before = random.getstate(), np.random.get_state()[1].tobytes()
    seen, _ = course(name)
    assert course(name) == (seen, None) != course(name, seed=2) and not caplog.text
    assert len(set(np.frombuffer(seen[-1], np.float32, 3))) == 3  # the copies differ
    assert (random.getstate(), np.random.get_state()[1].tobytes()) == before
    assert resume_outcome(source_of(f"{UNRULY}:{name}", num_processes=2), 17, 20) == "exact"


def test_global_generators_give_the_same_at_any_worker_count():
    assert course("UsesGlobals", num_workers=2) == course("UsesGlobals")


def test_torch_has_one_thread_and_a_generator_of_its_own():
    before = torch.get_rng_state()
    with torch_threads(2):
        seen = course("ComputesWithTorch")
        assert torch.get_num_threads() == 2
    assert seen == course("ComputesWithTorch") and torch.equal(torch.get_rng_state(), before)
    assert resume_outcome(source_of(f"{UNRULY}:ComputesWithTorch"), 9, 9) == "exact"


@pytest.mark.parametrize(
    ("name", "workers", "cause"),
    [
        ("CountsCopies", 0, "share CountsCopies.made"),
        ("ListsEpisodes", 1, "share tests.support.unruly.EPISODES"),
        ("ReadsTheClock", 0, "behaved differently"),
    ],
)
def test_what_cannot_repeat_is_named_once_and_not_claimed(name, workers, cause, caplog):
    settings = {"num_workers": workers, "engine": "torch", "save_interval": 1}
    tiny_run("run", env_name=f"{UNRULY}:{name}", **settings)
    manifest = read_json("run/run.json")
    assert not manifest["repeatable"] and cause in manifest["unrepeatable_because"]
    assert caplog.text.count(cause) == 1


@pytest.mark.parametrize("name", ["OldReset", "NoOptions"])
def test_an_old_reset_plays_the_same_when_it_is_registered(name):
    assert course(f"{name}-v0") == course(name)


def test_each_copy_gets_its_number_evaluations_too():
    settings = {"env_name": f"{UNRULY}:Numbered", "eval_interval": 2, "engine": "torch"}
    assert tiny_run("run", env_index_kwarg="rank", **settings).status == "finished"
    source = source_of(f"{UNRULY}:Numbered", num_processes=2)
    with pytest.raises(EnvError, match="(?s)Environment 1 .*FileExistsError.*--env-index-kwarg"):
        source.open(1, 1)
