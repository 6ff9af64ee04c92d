from contextlib import closing

import gym
import numpy as np
import pytest
from gymnasium import spaces

from a2c_ppo_acktr import Config, RunError, UsageError
from a2c_ppo_acktr.envs.single.factory import make_factory
from a2c_ppo_acktr.envs.single.legacy_gym import convert_space
from tests.support.continuations import play, resume_outcome, source_of

OLD = "tests.support.old_gym"
GOES_ON, TERMINATED, TRUNCATED = (False, False), (True, False), (False, True)


def make(name, **kwargs):
    return make_factory(Config(env_name=f"{OLD}:{name}")).make_or_explain(**kwargs)


@pytest.mark.parametrize("name", ["Plain", "FourValues", "FiveValues", "HalfPorted", "wrapped"])
def test_every_style_is_seeded_and_tells_the_two_ends_apart(name):
    env = make(name)
    assert (env.observation_space, env.action_space) == (spaces.Box(0, 9, (2,)), spaces.Discrete(2))
    observation, info = env.reset(seed=7)
    assert (observation[1], info) == (np.float32(np.random.RandomState(7).rand()), {})
    assert [env.step(0)[2:4] for _ in range(3)] == [GOES_ON, GOES_ON, TERMINATED]
    env.reset()
    assert [env.step(0)[2:4] for _ in range(2)] == [GOES_ON, TRUNCATED]
    env.close()


@pytest.mark.parametrize("name", ["OldWalk-v0", "OldPole-v0"])
def test_an_id_in_gyms_registry_keeps_its_arguments_and_time_limit(name):
    env = make(name)
    env.reset(seed=0)
    assert [env.step(0)[2:4] for _ in range(4)] == [GOES_ON] * 3 + [TRUNCATED]


@pytest.mark.parametrize("name", ["Plain", "wrapped", "OldWalk-v0", "stock_cartpole"])
def test_they_resume_exactly(name):
    assert resume_outcome(source_of(f"{OLD}:{name}"), 41, 40) == "exact"


def test_a_worker_builds_an_id_from_gyms_registry():
    seen = []
    for workers in (0, 1):
        with closing(source_of(f"{OLD}:OldWalk-v0", num_workers=workers).open(1, 1)) as envs:
            envs.reset()
            seen.append(play(envs, 10))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("name", ["FourValues", "OldWalk-v0"])
def test_the_render_mode_goes_to_render(name):
    env = make(name, render_mode="rgb_array")
    env.reset(seed=0)
    assert env.render().shape == (4, 4, 3)


def test_an_observation_that_looks_like_a_pair_is_left_whole():
    assert make("PairObservation").reset(seed=0) == ((1, {"a": 0}), {})


def test_an_environment_that_takes_no_seed_gets_a_notice(caplog):
    make("Unseedable").reset(seed=0)
    assert "--seed does not reach it" in caplog.text


def test_four_values_from_a_gymnasium_environment_are_explained():
    with closing(source_of(f"{OLD}:WrongStep").open(1, 1)) as envs:
        envs.reset()
        with pytest.raises(RunError, match=r"returned 4 values from step. Return \(observation, "):
            play(envs, 1)


def test_nested_spaces_are_converted():
    def nested(library):
        pair = library.Tuple([library.Discrete(3, start=-1), library.MultiBinary(4)])
        box = library.Box(-1, np.array([1.0, 2.0]), dtype=np.float64)
        return library.Dict(pair=pair, box=box, dials=library.MultiDiscrete([2, 5]))

    assert convert_space(nested(gym.spaces)) == nested(spaces)
    with pytest.raises(UsageError, match="no fixed numeric form"):
        convert_space(gym.spaces.Sequence(gym.spaces.Discrete(2)))
