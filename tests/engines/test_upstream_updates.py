"""Both engines against one rollout and what upstream's own code made of it."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces

from a2c_ppo_acktr import load_config
from a2c_ppo_acktr.core.types import ActionLayout, GroupSpec, ObservationPart
from a2c_ppo_acktr.training.build import build_learner
from a2c_ppo_acktr.training.plan import resolve
from tests.support.runs import ROOT

OUR_NAMES = {
    "base.critic_linear.": "critic.4.",
    "base.": "",
    "dist.linear.": "actor.4.",
    "dist.fc_mean.": "actor.4.",
    "dist.logstd._bias": "log_std",
}
SETTINGS = {
    "a2c": {"algo": "a2c"},
    "ppo": {"algo": "ppo", "use_gae": True, "ppo_epoch": 8, "num_mini_batch": 1, "lr": 3e-3},
}


def weights(data, prefix):
    found = {}
    for key in data:
        if key.startswith(prefix):
            name = key.removeprefix(prefix)
            theirs = next(start for start in OUR_NAMES if name.startswith(start))
            name = OUR_NAMES[theirs] + name.removeprefix(theirs)
            found[name] = torch.tensor(data[key].ravel() if name == "log_std" else data[key])
    return {"log_std": torch.zeros(0)} | found


@pytest.mark.parametrize("engine", ["torch", "compiled"])
@pytest.mark.parametrize("algo", ["a2c", "ppo"])
@pytest.mark.parametrize("kind", ["discrete", "box"])
def test_one_update_gives_upstreams_returns_losses_and_weights(kind, algo, engine):
    data = np.load(ROOT / "tests" / "data" / f"update_{kind}.npz")
    layout = ActionLayout((3,)) if kind == "discrete" else ActionLayout(continuous=2)
    unused = spaces.Discrete(1)
    actions = spaces.Discrete(3) if kind == "discrete" else spaces.Box(-1, 1, (2,))
    spec = GroupSpec(4, unused, actions, (ObservationPart("vector", (5,)),), layout)
    raw = {"normalize_obs": False, "normalize_reward": False}
    config = load_config(preset="upstream", num_processes=4, num_steps=16, **raw)
    config = dataclasses.replace(config, engine=engine, device="cpu", **SETTINGS[algo])
    learner = build_learner(resolve(config, spec), spec, torch.device("cpu"))
    initial = weights(data, "initial/")
    for name, ours in learner.policy.state_dict().items():  # other draws, but the same gains
        spectrum = torch.linalg.svdvals if ours.dim() == 2 else torch.abs
        torch.testing.assert_close(spectrum(ours), spectrum(initial[name]), msg=name)
    learner.policy.load_state_dict(initial)

    storage = learner.player.storage
    storage.obs["vector"][:] = torch.tensor(data["obs"])
    storage.live[:] = True
    for step in range(16):
        learner.player.actor.act(step, slice(0, 4))
    storage.actions[:] = torch.tensor(data["actions"])
    storage.log_probs[:] = torch.tensor(data["action_log_probs"][..., 0])
    storage.rewards[:] = torch.tensor(data["rewards"][..., 0])
    storage.terminated[:] = torch.tensor(data["masks"][1:, :, 0] == 0)
    metrics = learner.algorithm.update(0.0)

    close = {"rtol": 0, "atol": 1e-5}
    np.testing.assert_allclose(storage.values, data["values"][..., 0], **close)
    np.testing.assert_allclose(storage.returns[:-1], data[f"{algo}/returns"][..., 0], **close)
    losses = [float(metrics[name]) for name in ("value_loss", "policy_loss", "entropy")]
    np.testing.assert_allclose(losses, data[f"{algo}/losses"], **close)
    expected = weights(data, f"{algo}/weights/")
    torch.testing.assert_close(dict(learner.policy.state_dict()), expected, **close)
