"""Self-play against past policies."""

import json

import pytest
import torch

from a2c_ppo_acktr import UsageError, load_config, load_policy, resume, train
from a2c_ppo_acktr.runs.policies import weights_sha256
from tests.support.games import GAMES, ROUND, TIC_TAC_TOE
from tests.support.runs import crash, progress, read_json, tiny_run, tiny_trainer

DUEL = {"env_backend": "pettingzoo", "env_name": f"{GAMES}:Duel", "warmup_steps": 0}
BATTLE = {"env_backend": "magent", "env_name": "battle", "warmup_steps": 0}
BATTLE |= {"env_kwargs": {"map_size": 12, "max_steps": ROUND}, "cnn": "none"}
POOL = {"opponent_pool": 2, "pool_interval": 1, "share_policy": ("all",)}


def always_play(policy, action):
    *_, weight, bias = policy.actor.parameters()
    with torch.no_grad():
        weight.zero_()
        bias.fill_(-50)[action] = 50


@pytest.mark.parametrize("shared", [("all",), ()])
def test_a_past_policy_plays_a_whole_round_and_is_not_learned_from(shared):
    """In rollout k every policy plays k % 3, so an action tells when its policy was saved."""
    settings = POOL | {"share_policy": shared, "num_steps": ROUND // 2, "lr": 0}
    with tiny_trainer(**DUEL | settings) as trainer:
        trainer.start()
        envs, sent, ages = trainer.collector.envs, [], set()
        send = envs.send
        envs.send = lambda lane, rows: (sent.append(dict(rows)), send(lane, rows))
        for rollout in range(16):
            for policy in trainer.policies.values():
                always_play(policy, rollout % 3)
            stats = trainer.collect()
            for learner in trainer.learners.values():
                storage = learner.player.storage
                assert storage.slots == 6 * len(learner.groups) and storage.live.all()
                assert (storage.actions == rollout % 3).all()
            metrics = trainer.learn(stats).metrics
            if rollout % 2:  # a round has ended, of three steps in each of two rollouts
                assert metrics["return_vs_pool"] == 3 * ((rollout - 1) % 3 + rollout % 3)
                for group, slots in (("blue", slice(0, 2)), ("red", slice(4, 6))):
                    (action,) = {int(a) for rows in sent[-ROUND:] for a in rows[group][slots, 0]}
                    ages.add((rollout - 1 - action) % 3)
        assert ages == {0, 1} and trainer.env_steps == 16 * 3 * 16


def test_the_pool_holds_the_last_policies_that_were_due():
    with tiny_trainer(**DUEL | POOL | {"pool_interval": 2, "num_steps": 2}) as trainer:
        trainer.start()
        (learner,), hashes = trainer.learners.values(), []
        for _ in range(7):
            hashes.append(weights_sha256({"": learner.policy}))
            trainer.update()
        saved = [weights_sha256({"": each}) for each in learner.player.everyone.actor.saved]
    assert saved == [hashes[6], hashes[2], hashes[4]] and len(set(hashes)) == 7


@pytest.mark.parametrize(
    ("settings", "workers"),
    [
        (DUEL | {"env_name": f"{GAMES}:Cards", "recurrent_policy": True, "frame_stack": 2}, 2),
        (BATTLE | {"learn_slots": 16, "num_env_steps": 900, "share_policy": ()}, 0),
    ],
    ids=["turns", "magent"],
)
def test_workers_and_a_resume_change_no_bit(settings, workers):
    def outcome():
        rows = [{k: v for k, v in row.items() if "second" not in k} for row in progress("run")]
        return read_json("run/summary.json")["weights_sha256"], rows

    if settings["env_backend"] == "magent":
        pytest.importorskip("magent2")
    small = {"num_steps": 4, "num_env_steps": 96, "eval_episodes": 2, "log_interval": 1}
    tiny_run("run", save_interval=2, keep_checkpoints=9, **POOL | small | settings)
    expected = outcome()
    assert any(row["return_vs_pool"] for row in expected[1])
    crash()
    resume("run", num_workers=workers)
    assert outcome() == expected and len(expected[1]) > 4


def test_the_preset_shares_one_policy_and_logs_each_seat_against_a_random_player(cli):
    small = {"num_processes": 4, "num_env_steps": 128, "eval_episodes": 20, "num_workers": 0}
    small |= {"engine": "torch", "save_dir": ""}
    train(load_config(preset="self-play", env_name=TIC_TAC_TOE, log_dir="run", **small))
    last, returns = progress("run")[-1], []
    flags = ["--against", "random", "--episodes", 20, "--json"]
    for seat in ("player_1", "player_2"):
        status, out, errors = cli("eval", "run", "--group", seat, *flags)
        assert status == 0, errors
        returns.append(json.loads(out)["mean_return"])
        assert float(last[f"{seat}/return_vs_random"]) == pytest.approx(returns[-1])
        assert float(last[f"{seat}/win_rate_vs_random"]) == json.loads(out)["win_rate"]
    assert float(last["eval_return"]) == pytest.approx(sum(returns) / 2)
    assert load_policy("run").action_space.n == 9  # with no group


def test_a_lone_team_is_split_into_sides_and_all_shares_what_it_can():
    with tiny_trainer(**DUEL | POOL | {"env_name": "pettingzoo.classic.rps.rps:parallel_env"}) as t:
        assert list(t.learners) == ["player_0+player_1"]
    with tiny_trainer(**DUEL | POOL | {"env_name": f"{GAMES}:Motley"}) as trainer:
        assert list(trainer.learners) == ["fox_0+hen_0", "fox_1+hen_1"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (DUEL | {"train_groups": ("red",)}, "needs two groups that learn, and only red does"),
        (DUEL | {"num_processes": 1}, "leaves blue no world to learn in"),
        ({}, "--opponent-pool needs --env-backend magent or pettingzoo"),
    ],
)
def test_a_pool_that_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        tiny_run("run", opponent_pool=2, **settings)
