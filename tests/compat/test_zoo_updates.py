"""With a Zoo entry's settings, an update here is the update of the real Stable-Baselines3."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import stable_baselines3 as sb3
import torch

from a2c_ppo_acktr import load_config
from a2c_ppo_acktr.algo.a2c import A2C
from a2c_ppo_acktr.algo.ppo import PPO
from a2c_ppo_acktr.compat.importing import import_policy
from a2c_ppo_acktr.config.views import AlgorithmConfig, view
from a2c_ppo_acktr.config.zoo import zoo_settings
from a2c_ppo_acktr.core.types import PolicyInput
from a2c_ppo_acktr.engines.jit import Engine
from a2c_ppo_acktr.rollout.storage import Minibatch
from a2c_ppo_acktr.runs.policies import read_policy, rebuild_policy

ROWS, PASSES = 32, 5
COMMON = {"n_steps": ROWS, "ent_coef": 0.02, "vf_coef": 0.3, "learning_rate": 1e-3}
PPO_KEYS = {"batch_size": ROWS, "n_epochs": PASSES, "clip_range": 0.02}


def imported(agent):
    agent.save("model.zip")
    settings = {"env_name": "Pendulum-v1", "log_dir": "run", "overwrite": True}
    return rebuild_policy(read_policy(import_policy("model.zip", settings).path))


@pytest.mark.parametrize(
    ("kind", "keys"), [(PPO, PPO_KEYS), (PPO, PPO_KEYS | {"use_sde": True}), (A2C, {})]
)
def test_an_update_gives_the_same_weights(kind, keys):
    file = Path(f"{kind.__name__}.yml")
    file.write_text(json.dumps({"Pendulum-v1": COMMON | keys}))
    config = view(load_config(**zoo_settings(file, "Pendulum-v1")), AlgorithmConfig)
    agent = getattr(sb3, kind.__name__)("MlpPolicy", "Pendulum-v1", seed=1, **COMMON | keys)
    policy = imported(agent)
    agent.learn(ROWS)

    def column(name):
        return torch.tensor(getattr(agent.rollout_buffer, name)).reshape(ROWS, -1)

    inputs = PolicyInput({"vector": column("observations")[:, None]}, None, None, torch.zeros(1, 0))
    numbers = {n: column(n)[:, 0] for n in ("log_probs", "values", "returns", "advantages")}
    batch = Minibatch(inputs, column("actions"), weights=torch.ones(ROWS), **numbers)
    engine, spec = Engine(torch.device("cpu")), SimpleNamespace(sparse_live=False)
    storage = SimpleNamespace(minibatch=lambda *_: batch, engine=engine, spec=spec)
    algorithm = kind(policy, storage, config, None)
    algorithm.schedule(0)
    for _ in range(PASSES if kind is PPO else 1):
        algorithm.step(None, None)
    expected = imported(agent).state_dict()
    torch.testing.assert_close(policy.state_dict(), expected, atol=1e-5, rtol=0)
