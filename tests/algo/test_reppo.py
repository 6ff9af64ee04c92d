"""REPPO: its targets against their definition, its gradients, and the verbs that take its runs."""

import gymnasium
import numpy as np
import pytest
import torch

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.training.run import train_until
from tests.support.runs import tiny_config, tiny_run, tiny_trainer


class Target(gymnasium.Env):
    """Pays most for the action ``state / 2``. Odd episodes terminate, and even ones are cut."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, unit=1.0, bound=1.0):
        self.action_space, self.unit = gymnasium.spaces.Box(-bound, bound, (1,)), unit
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 1).astype("f4")
        return self.state, {}

    def step(self, action):
        reward, self.steps = -self.unit * abs(action - self.state / 2).item(), self.steps + 1
        return self.reset()[0], reward, self.steps % 10 == 5, self.steps % 10 == 0, {}


REPPO = {"algo": "reppo", "env_name": f"{__name__}:Target", "engine": "torch"}
REPPO |= {"hidden_sizes": [16], "algo_kwargs": {"rollouts": 2}}


def test_its_targets_are_the_lambda_returns_of_the_kept_rollouts(monkeypatch):
    with tiny_trainer(**REPPO, gamma=0.9, gae_lambda=0.5, lr=0, normalize_obs=False) as trainer:
        algorithm, steps = trainer.learners["agent"].algorithm, []
        storage, policy = algorithm.storage, algorithm.policy
        monkeypatch.setattr(algorithm, "_draw", lambda now: now.sample(0 * now.mean))
        monkeypatch.setattr(algorithm, "_scaled", lambda rewards, _: rewards)
        trainer.start()
        for _ in range(3):
            stats = trainer.collect()
            values = algorithm.over_rollout(policy.value, following=True)
            ended = storage.terminated | storage.truncated
            steps += zip(storage.rewards.clone(), values, ended, strict=True)
            trainer.learn(stats)
    expected = [steps[-1][1]]
    for reward, value, ended in steps[:15:-1]:
        expected.insert(0, reward + 0.9 * torch.where(ended, value, (value + expected[0]) / 2))
    torch.testing.assert_close(algorithm.targets["returns"], torch.cat(expected[:-1]))


def test_the_actors_loss_leaves_the_critic_alone():
    with tiny_trainer(**REPPO) as trainer:
        algorithm = trainer.learners["agent"].algorithm
        trainer.start()
        trainer.collect()
        algorithm.estimate_advantages()
        algorithm.loss(next(algorithm.batches()))[1]["policy_loss"].backward()
    assert all(each.grad is None for each in algorithm.policy.critic.parameters())
    assert all(each.grad.any() for each in algorithm.policy.actor.parameters())


def test_it_learns_the_best_action_from_rewards_in_any_unit():
    settings = {"num_env_steps": 1920, "gamma": 0.0, "lr": 0.02, "ppo_epoch": 4}
    tiny_run("run", **REPPO | settings, env_kwargs={"unit": 1e6})
    states = np.linspace(-0.8, 0.8, 5, dtype="f4")[:, None]
    assert a2c.load_policy("run").act(states) == pytest.approx(states / 2, abs=0.12)


def test_the_statistics_stand_still_after_half_the_run():
    with a2c.Run(tiny_config(log_dir="run", **REPPO, num_env_steps=512)) as run:
        means = [run.policy.scaler.moments["0"].mean.item() for _ in run]
    assert len(means) == 8 and means[2] != means[3] == means[-1]


def test_it_resumes_exactly_and_lends_both_its_networks():
    whole = tiny_run("whole", **REPPO).weights_sha256
    train_until(tiny_config(log_dir="run", **REPPO), 128)
    assert a2c.resume("run").weights_sha256 == whole
    copy = tiny_run("copy", **REPPO, init_from="run", lr=0, freeze_obs_stats=True)
    assert copy.weights_sha256 == whole
    with pytest.raises(a2c.UsageError, match=r"ppo cannot train\. Give --algo reppo"):
        tiny_run("ppo", env_name=REPPO["env_name"], init_from="run")


def test_another_user_evaluates_and_exports_it_without_trust(cli, monkeypatch, tmp_path):
    tiny_run("run", **REPPO | {"env_name": "Pendulum-v1", "num_env_steps": 64})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    status, _, err = cli("eval", "run", "--episodes", "1", "--num-workers", "0")
    assert status == 0, err
    status, _, err = cli("export", "run", "--out", "policy.pt2")
    assert status == 0, err
    states = torch.eye(3)
    exported = torch.export.load("policy.pt2").module()(observation=states)["action"]
    np.testing.assert_allclose(exported, a2c.load_policy("run").act(states.numpy()), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"env_name": "CartPole-v1"}, "all continuous. Use --algo ppo"),
        ({"env_kwargs": {"bound": 1e30}}, "finite bounds on every action. Use --algo ppo"),
        ({"recurrent_policy": True}, "without a memory. Use --algo ppo"),
        ({"algo_kwargs": {"rollout": 2}}, "rollouts"),
        ({"algo_kwargs": {"rollouts": 0}}, "rollouts > 0"),
    ],
)
def test_what_it_cannot_train_is_refused_before_any_work(settings, text, tmp_path):
    with pytest.raises(a2c.UsageError, match=text):
        tiny_run("run", **REPPO | settings)
    assert not (tmp_path / "run").exists()
