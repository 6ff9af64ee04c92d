"""No edit to the readable code gets past the fused engine, and the stock code always does."""

import copy
import inspect
import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

from a2c_ppo_acktr import Run, RunError, UsageError
from a2c_ppo_acktr.algo import optimiser
from a2c_ppo_acktr.algo.a2c import A2C
from a2c_ppo_acktr.algo.ppo import PPO
from a2c_ppo_acktr.algo.rewards import ReturnScaling
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.engines.fused.proof import why_unproven
from a2c_ppo_acktr.maths import moments, returns
from a2c_ppo_acktr.maths.distributions import ActionDistribution
from a2c_ppo_acktr.policy.normaliser import ObservationNormaliser
from a2c_ppo_acktr.rollout import storage
from tests.support.runs import (
    ENVS,
    ROOT,
    run_python,
    tiny_config,
    tiny_flags,
    tiny_run,
    tiny_trainer,
)

HYBRID = {"env_name": f"{ENVS}:nested", "critic_keys": ("secret",)}


def unattached(**settings):
    with tiny_trainer(engine="torch", **settings) as trainer:
        built = trainer.learners[MAIN_GROUP].algorithm
    return type(built)(built.policy, built.storage, built.config, built.generator)


def after(change):
    """An edit that passes a function's result, and its arguments, through ``change``."""
    return lambda stock: lambda *args, **kwargs: change(stock(*args, **kwargs), *args)


def rewritten(old, new):
    def edit(stock):
        source, made = textwrap.dedent(inspect.getsource(stock)), {}
        assert old in source
        exec(source.replace(old, new), vars(sys.modules[stock.__module__]), made)
        return made[stock.__name__]

    return edit


def decayed(weight):
    def change(result, self, _):
        decay = sum(each.square().sum() for each in self.policy.parameters())
        return result[0] + weight * decay, result[1]

    return after(change)


def with_option(**option):
    return lambda stock: lambda *args, **kwargs: stock(*args, **kwargs | option)


def bonus(_, self):
    self.storage.rewards += 1e-12
    return {}


