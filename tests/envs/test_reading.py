"""How each entry of an observation is read, and how ``inputs.raw`` gives it back."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from a2c_ppo_acktr import UsageError
from a2c_ppo_acktr.core.types import Reading
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.envs.spaces import leaves, pick
from a2c_ppo_acktr.envs.tensor.codecs import leaf_reader
from a2c_ppo_acktr.policy.normaliser import ObservationNormaliser
from a2c_ppo_acktr.policy.raw import Observations

TABLE = spaces.Box(-np.inf, np.inf, (5, 8, 6))
PIXELS = spaces.Box(0, 255, (8, 8, 3), np.uint8)
ITEM = spaces.Dict(kind=spaces.Discrete(3, start=1), size=spaces.Box(0, 9, (5, 6)))
EVERYTHING = spaces.Dict(
    film=spaces.Box(0, 255, (2, 3, 6, 6), np.uint8),
    grey=spaces.Box(0, 255, (6, 7), np.uint8),
    ids=spaces.Box(0, 10**6, (2, 2), np.int64),
    pair=spaces.Tuple([spaces.MultiDiscrete([[2, 3]], start=[[-1, 4]]), spaces.MultiBinary(3)]),
    queue=spaces.Sequence(ITEM),
    stacked=spaces.Sequence(spaces.Box(-1, 1, (2,)), stack=True),
)


@pytest.mark.parametrize(
    ("space", "reading", "shape"),
    [
        (TABLE, {}, (240,)),
        (spaces.Box(0, 100, (5, 8, 6)), {}, (240,)),
        (TABLE, {"image_keys": ("observation",)}, (8, 6, 5)),
        (TABLE, {"by_shape": True}, (8, 6, 5)),
        (PIXELS, {}, (8, 8, 3)),
        (PIXELS, {"vector_keys": ("observation",)}, (192,)),
        (spaces.Box(0, 1, (3, 8, 8)), {}, (8, 8, 3)),
        (spaces.Box(0, 255, (2, 8, 8, 3), np.uint8), {}, (8, 8, 6)),
        (spaces.Box(0, 255, (2, 3, 8, 8), np.uint8), {}, (8, 8, 6)),
        (spaces.Box(0, 255, (2, 8, 8, 3), np.uint8), {"by_shape": True}, (384,)),
    ],
)
def test_only_what_looks_like_a_picture_is_an_image(space, reading, shape):
    assert ObservationCodec(space, Reading(**reading)).parts[0].shape == shape


@pytest.mark.parametrize(
    ("reading", "message"),
    [
        ({"image_keys": ("ids",)}, r"observation\['ids'\] is Box.*2 to 4 axes"),
        ({"vector_keys": ("gray",)}, "no key 'gray'.*grey"),
        ({"image_keys": ("grey",), "vector_keys": ("grey",)}, "both name"),
    ],
)
def test_keys_that_cannot_be_followed_are_named(reading, message):
    with pytest.raises(UsageError, match=message):
        ObservationCodec(EVERYTHING, Reading(**reading))


def stored(codec, observations):
    frames = {p.name: np.zeros((len(observations), *p.shape), p.dtype) for p in codec.parts}
    for row, observation in enumerate(observations):
        codec.writer(frames)(row, observation)
    return {name: torch.from_numpy(array) for name, array in frames.items()}


def test_raw_is_the_observation_as_it_was_given():
    EVERYTHING.seed(0)
    codec, given = ObservationCodec(EVERYTHING), [EVERYTHING.sample() for _ in range(3)]
    given[0] |= {"queue": (), "stacked": np.zeros((0, 2))}
    frames = stored(codec, given)
    raw = Observations(frames, codec.parts, {k: v[:, None] for k, v in frames.items()}).raw
    for row, observation in enumerate(given):
        for path, leaf in leaves(EVERYTHING):
            if not isinstance(leaf, spaces.Sequence):
                found = pick(raw, path)[row].numpy()
                assert found.dtype == leaf.dtype and np.array_equal(found, pick(observation, path))
        queue, stacked = raw["queue"], raw["stacked"]
        kinds = queue["items"]["kind"][row][queue["mask"][row]]
        assert kinds.tolist() == [item["kind"] for item in observation["queue"]]
        assert np.array_equal(stacked["items"][row][stacked["mask"][row]], observation["stacked"])
    film, part = codec.leaves[0], codec.parts[1]
    assert leaf_reader(film, part)(raw["film"]).equal(frames[part.name])


def test_flags_and_one_hots_are_not_standardised():
    space = spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2), spaces.Box(5, 6)], seed=0)
    codec = ObservationCodec(space)
    vectors = stored(codec, [space.sample() for _ in range(32)])["vector"]
    normaliser = ObservationNormaliser(codec.parts, 1, normalize=True, robust=True)
    normaliser.observe({"vector": vectors}, torch.ones(32))
    scaled = normaliser({"vector": vectors[:, None]})["vector"]
    assert scaled[:, :5].equal(vectors[:, :5]) and abs(scaled[:, 5].mean()) < 1e-4
