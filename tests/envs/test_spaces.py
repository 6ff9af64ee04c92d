"""Every kind of observation and action, from the codecs to whole runs."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from a2c_ppo_acktr import RunError, UsageError
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.observations import BadValue, ObservationCodec
from a2c_ppo_acktr.envs.spaces import space_from_data, space_to_data
from tests.support.envs import Spaces, nested
from tests.support.runs import ENVS, episodes, read_json, tiny_run

OBSERVATIONS = [
    spaces.Box(-1, 1, ()),
    spaces.Box(-9, 9, (2, 3), np.int16),
    spaces.Box(0, 1, (2, 3, 2), np.float16),
    spaces.Box(0, 1, (2, 1, 2, 3), bool),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[1, 0], [-1, 7]]),
    spaces.MultiBinary([2, 2]),
    nested().observation_space,
]
ACTIONS = [
    spaces.Box(-0.1, 0.1, ()),
    spaces.Box(-np.inf, 0.1, (2, 2), np.float64),
    spaces.Box(0, 3, (2,), np.uint8),
    spaces.Discrete(1, start=3),
    spaces.Discrete(3, start=-5, dtype=np.int8),
    spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[1, 0], [-1, 7]]),
    spaces.MultiBinary([2, 2]),
    nested().action_space,
]
IMAGES = [
    (spaces.Box(0, 255, (40, 50, 3), np.uint8), (40, 50, 3)),
    (spaces.Box(0, 255, (3, 40, 50), np.uint8), (40, 50, 3)),
    (spaces.Box(0, 255, (36, 36), np.uint8), (36, 36, 1)),
    (spaces.Box(0, 1, (1, 20, 17), np.float64), (20, 17, 1)),
    (spaces.Box(0, 1, (10, 10, 12), bool), (10, 10, 12)),
    (spaces.Box(-2, 2, (12, 5, 5)), (5, 5, 12)),
]


def registered(observations, actions):
    """Registered here only, so that a worker has to be given the whole recipe."""
    gymnasium.registry.pop("Given-v0", None)
    gymnasium.register("Given-v0", lambda: Spaces(observations, actions))
    return "Given-v0"


def written(space, observation):
    codec = ObservationCodec(space)
    arrays = {part.name: np.ones((2, *part.shape), part.dtype) for part in codec.parts}
    codec.writer(arrays)(1, observation)
    return {name: array[1] for name, array in arrays.items()}


@pytest.mark.parametrize("space", OBSERVATIONS, ids=str)
def test_vectors_are_what_gymnasium_would_flatten(space):
    space.seed(0)
    for observation in (space.sample() for _ in range(10)):
        expected = spaces.flatten(space, observation).astype(np.float32)
        np.testing.assert_array_equal(written(space, observation)["vector"], expected)


@pytest.mark.parametrize(("space", "shape"), IMAGES, ids=str)
def test_images_are_stored_channels_last_and_train(space, shape):
    space.seed(0)
    image = space.sample()
    moved = image.transpose(1, 2, 0) if image.ndim == 3 and image.shape != shape else image
    np.testing.assert_allclose(written(space, image)["image"], moved.reshape(shape), rtol=1e-6)
    assert (
        tiny_run("run", env_name=registered(space, spaces.Discrete(2)), num_env_steps=64).env_steps
        == 64
    )


@pytest.mark.parametrize("space", OBSERVATIONS + ACTIONS, ids=str)
def test_a_space_is_saved_as_plain_data(space):
    assert space_from_data(json.loads(json.dumps(space_to_data(space)))) == space


@pytest.mark.parametrize(
    ("observations", "actions"), list(zip(OBSERVATIONS, ACTIONS, strict=True)), ids=str
)
def test_every_space_trains_on_the_compiled_engine_with_valid_actions(observations, actions):
    result = tiny_run("run", env_name=registered(observations, actions), engine="compiled")
    assert result.engine == "compiled" and result.is_portable


def test_images_vectors_memory_and_critic_keys_work_together_in_a_worker():
    observations = spaces.Dict(camera=IMAGES[0][0], map=IMAGES[4][0], rest=OBSERVATIONS[-1])
    settings = {"critic_keys": ("map", "rest.secret"), "recurrent_policy": True, "num_workers": 1}
    tiny_run("run", env_name=registered(observations, ACTIONS[-1]), num_env_steps=128, **settings)
    assert read_json("run/run.json")["config"]["frame_stack"] == 4


def test_a_hybrid_row_is_choices_then_values():
    codec = ActionCodec(nested().action_space)
    (action,) = codec.decode(np.array([[1, 2, 0, 1, 0.25, -7, 1.6]], np.float32))
    assert action["gear"].tolist() == [[2, 1]] and action["more"][0].tolist() == [0, 1]
    assert action["force"].tolist() == [[0.25, np.float32(-0.3)]] and action["more"][1] == [2]


@pytest.mark.parametrize(
    "mask",
    [[1, 0, 0, 1, 1], np.array([1, 0, 0, 1, 1], np.int8), (np.array([1, 0]), np.array([0, 1, 1]))],
)
def test_a_mask_may_be_flat_or_nested(mask):
    assert ActionCodec(spaces.MultiDiscrete([2, 3]), True).flat_mask(mask).tolist() == [
        1,
        0,
        0,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("mask", "message"),
    [([1, 1, 0, 0, 0], r"no value of action\[1\]"), ([1, 1], "2 entries.*5 options")],
)
def test_a_bad_mask_says_where(mask, message):
    with pytest.raises(BadValue, match=message):
        ActionCodec(spaces.MultiDiscrete([2, 3]), True).flat_mask(mask)


class MaskByMethod(gymnasium.Wrapper):
    """Moves the mask from the info to ``action_masks()``, and empties it after 200 steps."""

    steps = 0

    def reset(self, **options):
        return self.env.reset(**options)[0], {}

    def step(self, action):
        self.steps += 1
        return *self.env.step(action)[:4], {}

    def action_masks(self):
        return self.unwrapped.mask & (self.steps < 200)


def test_action_masks_is_obeyed_and_an_empty_mask_names_its_environment():
    settings = {"env_kwargs": {"masked": True}, "wrapper": f"{__name__}:MaskByMethod"}
    with pytest.raises(RunError, match=r"Environment 0 .* allows no value of action\b"):
        tiny_run("run", env_name=f"{ENVS}:vectors", num_env_steps=1000, **settings)


class CountingIllegal(gymnasium.Wrapper):
    """The reward is 1 for a masked action, and 0 otherwise."""

    def step(self, action):
        illegal = not self.unwrapped.action_mask(self.unwrapped.s)[action]
        observation, _, *rest = self.env.step(action)
        return observation, float(illegal), *rest


@pytest.mark.parametrize(
    "settings",
    [{}, {"engine": "torch"}, {"recurrent_policy": True}, {"action_masks": False}],
    ids=str,
)
def test_masked_taxi_never_takes_a_masked_action(settings):
    tiny_run(
        "run", env_name="Taxi", wrapper=f"{__name__}:CountingIllegal", num_env_steps=896, **settings
    )
    scores = [score for score, _ in episodes("run")]
    assert len(scores) >= 4 and any(scores) == ("action_masks" in settings)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (
            spaces.Dict(a=spaces.Dict(b=spaces.OneOf([ACTIONS[0]]))),
            ACTIONS[0],
            r"observation\['a'\]\['b'\] is a OneOf.*--wrapper",
        ),
        (
            ACTIONS[0],
            spaces.Tuple([ACTIONS[0], spaces.Text(3)]),
            r"action\[1\] is a Text.*--wrapper",
        ),
        (spaces.Dict(words=spaces.Text(3)), ACTIONS[0], "Nothing .* is left for the actor"),
    ],
)
def test_an_unsupported_space_names_its_path_and_the_way_out(observations, actions, message):
    with pytest.raises(UsageError, match=message):
        tiny_run("run", env_name=registered(observations, actions))


def test_a_mistyped_critic_key_gets_a_suggestion():
    with pytest.raises(UsageError, match="no key 'secert'. Did you mean secret"):
        tiny_run("run", env_name=f"{ENVS}:nested", critic_keys="secert")


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Discrete(3), 3, "outside Discrete"),
        (spaces.Discrete(3), -1, "outside Discrete"),
        (spaces.Box(0, 1, (3,)), 0.5, r"shape \(\), but its space has shape \(3,\)"),
        (spaces.Box(0, 1, (1,)), None, "NoneType"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 1}, r"no observation\['a'\]"),
        (IMAGES[2][0], np.full((36, 36), np.nan), "NaN"),
    ],
)
def test_an_observation_outside_its_space_is_never_broadcast_or_wrapped(
    space, observation, message
):
    with pytest.raises(BadValue, match=message):
        written(space, observation)


class Doubler(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layer = torch.nn.Linear(shapes["vector"][0], 7)
        self.unused = torch.nn.Linear(1, 1)

    def forward(self, inputs):
        return 2 * self.layer(inputs["vector"])


def test_a_custom_encoder_is_trained_and_loaded_again(cli):
    tiny_run("run", encoder=f"{__name__}:Doubler", save_interval=2)
    early, late = (torch.load(f"run/checkpoints/update-{n:012d}.pt") for n in (2, 4))
    before, after = (each["policies"]["agent"]["weights"] for each in (early, late))
    assert after["actor.0.weight"].shape == (64, 7)
    assert not before["encoder.layer.weight"].equal(after["encoder.layer.weight"])
    assert cli("eval", "run")[0] == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [("torch.nn:Identity", "returned Observations"), ("os:getcwd", "Module class")],
)
def test_a_bad_encoder_is_told_the_contract(name, message):
    with pytest.raises(UsageError, match=rf"{message}.*\[batch, features\]"):
        tiny_run("run", encoder=name)
