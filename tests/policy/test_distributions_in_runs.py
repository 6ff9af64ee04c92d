"""Each distribution, on a hybrid masked task with a memory, through all that a run can do."""

import copy
import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map

from a2c_ppo_acktr import UsageError, load_policy, resume
from a2c_ppo_acktr.core.types import MAIN_GROUP
from tests.support.runs import progress, tiny_run, tiny_trainer

HYBRID = {"env_name": "tests.policy.envs:Hybrid", "hidden_sizes": (8,), "engine": "torch"}
RECURRENT = HYBRID | {"recurrent_policy": True, "recurrent_size": 6}
KINDS = {
    "state-std": {"distribution": "state-std", "layer_norm": True},
    "tanh": {"distribution": "tanh", "actor_gain": 8.0},  # so that some actions saturate
    "beta": {"distribution": "beta"},
    "gsde": {"distribution": "gsde", "sde_sample_freq": 5},
    "own": {"network": "tests.policy.networks:Own"},
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@each_kind
def test_the_first_ratio_is_one_and_the_loss_traces(kind):
    with tiny_trainer(**RECURRENT | kind) as trainer:
        trainer.start()
        trainer.collector.collect(16)
        learner = trainer.learners[MAIN_GROUP]
        policy, storage = learner.policy, learner.player.storage
        one, other = storage.minibatches(2, None, 8)
    now = policy.evaluate(one.inputs, one.actions)
    torch.testing.assert_close(now.log_probs, one.log_probs, rtol=0, atol=1e-4)
    assert one.actions[:, 1:].std(0).min() > 0.05
    moved = copy.deepcopy(policy)

    def work(inputs, actions, noise):
        now = policy.evaluate(inputs, actions)
        loss = (now.log_probs + now.entropy).sum()
        if "distribution" in kind:
            loss += moved.evaluate(inputs, actions).distribution.kl(now.distribution).sum()
        gradients = torch.autograd.grad(loss, list(policy.actor.parameters()))
        return policy.act(inputs, noise).actions, gradients

    noise = storage.noise.flatten(0, 1)
    traced = make_fx(work)(one.inputs, one.actions, noise[:32])
    later = other.inputs, other.actions, noise[32:]
    torch.testing.assert_close(traced(*later), work(*later))


@each_kind
def test_it_works_in_bfloat16_and_stays_on_its_device(kind):
    with tiny_trainer(precision="bf16", **HYBRID | kind) as trainer:
        learner = trainer.learners[MAIN_GROUP]
        storage = learner.player.storage
    inputs, noise = storage.inputs(torch.arange(4)), storage.noise[0]
    assert {each.dtype for each in learner.policy.act(inputs, noise)} == {torch.float32}
    policy = learner.policy.to("meta")
    policy.config = dataclasses.replace(policy.config, precision="float32")
    inputs, noise = tree_map(lambda tensor: tensor.to("meta"), (inputs, noise))
    assert policy.evaluate(inputs, policy.act(inputs, noise).actions).entropy.is_meta


@each_kind
def test_a_run_resumes_plays_records_and_is_imitated(kind, cli):
    settings = RECURRENT | kind | {"save_interval": 2, "keep_checkpoints": 9}
    unbroken = tiny_run("run", **settings)
    max(Path("run/checkpoints").glob("update-*")).unlink()
    Path("run/summary.json").unlink()
    workers = 2 if kind is KINDS["gsde"] else 0
    assert resume("run", num_workers=workers).weights_sha256 == unbroken.weights_sha256
    for verb in (["eval"], ["eval", "--sample"], ["record", "--out", "demos.pt"]):
        status, _, error = cli(verb[0], "run", *verb[1:], "--episodes", 2, "--num-workers", 0)
        assert status == 0, error
    policy = load_policy("run", deterministic=False, seed=0)
    actions = policy.act(np.zeros((50, 3)), [[1, 0, 1]] * 50)
    assert set(actions["gear"]) <= {0, 2} and len(set(actions["force"][:, 0])) > 1
    gail = {"gail": True, "gail_experts": "demos.pt", "gail_bc_epochs": 1, "gail_warmup_epoch": 1}
    tiny_run("imitator", **settings | gail | {"num_env_steps": 64, "gail_batch_size": 8})
    assert np.isfinite(float(progress("imitator")[-1]["imitation_reward"]))


@pytest.mark.parametrize(("freq", "changes"), [(5, [4, 9, 14]), (None, [])])
def test_gsde_keeps_its_matrix_between_draws(freq, changes):
    settings = HYBRID | {"distribution": "gsde", "sde_sample_freq": freq, "log_std_init": -4}
    with tiny_trainer(**settings) as trainer:
        trainer.start()
        trainer.collector.collect(16)
        matrices = trainer.learners[MAIN_GROUP].player.storage.noise[..., 3:]
    assert matrices.shape == (16, 4, 8 * 2)
    assert matrices.diff(dim=0).flatten(1).any(1).nonzero().flatten().tolist() == changes
    tiny_run("run", **settings)
    policy = load_policy("run", deterministic=False, seed=0)
    forces = [policy(np.ones(3), [1, 1, 1])["force"][0] for _ in range(16)]
    assert np.diff(forces).nonzero()[0].tolist() == changes


def test_a_crowd_that_is_not_stored_whole_holds_its_matrices_too():
    pytest.importorskip("mpe2")
    game = {"env_backend": "pettingzoo", "env_name": "mpe2.simple_tag_v4:parallel_env"}
    game |= {"env_kwargs": {"continuous_actions": True}, "num_processes": 2, "learn_slots": 4}
    with tiny_trainer(distribution="gsde", sde_sample_freq=3, **game) as trainer:
        trainer.start()
        learner = trainer.learners["adversary"]
        everyone, seen = learner.player.everyone, []
        act = everyone.act
        everyone.act = lambda *at: (act(*at), seen.append(everyone.storage.noise[0, 0, 0].item()))[
            0
        ]
        trainer.collector.collect(7)
    assert np.diff(seen).nonzero()[0].tolist() == [2, 5]


@pytest.mark.parametrize("name", ["tanh", "beta"])
def test_bounds_are_needed(name):
    with pytest.raises(UsageError, match=f"--distribution {name} needs bounds"):
        tiny_run("run", distribution=name, env_kwargs={"high": 3e38}, **HYBRID)


@pytest.mark.parametrize("name", ["state-std", "tanh", "beta"])
def test_acktr_moves_the_policy_towards_the_reward(name):
    quick = {"kfac_kl_clip": 0.02, "kfac_momentum": 0.5, "advantage_norm": "rollout", "gamma": 0}
    quick |= {"actor_gain": 0.01, "num_env_steps": 64 * 15}
    tiny_run("run", algo="acktr", distribution=name, **HYBRID | quick)
    forces = load_policy("run").act(np.eye(3), np.ones((3, 3)))["force"]
    assert forces[:, 0].mean() > 0.1  # it starts at 0 or below


@pytest.mark.parametrize("name", ["gsde", "own"])
def test_acktr_refuses_a_spread_whose_curvature_it_does_not_know(name):
    with pytest.raises(UsageError, match="(?i)acktr.*(gsde|log_std)"):
        tiny_run("run", algo="acktr", **HYBRID | KINDS[name])


def test_the_spread_of_state_std_can_be_reset():
    with tiny_trainer(distribution="state-std", log_std_init=-1, **HYBRID) as trainer:
        trainer.start()
        trainer.update()
        learner = trainer.learners[MAIN_GROUP]
        inputs = learner.player.storage.inputs(torch.arange(8))
    before = learner.policy(inputs).distribution.continuous
    learner.policy.reset_log_std()
    after = learner.policy(inputs).distribution.continuous
    assert before.log_std.std(0).all() and (after.log_std == -1).all()
    assert torch.equal(before.mean, after.mean)
