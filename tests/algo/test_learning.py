"""What must hold of an update, for every kind of policy."""

import pytest
import torch

from a2c_ppo_acktr.core.types import MAIN_GROUP
from tests.algo.gail.test_gail import GAIL, padded
from tests.support.envs import Counting
from tests.support.runs import ENVS, episodes, progress, tiny_run, tiny_trainer, updates_of

ENGINES = ["torch", "compiled"]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("frame_stack", [1, 3])
@pytest.mark.parametrize(
    ("task", "kind"),
    [("vectors", "compiled")]
    + [(t, k) for t in ("vectors", "pixels") for k in ("torch", "gru", "lstm")],
)
def test_the_first_ratio_is_one(task, kind, frame_stack, masked):
    settings = {"engine": kind}
    if kind in ("gru", "lstm"):
        settings = {
            "recurrent_policy": True,
            "recurrent_cell": kind,
            "recurrent_size": 16,
            "chunk_length": 5,
        }
    # With a range this narrow, any ratio that is not 1 counts as clipped.
    settings |= {"ppo_epoch": 1, "num_mini_batch": 1, "clip_param": 1e-5, "actor_gain": 1}
    settings |= {"env_kwargs": {"masked": masked}, "frame_stack": frame_stack, "num_lanes": 2}
    with tiny_trainer(env_name=f"{ENVS}:{task}", num_env_steps=192, **settings) as trainer:
        trainer.start()
        assert [report.metrics["clip_fraction"] for report in updates_of(trainer)] == [0, 0, 0]


@pytest.mark.parametrize(
    ("kind", "algo"),
    [(kind, algo) for kind in (*ENGINES, "recurrent") for algo in ("ppo", "a2c")]
    + [("torch", "acktr"), ("gail", "ppo")],
)
def test_garbage_in_dead_rows_changes_nothing(kind, algo):
    torch.save(padded(width=3, actions=torch.zeros(2, 6, 2)), "demos.pt")

    def outcome(garbage):
        special = {"recurrent": {"recurrent_policy": True}, "gail": GAIL | {"engine": "torch"}}
        settings = special.get(kind, {"engine": kind})
        with tiny_trainer(env_name=f"{ENVS}:Faulty", algo=algo, **settings) as trainer:
            learner = trainer.learners[MAIN_GROUP]
            storage = learner.player.storage
            trainer.start()
            trainer.collector.collect(16)
            # The row after an episode's end becomes a filler, as in next-step autoreset.
            storage.live[10], storage.first[10], storage.first[11] = False, False, True
            for column in (
                storage.obs["vector"],
                storage.actions,
                storage.log_probs,
                storage.rewards,
            ):
                column[10] = garbage
            storage.values[10] = garbage
            return learner.update(0.0), learner.policy.state_dict(), learner.state_dict()["rewards"]

    torch.testing.assert_close(outcome(0.0), outcome(-1234.5), rtol=0, atol=0)


@pytest.mark.parametrize("proper", [True, False])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_time_limit_is_bootstrapped_from_the_final_observation(engine, proper):
    settings = {"normalize_obs": False, "normalize_reward": False, "hidden_sizes": (), "lr": 0}
    settings |= {"use_proper_time_limits": proper, "gamma": 0.5, "engine": engine}
    with tiny_trainer(env_name=f"{ENVS}:Counting", **settings) as trainer:
        learner = trainer.learners[MAIN_GROUP]
        learner.policy.critic[0].weight.data[:] = torch.tensor([0.0, 0, 10, 0])  # 10 x the step
        trainer.start()
        trainer.collector.collect(16)
        learner.algorithm.update(0.0)
        storage = learner.player.storage
        ends = (storage.terminated | storage.truncated).nonzero().tolist()
        assert storage.truncated.any() and storage.terminated.any()
        for step, slot in ends:
            identity, episode, *_ = storage.obs["vector"][step, slot].long().tolist()
            final_value = 10 * Counting.length(identity, episode) * (proper and episode % 2)
            expected = storage.rewards[step, slot] + 0.5 * final_value
            assert abs(storage.returns[step, slot] - expected) < 1e-4


