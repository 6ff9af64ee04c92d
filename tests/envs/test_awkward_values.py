"""Values that are finite and still ruin learning: each is made right, refused or warned of."""

import json
import time
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from a2c_ppo_acktr.core.errors import EnvError
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.casts import BadValue, IntegerCast
from tests.support.batches import open_batch, played
from tests.support.runs import tiny_run, tiny_trainer

BYTES = spaces.Box(0, 255, (36, 36), np.uint8)
NUMBERS = spaces.Box(-np.inf, np.inf, (2,))
WEIGHT = torch.ones((), requires_grad=True)
# Each is a space, and what is shown for a number from 0 to 1.
SHOWN = {
    "plain": (NUMBERS, lambda x: np.float32([x, 0])),
    "thermometer": (NUMBERS, lambda x: np.float32([300 + x / 100, -5e4 + x])),
    "gradient": (NUMBERS, lambda x: torch.tensor([x, 0]) * WEIGHT),
    "list-of-gradients": (NUMBERS, lambda x: [x * WEIGHT, 0 * WEIGHT]),
    "bytes": (BYTES, lambda x: np.full((36, 36), 100 + 100 * x).astype(np.uint8)),
    "grey-floats": (BYTES, lambda x: np.full((36, 36), 100 + 100 * x)),
    "centred-floats": (BYTES, lambda x: np.full((36, 36), 2 * x - 1, np.float32)),
    "depth": (BYTES, lambda x: np.full((36, 36), 4000, np.uint16)),
    "unscaled": (spaces.Box(0, 1, (36, 36)), lambda x: np.full((36, 36), 200 + x, np.float32)),
    "scaled-twice": (spaces.Box(0, 255, (36, 36)), lambda x: np.full((36, 36), x, np.float32)),
}


class Shows(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, kind="plain"):
        self.observation_space, self.show = SHOWN[kind]
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(self.np_random.random()), {}

    def step(self, action):
        self.steps += 1
        return self.show(self.np_random.random()), 1.0, False, self.steps % 7 == 0, {}


NAME = f"{__name__}:Shows"
gymnasium.register("Shows-v0", Shows, disable_env_checker=True)
ON = {"gymnasium": NAME, "vector": f"{__name__}:Shows-v0"}


@pytest.mark.parametrize("backend", ON)
@pytest.mark.parametrize(
    ("kind", "twin"),
    [("gradient", "plain"), ("list-of-gradients", "plain"), ("grey-floats", "bytes")],
)
def test_other_types_are_read_as_the_spaces_own(backend, kind, twin):
    found, expected = (played(backend, ON[backend], 9, kind=each) for each in (kind, twin))
    assert np.array_equal(found.records, expected.records)


@pytest.mark.parametrize("backend", ON)
@pytest.mark.parametrize(
    ("kind", "message"),
    [("centred-floats", "fractions from .* uint8.*float32 Box"), ("depth", "only 0 to 255")],
)
def test_what_bytes_cannot_hold_is_refused(backend, kind, message):
    with pytest.raises(EnvError, match=f"Environment 0 .*{message}"):
        played(backend, ON[backend], 2, kind=kind)


def test_a_resize_may_overshoot_and_a_later_picture_may_be_dark():
    cast = IntegerCast(np.dtype(np.uint8), "observation")
    assert cast(np.zeros(2)).tolist() == [0, 0]
    with pytest.raises(BadValue, match="fractions"):
        cast(np.array([0.0, 0.9]))
    assert cast(np.array([-3.5, 17.9, 260.0])).tolist() == [0, 17, 255]
    assert cast(np.array([0.0, 0.9])).tolist() == [0, 0]


def test_a_magent_world_that_hangs_is_named(monkeypatch):
    magent2 = pytest.importorskip("magent2")
    options = {"settings": {"env_timeout": 0.3}, "map_size": 20}
    with closing(open_batch("magent", "pursuit", 1, **options)) as envs:
        actions = {name: packet.actions.copy() for name, packet in envs.reset()[0].items()}
        monkeypatch.setattr(magent2.GridWorld, "step", lambda _: time.sleep(60))
        envs.send(0, actions)
        with pytest.raises(EnvError, match=r"World 0 \(pursuit\) has not answered for 0.3 s"):
            envs.recv(0)


@pytest.mark.parametrize("engine", ["torch", "compiled"])
def test_features_far_from_zero_keep_their_spread(engine):
    settings = {"env_name": NAME, "env_kwargs": {"kind": "thermometer"}, "engine": engine}
    with tiny_trainer(**settings) as trainer:
        trainer.start()
        (_, moments), *_ = trainer.learners[MAIN_GROUP].policy.scaler.normalised_parts()
    uniform = 12**-0.5
    assert moments.std().tolist() == pytest.approx([uniform / 100, uniform], rel=0.25)


RUINOUS = [
    ({"kind": "unscaled"}, "far too large"),
    ({"kind": "scaled-twice"}, "nearly black"),
]


@pytest.mark.parametrize(("kwargs", "notice"), RUINOUS)
def test_a_run_names_what_ruins_it_once(kwargs, notice, caplog):
    settings = {"num_processes": 1, "num_env_steps": 64, "frame_stack": 1, "engine": "torch"}
    tiny_run("run", env_name=NAME, env_kwargs=kwargs, **settings)
    assert caplog.text.count(notice) == 1


@pytest.mark.parametrize(("kwargs", "notice"), RUINOUS)
def test_check_env_names_it_too(cli, kwargs, notice):
    flags = ["--env-backend", "vector", "--env-name", NAME, "--env-kwargs", json.dumps(kwargs)]
    assert notice in cli("check-env", *flags, "--num-processes", 2, "--steps", 45)[1]