EDITS = {
    "decay": (PPO, "loss", decayed(1e-4)),
    "faint decay": (PPO, "loss", decayed(1e-20)),
    "A2C's decay": (A2C, "loss", decayed(1e-9)),
    "constant": (PPO, "loss", rewritten("0.5 * errors", "0.499 * errors")),
    "entropy": (PPO, "loss", rewritten("- self.entropy_coef", "- 0.99 * self.entropy_coef")),
    "metric": (PPO, "loss", after(lambda got, *_: (got[0], got[1] | {"total": got[0]}))),
    "dual clip": (PPO, "surrogate", after(lambda got, _, r, a: got.minimum(3 * a.abs()))),
    "value clip": (PPO, "loss", rewritten("if self.config.clip_value_loss", "if False")),
    "rare noise": (PPO, "loss", after(lambda got, *_: (got[0] + (torch.rand(()) > 2), got[1]))),
    "crash": (PPO, "loss", after(lambda got, self, _: self.missing)),
    "returns": (
        storage,
        "advantages",
        lambda _: rewritten("gamma * gae_lambda", "gae_lambda * 0.999 * gamma")(returns.advantages),
    ),
    "time limits": (storage.RolloutStorage, "final_inputs", after(lambda *_: None)),
    "reward bonus": (ReturnScaling, "apply", after(bonus)),
    "reward limit": (
        ReturnScaling,
        "apply",
        after(lambda _, s: s.storage.rewards.clamp_(-9, 9) is None or {}),
    ),
    "Adam's decay": (torch.optim, "Adam", with_option(weight_decay=1e-12)),
    "Adam's beta": (torch.optim, "Adam", with_option(betas=(0.9, 0.9991))),
    "AMSGrad": (torch.optim, "Adam", with_option(amsgrad=True)),
    "RMSprop": (torch.optim, "RMSprop", with_option(centered=True)),
    "betas": (optimiser, "ADAM_BETAS", lambda _: (0.9, 0.99)),
    "epsilon": (moments, "ADVANTAGE_EPSILON", lambda _: 1e-8),
    "std": (moments.RunningMeanStd, "std", lambda _: lambda self: (self.variance + 1e-9).sqrt()),
    "sampling": (
        ActionDistribution,
        "sample",
        lambda stock: lambda self, noise: stock(self, 0.999 * noise),
    ),
    "log-probability": (ActionDistribution, "log_prob", after(lambda got, *_: got * 1.001)),
    "observation limit": (
        ObservationNormaliser,
        "forward",
        after(lambda got, *_: {k: v.clamp(-9, 9) for k, v in got.items()}),
    ),
    "statistics": (ObservationNormaliser, "observe", lambda _: lambda *_: None),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_noticed(name, monkeypatch):
    owner, attribute, edit = EDITS[name]
    algo = "a2c" if "A2C" in name or "RMS" in name else "ppo"
    algorithm = unattached(algo=algo, env_name="Pendulum-v1")
    monkeypatch.setattr(owner, attribute, edit(getattr(owner, attribute)))
    reason = why_unproven(algorithm)
    assert "changed" in reason
    assert ("raised" in reason) == (name in ("crash", "AMSGrad", "RMSprop"))


def test_a_clamp_on_the_log_std_is_noticed(monkeypatch):
    algorithm, stock = unattached(env_name="Pendulum-v1"), ActionDistribution.entropy
    monkeypatch.setattr(ActionDistribution, "entropy", lambda self: stock(self).clamp(min=-19))
    assert "standard deviation" in why_unproven(algorithm)


@pytest.mark.parametrize(
    "edit",
    [
        lambda policy: policy.actor.insert(1, nn.LayerNorm(64)),
        lambda policy: policy.critic.append(nn.Softplus()),
        lambda policy: policy.critic.__setitem__(1, nn.ReLU()),
        lambda policy: policy.actor.__setitem__(2, nn.Linear(64, 64, bias=False)),
        lambda policy: policy.actor[0].requires_grad_(False),
        lambda policy: setattr(policy, "head", nn.Linear(2, 2)),
        lambda policy: policy.actor[0].register_forward_hook(lambda _, __, out: 1.001 * out),
    ],
)
def test_an_edit_to_the_network_is_noticed(edit):
    algorithm = unattached()
    edit(algorithm.policy)
    assert why_unproven(algorithm)


@pytest.mark.parametrize(
    "settings",
    [
        {"env_name": "Pendulum-v1"},
        {"env_name": "Pendulum-v1", "algo": "a2c"},
        HYBRID | {"frame_stack": 3, "recompute_advantages": True, "lr_schedule": "adaptive"},
        HYBRID | {"algo": "a2c", "hidden_sizes": (), "log_std_init": -20, "actor_gain": 0},
        {"hidden_sizes": (512, 256, 128), "activation": "relu", "lr": 0, "eps": 1e-30},
        {"hidden_sizes": (3,) * 12, "normalize_obs": False, "advantage_norm": "minibatch"},
        {"env_name": f"{ENVS}:vectors", "env_kwargs": {"masked": True}, "gamma": 0},
    ],
)
def test_the_stock_code_passes_and_nothing_is_touched(settings):
    algorithm = unattached(**settings)

    def state():
        generators = torch.get_rng_state(), algorithm.generator.get_state()
        tensors = [*algorithm.policy.state_dict().values(), algorithm.storage.records, *generators]
        return [each.clone() for each in tensors]

    before, attributes = state(), dict(vars(algorithm))
    assert why_unproven(algorithm) is None
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert vars(algorithm) == attributes


def test_auto_moves_on_and_asking_for_it_is_refused(monkeypatch, caplog):
    monkeypatch.setattr(PPO, "loss", decayed(1e-4)(PPO.loss))
    assert tiny_run("auto").engine == "torch" and "has been changed" in caplog.text
    with pytest.raises(UsageError, match="--engine fused cannot.*has been changed"):
        tiny_run("fused", engine="fused")


def test_an_edit_to_a_copy_of_the_package_counts():
    file = shutil.copytree(ROOT / "a2c_ppo_acktr", Path("a2c_ppo_acktr")) / "algo" / "ppo.py"
    file.write_text(file.read_text().replace("0.5 * errors", "0.49 * errors"))
    result = run_python("-m", "a2c_ppo_acktr", "train", *tiny_flags(log_dir="run"))
    assert "has been changed" in result.stderr
    assert json.loads(Path("run/summary.json").read_text())["engine"] == "torch"


def test_the_proof_neither_imports_torch_s_compiler_nor_spoils_it():
    code = (
        "import sys, torch\nfrom tests.support.runs import tiny_run\n"
        "print(tiny_run('run').engine, 'torch._dynamo' in sys.modules)\n"
        "torch.optim.SGD([torch.ones(1)])\nprint(hasattr(sys.modules['torch._dynamo'], 'config'))"
    )
    assert run_python("-c", code).stdout.split() == ["fused", "False", "True"]


@pytest.mark.parametrize(
    "change",
    [
        lambda tower: tower[0].requires_grad_(False),
        lambda tower: setattr(tower[0].weight, "data", tower[0].weight.data / 2),
        lambda tower: setattr(tower[0], "weight", nn.Parameter(tower[0].weight.clone())),
        lambda tower: tower.__setitem__(0, copy.deepcopy(tower[0])),
    ],
)
def test_a_layer_that_is_frozen_or_replaced_later_is_not_trained_in_silence(change):
    with (
        pytest.raises(RunError, match=r"actor\.0.* was frozen or replaced"),
        Run(tiny_config(engine="fused", log_dir="run")) as run,
    ):
        for _ in run:
            change(run.policy.actor)


def test_an_edit_that_only_a_target_kl_reaches_is_noticed(monkeypatch):
    def doubled(result, algorithm, _):
        return result[0] * (2 if algorithm.config.target_kl else 1), result[1]

    monkeypatch.setattr(PPO, "loss", after(doubled)(PPO.loss))
    assert why_unproven(unattached(target_kl=0.02))
