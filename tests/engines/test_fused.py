"""The fused engine against autograd and the torch reference."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from a2c_ppo_acktr import RewardTransform, UsageError
from a2c_ppo_acktr.algo.optimiser import trainable
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.engines.fused import engine, handover, jit
from a2c_ppo_acktr.engines.fused.binding import named_views
from a2c_ppo_acktr.engines.fused.mlp import tanh_in_place
from tests.support.runs import ENVS, tiny_run, tiny_trainer

TASKS = {
    "discrete": {"env_name": f"{ENVS}:vectors"},
    "masked": {"env_name": f"{ENVS}:vectors", "env_kwargs": {"masked": True}},
    "box": {"env_name": f"{ENVS}:Faulty"},
    "hybrid": {"env_name": f"{ENVS}:nested", "critic_keys": ("secret",)},
}
OPTIONS = [
    {},
    {"activation": "relu"},
    {"hidden_sizes": ()},
    {"hidden_sizes": (7,)},
    {"hidden_sizes": (33, 1, 130), "activation": "relu"},
    {"clip_value_loss": False},
    {"advantage_norm": "minibatch"},
    {"advantage_norm": "none", "use_gae": False},
    {"entropy_coef": 0.3, "value_loss_coef": 2},
    {"log_std_init": -0.7, "actor_gain": 0.5},
    {"normalize_obs": False, "normalize_reward": False, "use_proper_time_limits": False},
    {"frame_stack": 3},
    {"num_processes": 9, "num_steps": 61, "num_env_steps": 9999},  # several blocks of rows
    {"algo": "a2c"},
    {"algo": "a2c", "advantage_norm": "rollout", "activation": "relu", "alpha": 0.9},
]
ONLY_OVER_UPDATES = [
    {"recompute_advantages": True},
    {"target_kl": 1e-4, "ppo_epoch": 6, "lr": 3e-3},
    {"lr_schedule": "cosine", "clip_schedule": "linear"},
    {"num_mini_batch": 5, "num_lanes": 2},
    {"max_grad_norm": 1e3, "eps": 1e-3},
    {"clip_rewards": True},
    {"minibatch_size": 12, "num_mini_batch": 32, "optimiser": "adam"},
    {"lr_schedule": "adaptive", "desired_kl": 1e-5},
]


def gradients_and_metrics(engine, settings):
    """Of one minibatch, after moving the weights so that both kinds of clipping are at work."""
    fixed = {"ppo_epoch": 1, "num_mini_batch": 1, "lr": 0, "max_grad_norm": 1e9, "clip_param": 0.05}
    with tiny_trainer(engine=engine, **settings | fixed) as trainer:
        learner = trainer.learners[MAIN_GROUP]
        trainer.start()
        trainer.collector.collect(trainer.config.num_steps)
        algorithm = learner.algorithm
        algorithm.update(0.0)  # with a learning rate of 0, this only fills in the advantages
        algorithm.estimate_advantages = lambda **_: None
        generator = torch.Generator().manual_seed(0)
        parameters = trainable(learner.policy)
        for parameter in parameters.values():
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
        metrics = {name: float(value) for name, value in algorithm.update(0.0).items()}
        if engine == "fused":
            return named_views(algorithm.optimiser.descent.gradients[0], learner.policy), metrics
        return {name: parameter.grad for name, parameter in parameters.items()}, metrics


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("task", TASKS)
def test_gradients_match_autograd(task, options):
    ours, our_metrics = gradients_and_metrics("fused", TASKS[task] | options)
    expected, metrics = gradients_and_metrics("torch", TASKS[task] | options)
    assert 0 < metrics.get("clip_fraction", 0.5) < 1
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-6 * max(metrics["grad_norm"], 1))
    assert our_metrics == pytest.approx(metrics, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("options", OPTIONS + ONLY_OVER_UPDATES, ids=str)
@pytest.mark.parametrize("task", ["masked", "hybrid"])
def test_three_whole_updates_match_the_reference(task, options):
    def outcome(engine):
        with tiny_trainer(engine=engine, **TASKS[task] | options) as trainer:
            trainer.start()
            reports = [report for _, report in zip(range(3), trainer.run(), strict=False)]
            learner = trainer.learners[MAIN_GROUP]
            state = learner.state_dict()
            tensors = [learner.policy.state_dict(), state["updater"], state["rewards"]]
            return tensors, [report.metrics.get("epochs") for report in reports]

    (ours, our_epochs), (expected, epochs) = outcome("fused"), outcome("torch")
    assert our_epochs == epochs
    assert "target_kl" not in options or min(epochs) < 6
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=3e-5)


class ValueBonus(RewardTransform):
    def apply(self):
        self.storage.rewards += self.storage.values[:-1]
        return {"mean_value": self.storage.values[:-1].mean()}


def test_a_reward_transform_sees_fresh_values_and_changed_coefficients_count():
    def outcome(engine):
        with tiny_trainer(engine=engine, reward_transform=(ValueBonus,), num_lanes=2) as trainer:
            trainer.start()
            learner, seen = trainer.learners[MAIN_GROUP], []
            for report in trainer.run():
                seen.append(report.metrics["mean_value"])
                learner.algorithm.entropy_coef, learner.algorithm.value_loss_coef = 1, 0.1
                learner.algorithm.optimiser.max_norm = 0.05
            return seen, learner.policy.state_dict()

    torch.testing.assert_close(outcome("fused"), outcome("torch"), rtol=1e-4, atol=3e-5)


def test_tanh_is_within_four_parts_in_ten_million_and_keeps_nan():
    tiny = np.logspace(-30, 0, 1000)
    x = np.concatenate([np.linspace(-12, 12, 2_000_000), tiny, -tiny]).astype(np.float32)
    y = x.copy()
    tanh_in_place(y)
    assert np.abs(y / np.tanh(x.astype(np.float64)) - 1).max() < 4e-7
    special = np.array([np.nan, np.inf, -np.inf, 0] * 16, np.float32)
    tanh_in_place(special)
    np.testing.assert_allclose(special, [np.nan, 1, -1, 0] * 16, atol=2e-7)


def test_auto_picks_it_for_an_mlp_and_says_why_not_otherwise(caplog):
    assert tiny_run("mlp").engine == "fused"
    assert tiny_run("gru", recurrent_policy=True).engine == "torch"
    assert "no recurrent policies" in caplog.text


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"recurrent_policy": True}, "recurrent"),
        ({"env_name": f"{ENVS}:pixels"}, "images"),
        ({"layer_norm": True}, "--layer-norm"),
        ({"activation": "elu"}, "tanh and ReLU"),
        ({"critic_hidden_sizes": (8,)}, "--critic-hidden-sizes"),
        ({"env_name": "Pendulum-v1", "distribution": "beta"}, "--distribution"),
        ({"surrogate": "spo"}, "--surrogate"),
        ({"weight_decay": 0.1}, "--weight-decay"),
        ({"optimiser": "muon"}, "--optimiser"),
        ({"optimiser": "rmsprop"}, "--optimiser"),
        ({"algo": "a2c_ppo_acktr.bench.user_loss:Decayed"}, "your own --algo"),
    ],
)
def test_asking_for_it_where_it_cannot_run_is_refused(settings, reason):
    with pytest.raises(UsageError, match=f"--engine fused cannot.*{reason}"):
        tiny_run("run", engine="fused", **settings)


def test_kernels_compile_without_a_cache_when_its_folder_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(jit, "cache_folder", lambda: tmp_path / "file" / "cache")
    assert jit.kernel(lambda x: x + 1)(1) == 2


@pytest.mark.parametrize(
    ("folder", "said"), [("new", "the first time only"), ("file/cache", "at every start")]
)
def test_compiling_is_announced(folder, said, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setattr(engine, "learn_epoch", jit.kernel(lambda: 0))
    for module in (jit, engine):
        monkeypatch.setattr(module, "cache_folder", lambda: tmp_path / folder)
    engine.announce_compilation()
    assert "Compiling" in caplog.text and said in caplog.text


@pytest.mark.parametrize(("algo", "wide"), [("ppo", False), ("a2c", False), ("ppo", True)])
def test_a_second_thread_takes_the_critic_and_changes_no_bit(algo, wide, monkeypatch):
    monkeypatch.setattr("a2c_ppo_acktr.engines.fused.engine.usable_cores", lambda: 2)
    settings = {"algo": algo, "env_name": "Pendulum-v1", "num_steps": 160, "num_env_steps": 6400}
    if wide:  # it shares the acting and the valuing too
        settings |= {"env_backend": "tensor", "num_processes": 2500, "num_steps": 2}
        settings |= {"num_env_steps": 15_000, "warmup_steps": 0}

    def outcome(workers):
        with tiny_trainer(num_workers=workers, hidden_sizes=(67, 90), **settings) as trainer:
            trainer.start()
            losses = [report.metrics["value_loss"] for report in trainer.run()]
            algorithm = trainer.learners[MAIN_GROUP].algorithm
            assert (algorithm.optimiser._actor.helper is None) == (workers == 0)
            return losses, algorithm.optimiser._actor.network.parameters.tobytes()

    assert outcome(None) == outcome(0)


def test_every_job_is_done_once_whether_the_helper_or_its_owner_takes_it():
    board, done = handover.new_board(), []

    def helper():
        job = -1
        while (job := handover.await_offer(board, job)) >= 0:
            if handover.take(board, job):
                done.append((job, "helper"))
                handover.finish(board, job)

    with ThreadPoolExecutor(1) as pool:
        for job in range(6):
            if job == 3:
                pool.submit(helper)
            handover.offer(board, job)
            if job < 3 and handover.take(board, job):
                done.append((job, "owner"))
                handover.finish(board, job)
            handover.await_finish(board, job)
            assert not handover.take(board, job)
        handover.close(board)
    assert done == [(job, "owner" if job < 3 else "helper") for job in range(6)]
