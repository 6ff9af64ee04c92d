"""A user's tensor environment: its spaces, its faults and its life."""

import gc
import json
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

from a2c_ppo_acktr import RunError, UsageError
from a2c_ppo_acktr.core.types import MAIN_GROUP, Reading
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.transport.packet import Packet
from tests.support.batches import TENSORS, open_batch, play
from tests.support.runs import tiny_config, tiny_trainer

BATCH, ROW = "Environments 0 to 3", "Environment 2"
FAULTS = {
    "nan-start": (ROW, "vector[0] is nan"),
    "nan-obs": (ROW, "vector[1] is nan"),
    "nan-final": (ROW, 'vector[1] is nan, in info["final_obs"]'),
    "inf-reward": (ROW, "infinite reward: inf"),
    "empty-mask": (ROW, "allows no option of choice 1"),
    "lost-mask": (BATCH, "an action mask at first, but none now"),
    "shape": (BATCH, "observation with shape (4, 1), not (4, 3)"),
    "final-shape": (BATCH, "final observation with shape (1, 3), not (4, 3)"),
    "reward-shape": (BATCH, "the reward with shape (4, 1), not (4,)"),
    "dtype": (BATCH, "terminated as torch.float32, not torch.bool"),
    "device": (BATCH, "on the device meta, not on cpu"),
    "numpy": (BATCH, "ndarray as observation, not a torch tensor"),
    "old-reset": (BATCH, "must return (observation, info) from reset, not Tensor"),
    "old-step": (BATCH, "from step, not 4 values"),
    "raise": (BATCH, "KeyError: 'gearbox'"),
}


def faulty(fault=None, **settings):
    name, kwargs = f"{TENSORS}:Faulty", {"fault": fault}
    return {"env_backend": "tensor", "env_name": name, "env_kwargs": kwargs} | settings


def collect(**settings):
    with tiny_trainer(engine="torch", **settings) as trainer:
        trainer.collector.reset()
        trainer.collector.collect(16)


def notes():
    return Path("notes").read_text().split()


def test_observations_and_actions_are_coded_as_on_the_host():
    keys = ("secret", "joints.load")
    with closing(open_batch("tensor", f"{TENSORS}:Mixed", settings={"critic_keys": keys})) as envs:
        trace, env = play(envs, 12), envs.env
    observations = ObservationCodec(env.single_observation_space, Reading(keys))
    actions = ActionCodec(env.single_action_space, masked=True)
    assert (trace.spec.parts, trace.spec.actions) == (observations.parts, actions.layout)
    assert trace.truncated.any() and not (trace.truncated & trace.terminated).any()
    assert not trace.action_mask.all()
    expected = Packet.over(trace.spec, 1)
    write = observations.writer(expected.obs)
    for step, (taken, shown) in enumerate(zip(env.taken, env.shown, strict=True)):
        for key, values in actions.decode_batch(trace.actions[step]).items():
            np.testing.assert_array_equal(taken[key].numpy(), values, strict=True)
        for slot, cut in enumerate(trace.truncated[step + 1]):
            for raw, found in list(zip(shown, (trace.obs, trace.final_obs), strict=True))[
                : 1 + cut
            ]:
                write(0, tree_map(lambda tensor, slot=slot: tensor[slot].numpy(), raw))
                for part, values in expected.obs.items():
                    np.testing.assert_array_equal(found[part][step + 1, slot], values[0])


def test_masks_can_be_ignored():
    assert not make_envs(tiny_config(**faulty(action_masks=False))).spec.actions.masked


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_environment(fault):
    culprit, message = FAULTS[fault]
    with pytest.raises(RunError, match=re.escape(message)) as caught:
        collect(**faulty(fault))
    assert str(caught.value).startswith(f"{culprit} ({TENSORS}:Faulty)")
    assert notes().count("made") == notes().count("closed")


@pytest.mark.parametrize("oddity", ["huge", "gradient", "bfloat16"])
def test_what_only_looks_like_a_fault_passes(oddity):
    collect(**faulty(oddity))


def test_a_step_that_hangs_times_out():
    with pytest.raises(RunError, match=r"has not answered for 0.5 s"):
        collect(**faulty("hang", env_timeout=0.5))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_name": "Cartpole-v2"}, "Did you mean CartPole-v1?"),
        ({"env_name": f"{TENSORS}:Falty"}, "Did you mean Faulty?"),
        ({"env_name": "builtins:dict"}, "not a tensor environment: it has no num_envs"),
        ({"env_name": "tests.support.envs:Faulty"}, "unexpected keyword argument"),
        ({"wrapper": "gymnasium.wrappers:ClipAction"}, "a --wrapper takes one Gymnasium"),
        ({"env_kwargs": {"device": "cpu"}}, "sets device itself"),
        ({"env_kwargs": {"mass": 2}}, "unexpected keyword argument 'mass'"),
        ({"env_kwargs": {"max_episode_steps": 0}}, "a whole number above 0"),
        (faulty("count"), "asked for num_envs=4, but made 5"),
        (faulty("space"), "Return it one-hot"),
    ],
)
def test_bad_settings_are_refused_before_any_work(settings, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        make_envs(tiny_config(**{"env_backend": "tensor"} | settings))


def test_the_simulator_is_built_once_for_each_opening_and_always_closed():
    source = make_envs(tiny_config(**faulty()))
    with closing(source.open(1, 1)) as envs:
        play(envs, 2)
        assert envs.counters() == {"steps_taken": 2.0}
    source.open(2, 1).close()
    assert notes() == ["made", "closed"] * 2
    source = make_envs(tiny_config(**faulty()))
    del source
    gc.collect()
    assert notes() == ["made", "closed"] * 3


def test_actions_on_another_device_are_refused():
    with closing(open_batch("tensor", "CartPole-v1")) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=r"on cpu, not \(3, 1\) on meta"):
            envs.send(0, {MAIN_GROUP: torch.zeros(3, 1, device="meta")})
        envs.send(0, {MAIN_GROUP: torch.zeros(3, 1)})


@pytest.mark.parametrize(
    ("name", "kwargs", "status", "message"),
    [
        ("examples.tensor_env:ReachTheGoal", {}, 0, "No problems found"),
        ("Pendulum-v1", {}, 0, "No episode ended in 60 steps"),
        (f"{TENSORS}:Counting", {"finals": False}, 0, 'no info["final_obs"]'),
        (f"{TENSORS}:Unsaved", {}, 0, "has no state_dict()"),
        (f"{TENSORS}:Forgetful", {}, 0, "state_dict() leaves something out"),
        (f"{TENSORS}:WithArrays", {}, 0, "holds a ndarray"),
        (f"{TENSORS}:Unseeded", {}, 0, "may not be repeatable"),
        (f"{TENSORS}:Faulty", {"fault": "nan-obs"}, 1, "vector[1] is nan"),
    ],
)
def test_check_env_says_what_it_finds(cli, name, kwargs, status, message):
    flags = ["--env-backend", "tensor", "--steps", 60, "--num-processes", 3, "--device", "cpu"]
    found, out, _ = cli("check-env", *flags, "--env-name", name, "--env-kwargs", json.dumps(kwargs))
    assert found == status and message in out
