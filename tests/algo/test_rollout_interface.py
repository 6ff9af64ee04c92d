"""Columns, ``over_rollout``, ``gae`` and ``mode``, against the stock fields and known answers."""

from contextlib import contextmanager

import pytest
import torch

from a2c_ppo_acktr import RunError
from tests.support.games import GAMES
from tests.support.runs import ENVS, tiny_trainer

COUNTING = {"env_name": f"{ENVS}:Counting", "frame_stack": 2, "advantage_norm": "none"}
CASES = {
    "plain": COUNTING,
    "limits as ends": COUNTING | {"use_proper_time_limits": False},
    "recurrent": COUNTING | {"recurrent_policy": True, "chunk_length": 5},
    "agents": {"env_backend": "pettingzoo", "env_name": f"{GAMES}:Farm", "advantage_norm": "none"},
}


@contextmanager
def after_a_rollout(**settings):
    with tiny_trainer(engine="torch", **settings) as trainer:
        trainer.start()
        trainer.collector.collect(16)
        yield next(iter(trainer.learners.values())).algorithm


@pytest.mark.parametrize("case", CASES)
def test_gae_gives_the_stock_estimates_for_one_reward_or_several(case):
    with after_a_rollout(**CASES[case]) as algorithm:
        storage, value = algorithm.storage, algorithm.policy.value
        live, scales = storage.live[:-1], torch.tensor([1.0, -2.0])
        algorithm.estimate_advantages()
        advantages, returns = algorithm.gae(storage.rewards, value)
        both, _ = algorithm.gae(
            storage.rewards[..., None] * scales, lambda inputs: value(inputs)[:, None] * scales
        )
        myopic = algorithm.gae(storage.rewards, value, gamma=0)[1]
    for found, expected in [
        (advantages, storage.advantages),
        (returns[live], storage.returns[:-1][live]),
        (both, advantages[..., None] * scales),
        (myopic[live], storage.rewards[live]),
    ]:
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_columns_are_shuffled_with_their_rows(case):
    with after_a_rollout(**CASES[case]) as algorithm:
        algorithm.columns["seen"] = algorithm.over_rollout(lambda inputs: inputs.obs["vector"])
        for batch in algorithm.batches():
            counted = batch.weights == 1
            assert batch.columns["seen"][counted].equal(batch.inputs.obs["vector"][counted])


@pytest.mark.parametrize("padded", [False, True])
def test_what_follows_is_the_next_row_the_final_observation_or_nothing(padded):
    with after_a_rollout(**COUNTING) as algorithm:
        storage = algorithm.storage
        rows, finals = storage.final_inputs()
        if padded:
            assert storage.pad_finals() > len(rows)
        after = algorithm.over_rollout(lambda inputs: inputs.obs["vector"][:, -1], following=True)
    goes_on = ~(storage.terminated | storage.truncated)
    assert after[goes_on].equal(storage.obs["vector"][1:][goes_on])
    assert after.flatten(0, 1)[rows].equal(finals.obs["vector"][:, -1])
    assert storage.terminated.any() and not after[storage.terminated].any()


def test_a_column_keeps_its_memory_and_is_saved():
    with after_a_rollout() as algorithm, after_a_rollout() as resumed:
        algorithm.columns["x"] = torch.zeros(16, 4)
        kept = algorithm.columns["x"]
        algorithm.columns["x"] = torch.ones(16, 4, requires_grad=True)
        resumed.storage.load_state_dict(algorithm.storage.state_dict())
    assert kept is algorithm.columns["x"] and not kept.requires_grad
    assert resumed.columns["x"].equal(torch.ones(16, 4))


def test_wrong_shapes_are_named():
    with after_a_rollout() as algorithm:
        storage, value = algorithm.storage, algorithm.policy.value
        with pytest.raises(RunError, match=r"column 'v' .* \[16, 4, ...\], .* not \[17, 4\]"):
            algorithm.columns["v"] = storage.values
        with pytest.raises(RunError, match=r"result of <lambda> .* not \[\]"):
            algorithm.over_rollout(lambda inputs: value(inputs).sum())
        with pytest.raises(RunError, match=r"must give \[B\], not \[B, 1\]"):
            algorithm.gae(storage.rewards, lambda inputs: value(inputs)[:, None])


@pytest.mark.parametrize("kind", [None, "gaussian", "tanh", "beta", "gsde"])
def test_the_mode_is_the_action_without_noise(kind):
    settings = {"env_name": "Pendulum-v1", "distribution": kind} if kind else {}
    with after_a_rollout(**settings) as algorithm:
        inputs, policy = next(algorithm.batches()).inputs, algorithm.policy
    silence = torch.zeros(32, policy.noise_layout.noise_width)
    assert policy(inputs).distribution.mode().equal(policy.act(inputs, silence).actions)
