"""Compares how environments go on with and without a save and a restore."""

from contextlib import closing

import numpy as np

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.backends import make_envs


def source_of(name, **settings):
    return make_envs(Config(**{"env_name": name, "num_processes": 1, "num_workers": 0} | settings))


def play(envs, steps, seed=0):
    """Take seeded random actions; returns what the learner would see at each step."""
    codec, generator = ActionCodec(envs.spec.action_space), np.random.default_rng(seed)
    seen = []
    for _ in range(steps):
        rows = [codec.random_row(generator, np.zeros(0)) for _ in range(envs.spec.slots)]
        envs.send(0, {MAIN_GROUP: np.stack(rows)})
        packet = envs.recv(0)[MAIN_GROUP]
        arrays = [*packet.obs.values(), packet.reward, packet.terminated, packet.truncated]
        seen.append(b"".join(array.tobytes() for array in arrays))
    return seen


def resume_outcome(source, before, after):
    """Returns "exact", "wrong", or the reason that the restore gave for refusing or doubting."""
    with closing(source.open(1, 1)) as original, closing(source.open(1, 1)) as restored:
        original.reset()
        play(original, before)
        if reason := restored.load_state_dict(original.state_dict()) or restored.why_inexact():
            return reason
        return "exact" if play(original, after, 1) == play(restored, after, 1) else "wrong"
