"""Saved policies of every kind, and what the training-time actor does with them."""

import copy
from typing import NamedTuple

import gymnasium
import numpy as np
import torch

from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.spaces import leaves, pick
from a2c_ppo_acktr.runs.checkpoints import serialise
from a2c_ppo_acktr.runs.policies import policies_state
from tests.support.runs import ENVS, tiny_trainer

OURS = "tests.deploy.envs"
KINDS = {
    "discrete": {"env_name": f"{ENVS}:vectors"},
    "box": {"env_name": f"{OURS}:forces"},
    "gru": {"env_name": f"{OURS}:forces", "recurrent_policy": True},
    "lstm-stack": {
        "env_name": f"{OURS}:forces",
        "recurrent_policy": True,
        "recurrent_cell": "lstm",
        "frame_stack": 3,
    },
    "cnn-stack": {"env_name": f"{ENVS}:pixels"},
    "masks": {"env_name": f"{ENVS}:vectors", "env_kwargs": {"masked": True}},
    "nested": {"env_name": f"{ENVS}:nested", "critic_keys": ["secret.depth"]},
    "cameras": {"env_name": f"{OURS}:cameras", "frame_stack": 2},
    "state-std": {"env_name": f"{OURS}:forces", "distribution": "state-std", "layer_norm": True},
    "tanh": {"env_name": f"{OURS}:forces", "distribution": "tanh", "activation": "elu"},
    "beta": {"env_name": "tests.policy.envs:Hybrid", "distribution": "beta", "activation": "silu"},
    "gsde": {"env_name": f"{OURS}:forces", "distribution": "gsde", "activation": "gelu"},
    "impala": {"env_name": f"{OURS}:steering", "cnn": "impala"},
}


class Moment(NamedTuple):
    first: bool
    observation: object
    mask: object
    action: object
    value: float = 0.0


class Taping(gymnasium.Wrapper):
    """Keeps what the environment showed, and what it was then told to do."""

    tape = []

    def reset(self, **options):
        observation, info = super().reset(**options)
        self.seen = (True, copy.deepcopy(observation), info.get("action_mask"))
        return observation, info

    def step(self, action):
        Taping.tape.append(Moment(*self.seen, action))
        observation, *outcome, info = super().step(action)
        self.seen = (False, copy.deepcopy(observation), info.get("action_mask"))
        return observation, *outcome, info


def save_policy(path, **settings):
    """Save a policy with real statistics. Returns its likeliest actions, from the collector."""
    settings = {"wrapper": [f"{__name__}:Taping"], "actor_gain": 3.0} | settings
    with tiny_trainer(engine="torch", num_processes=1, num_steps=40, **settings) as trainer:
        trainer.start()
        learner = trainer.learners[MAIN_GROUP]
        learner.player.noise = None
        learner.player.storage.noise.zero_()
        trainer.collector.reset()
        Taping.tape.clear()
        with torch.no_grad():
            trainer.collector.collect(40)
        values = learner.player.storage.values[:40, 0].tolist()
        moments = zip(Taping.tape, values, strict=True) if Taping.tape else ()
        tape = [each._replace(value=value) for each, value in moments]
        specs = {MAIN_GROUP: make_envs(trainer.config).spec}
        state = policies_state(trainer.config, specs, {MAIN_GROUP: learner.policy})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(serialise(state))
    return tape


def flat(space, action):
    return np.concatenate([np.ravel(pick(action, path)) for path, _ in leaves(space)])
