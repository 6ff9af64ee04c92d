import json
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from a2c_ppo_acktr import evaluate, load_policy
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.runs.checkpoints import read_checkpoint
from tests.support.envs import Counting
from tests.support.runs import ENVS, episodes, progress, tiny_run


@pytest.mark.parametrize(
    "settings", [{}, {"recurrent_policy": True, "eval_deterministic": False}], ids=str
)
def test_evaluating_does_not_change_the_training_result(settings):
    plain = tiny_run("plain", **settings)
    assert tiny_run("judged", eval_interval=1, **settings).weights_sha256 == plain.weights_sha256
    assert episodes("judged") == episodes("plain")


def test_the_best_checkpoint_is_the_best_evaluation_and_eval_repeats_the_last(cli):
    tiny_run("run", eval_interval=2, num_env_steps=640, lr=0.01)
    scores = {int(row["update"]): float(row["eval_return"]) for row in progress("run")}
    assert list(scores) == [2, 4, 6, 8, 10] and len(set(scores.values())) > 1
    best = read_checkpoint(Path("run/checkpoints/best.pt"))
    assert scores[best["trainer"]["updates"]] == max(scores.values())
    assert json.loads(cli("eval", "run", "--json")[1])["mean_return"] == pytest.approx(scores[10])


class Lottery(gymnasium.Env):
    """Pays a number that only the seed decides, so that equal returns mean equal seeds."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.np_random.normal(), True, False, {}


def test_a_policy_that_evaluation_chose_is_scored_on_other_seeds():
    settings = {"env_name": f"{__name__}:Lottery", "eval_interval": 1, "engine": "torch"}
    tiny_run("run", **settings)
    tiny_run("stopped", stop_at="eval_return>=-9", **settings)
    seen = evaluate("run")
    assert seen["mean_return"] == pytest.approx(float(progress("run")[-1]["eval_return"]))
    fresh = evaluate("run", best=True)["returns"]
    assert not set(fresh) & set(seen["returns"])
    for chosen in ("run/checkpoints/best.pt", load_policy("run", best=True), "stopped"):
        assert evaluate(chosen)["returns"] == fresh


def test_each_environment_plays_its_quota_on_seeds_of_its_own(cli):
    tiny_run("run", env_name=f"{ENVS}:Counting")
    expected = []
    for slot in range(16):
        env = Counting()
        env.reset(seed=derive_seed(derive_seed(1, Stream.EVALUATION), Stream.ENVIRONMENT, slot))
        expected += [Counting.length(env.identity, n) for n in range(3 if slot < 3 else 2)]
    assert json.loads(cli("eval", "run", "--episodes", "35", "--json")[1])["lengths"] == expected


def test_it_is_deterministic_unless_asked_to_sample(cli):
    tiny_run("run", env_name=f"{ENVS}:Faulty", actor_gain=0, lr=0)  # the likeliest action pays 0

    def returns(*flags):
        return json.loads(cli("eval", "run", "--json", *flags)[1])["returns"]

    assert returns() == [0] * 10
    assert returns("--sample") == returns("--sample") != returns("--sample", "--seed", "2")


def test_it_samples_if_the_run_says_so_unless_asked_not_to(cli):
    settings = {"actor_gain": 0, "lr": 0, "eval_deterministic": False, "eval_interval": 4}
    tiny_run("run", env_name=f"{ENVS}:Faulty", **settings)
    sampled = json.loads(cli("eval", "run", "--json")[1])
    assert sampled["mean_return"] == pytest.approx(float(progress("run")[-1]["eval_return"]))
    assert sampled == evaluate("run") and not sampled["deterministic"]
    assert json.loads(cli("record", "run", "--json", "--out", "a.pt")[1])["mean_return"] != 0
    assert json.loads(cli("eval", "run", "--json", "--deterministic")[1])["returns"] == [0] * 10


class Endless(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(action)[0], 1.0, False, False, {}


def test_an_episode_that_never_ends_is_cut_with_a_notice(cli):
    tiny_run("run", env_name=f"{ENVS}:Counting", wrapper=f"{__name__}:Endless")
    _, out, notes = cli("eval", "run", "--json", "--episodes", "2", "--eval-max-steps", "64")
    assert json.loads(out)["returns"] == [64, 64] and "--eval-max-steps" in notes


def test_every_episode_is_played_from_a_new_start_and_the_cut_ones_are_marked(cli):
    tiny_run("pendulum", env_name="Pendulum-v1", engine="torch")
    results = evaluate("pendulum", 40, eval_max_steps=5)
    assert results["lengths"] == [5] * 40 and all(results["cut"])
    assert len(set(results["returns"])) == 40
    tiny_run("run", engine="torch")
    flags = ("run", "--episodes", 50, "--eval-max-steps", 16, "--sample")
    results = json.loads(cli("record", *flags, "--json", "--out", "a.pt")[1])
    lengths, cut = np.array(results["lengths"]), np.array(results["cut"])
    assert len(lengths) == 50 and (lengths[cut] == 16).all() and 0 < cut.sum() < 50
    assert re.search(r"\d+ of them were cut", cli("eval", *flags)[1])
    for episode, length in zip(torch.load("a.pt")["episodes"], lengths, strict=True):
        assert episode["first"].tolist() == [True] + [False] * (length - 1)


def test_a_cooperative_game_has_no_win_rate(cli):
    game = {"env_name": "mpe2.simple_spread_v4:parallel_env", "env_backend": "pettingzoo"}
    tiny_run("run", env_kwargs={"max_cycles": 4}, engine="torch", num_env_steps=192, **game)
    assert progress("run")[-1]["agent/mean_return"] and not progress("run")[-1]["agent/win_rate"]
    assert "won" not in cli("eval", "run", "--group-policy", "agent=random")[1]
    assert evaluate("run", 2)["win_rate"] is None


def test_a_policy_that_does_not_fit_shows_both_spaces(cli):
    tiny_run("run")
    status, _, error = cli("eval", "run", "--env-name", "Acrobot-v1")
    assert status == 2 and all(
        part in error for part in ("(4,)", "(6,)", "Discrete(2)", "Discrete(3)")
    )


class Shifted(gymnasium.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gymnasium.spaces.Discrete(2, start=5)

    def action(self, action):
        return action - 5


def test_spaces_of_the_same_size_and_another_meaning_do_not_fit(cli):
    tiny_run("run")
    status, _, error = cli("eval", "run", "--wrapper", f"{__name__}:Shifted")
    assert status == 2 and "start=5" in error


def test_the_size_of_the_training_run_does_not_limit_the_workers(cli):
    tiny_run("run", num_processes=1)
    assert cli("eval", "run", "--num-workers", "2")[0] == 0


@pytest.mark.parametrize(
    ("path", "message"), [("nowhere", "no run folder"), (".", "has no run.json")]
)
def test_what_is_not_a_run_is_refused(cli, path, message):
    status, _, error = cli("eval", path)
    assert status == 2 and message in error