def test_a_recurrent_policy_values_the_final_observation_with_its_memory():
    with tiny_trainer(
        env_name=f"{ENVS}:Faulty", recurrent_policy=True, frame_stack=2, lr=0
    ) as trainer:
        learner = trainer.learners[MAIN_GROUP]
        storage = learner.player.storage
        trainer.start()
        trainer.collector.collect(16)
        episode, (_, final) = storage.inputs(storage.row_numbers[:10]), storage.final_inputs()
        learner.algorithm.update(0.0)
        whole = episode._replace(
            obs={"vector": torch.cat([episode.obs["vector"], final.obs["vector"]])},
            first=torch.cat([episode.first, final.first]),
        )
        torch.testing.assert_close(storage.final_values[9], learner.policy.value(whole)[-4:])


@pytest.mark.parametrize("engine", ENGINES)
def test_actions_are_clipped_for_the_environment_and_stored_unclipped(engine):
    with tiny_trainer(env_name=f"{ENVS}:Faulty", engine=engine) as trainer:
        trainer.start()
        trainer.collector.collect(16)
        storage = trainer.learners[MAIN_GROUP].player.storage
        assert storage.actions.abs().max() > 1
        # The reward is the action that it was given, and its bounds are -0.5 and 0.5.
        assert storage.rewards.equal(0.5 * storage.actions[..., 0].clamp(-1, 1))


@pytest.mark.parametrize("advantage_norm", ["rollout", "minibatch"])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_minibatch_of_one_row_gives_no_nan(engine, size, advantage_norm):
    sizes = {"num_processes": 1, "num_steps": size, "num_mini_batch": size, "num_env_steps": 6}
    assert (
        tiny_run("run", engine=engine, advantage_norm=advantage_norm, **sizes).status == "finished"
    )
    assert float(progress("run")[-1]["policy_loss"]) != 0


@pytest.mark.parametrize("algo", ["ppo", "a2c"])
@pytest.mark.parametrize(("slots", "minibatches", "length"), [(1, 4, 4), (5, 2, 16), (3, 7, 5)])
def test_sequences_are_as_long_as_the_minibatches_allow(slots, minibatches, length, algo):
    sizes = {"num_processes": slots, "num_mini_batch": minibatches, "num_env_steps": 32 * slots}
    with tiny_trainer(recurrent_policy=True, algo=algo, **sizes) as trainer:
        trainer.start()
        assert trainer.config.chunk_length == (length if algo == "ppo" else 16)
        assert [report.update for report in updates_of(trainer)] == [1, 2]


def test_the_schedule_follows_upstreams():
    tiny_run("run", use_linear_lr_decay=True, lr=0.004, log_interval=1)
    assert [float(row["lr"]) for row in progress("run")] == [0.004, 0.003, 0.002, 0.001]


def test_critic_keys_reach_the_value_and_not_the_action():
    with tiny_trainer(
        env_name=f"{ENVS}:nested", critic_keys=("secret",), engine="torch"
    ) as trainer:
        trainer.start()
        learner = trainer.learners[MAIN_GROUP]
        storage = learner.player.storage
        inputs = storage.inputs(storage.row_numbers[0])
        changed = inputs._replace(
            obs=inputs.obs | {"critic_vector": inputs.obs["critic_vector"] + 1}
        )
        before, after = (learner.policy.act(each, storage.noise[0]) for each in (inputs, changed))
        assert before.actions.equal(after.actions) and not before.values.equal(after.values)


@pytest.mark.parametrize("cell", [None, "gru", "lstm"])
def test_only_a_policy_with_memory_recalls_a_cue(cell):
    memory = (
        {"recurrent_policy": True, "recurrent_cell": cell, "recurrent_size": 16} if cell else {}
    )
    sizes = {"num_processes": 32, "num_steps": 10, "num_env_steps": 9600, "ppo_epoch": 4}
    tiny_run("run", env_name=f"{ENVS}:CueRecall", lr=5e-3, hidden_sizes=(16,), **sizes, **memory)
    recalled = sum(score for score, _ in episodes("run")[-400:]) / 400
    assert recalled > 0.95 if cell else recalled < 0.6
