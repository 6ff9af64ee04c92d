"""``--env-backend ale`` and ``envpool``, and the behaviour of those libraries that we rely on."""

import sys

import envpool
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.vector.envpool import GAMES_WITHOUT_FIRE
from tests.support.batches import SEED, VECTORS, played, same_play

BOTH = pytest.mark.parametrize("backend", ["ale", "envpool"])
FIRST_SEED = derive_seed(SEED, Stream.ENVIRONMENT, 0)


def bare(backend, game, sticky=0.0):
    """One raw game straight from the library, seeded as our first slot."""
    common = {"num_envs": 1, "stack_num": 1, "repeat_action_probability": sticky}
    if backend == "ale":
        env = AtariVectorEnv(game, reward_clipping=False, **common)
        return env, env.reset(seed=FIRST_SEED)[0]
    task = game.title().replace("_", "") + "-v5"
    env = envpool.make_gymnasium(task, seed=[FIRST_SEED], **common)
    return env, env.reset()[0]


def limit(backend, steps):
    if backend == "ale":
        return {"max_num_frames_per_episode": 4 * steps}
    return {"max_episode_steps": steps}


@BOTH
@pytest.mark.parametrize(
    ("name", "game", "sticky"),
    [("ALE/SpaceInvaders-v5", "space_invaders", 0.25), ("AsterixNoFrameskip-v4", "asterix", 0.0)],
)
def test_frames_and_raw_rewards_are_the_librarys(backend, name, game, sticky):
    trace = played(backend, name, 200, slots=1)
    env, screens = bare(backend, game, sticky)
    for step, action in enumerate(trace.actions[:, 0].astype(np.int64)):
        assert np.array_equal(screens[0, 0], trace.obs["image"][step, 0, ..., 0])
        if trace.terminated[step, 0] and game not in GAMES_WITHOUT_FIRE:
            action[0] = 1
        screens, reward, *_ = env.step(action)
        assert reward[0] == trace.reward[step + 1, 0]
    assert trace.reward.max() >= 5


@BOTH
def test_each_life_is_served_and_a_last_life_at_the_limit_terminates(backend):
    def idle(**kwargs):
        return played(backend, "BreakoutNoFrameskip-v4", 140, lambda _: 0, slots=1, **kwargs)

    trace = idle()  # without FIRE, the second ball would never come
    (ends,) = trace.terminated[:, 0].nonzero()
    assert trace.game_over[ends, 0].tolist() == [False] * 4 + [True]
    for end in (ends[1], ends[-1]):
        cut = idle(**limit(backend, int(end)))
        assert cut.terminated[end, 0] and cut.game_over[end, 0] and not cut.truncated[end, 0]


@BOTH
def test_the_spec_is_the_pools(backend):
    def spec(env_backend, **kwargs):
        settings = {"env_backend": env_backend, "env_kwargs": kwargs, "num_workers": 0}
        return make_envs(Config(env_name="PongNoFrameskip-v4", **settings)).spec

    assert spec(backend) == spec("gymnasium")
    grey = "grayscale" if backend == "ale" else "gray_scale"
    colour = played(backend, "ALE/Pong-v5", 2, slots=1, **{grey: False})
    assert colour.obs["image"].shape == (3, 1, 84, 84, 3)


@pytest.mark.parametrize("game", ["freeway", "ms_pacman", "pong"])
def test_which_games_have_fire(game):
    has_fire = AtariVectorEnv(game, 1).ale.get_action_set()[1].name == "FIRE"
    assert has_fire == (game not in GAMES_WITHOUT_FIRE)


def test_ale_resets_only_the_masked_rows_and_spends_no_filler():
    env = AtariVectorEnv("pong", 2, stack_num=1, max_num_frames_per_episode=8, noop_max=0)
    env.reset(seed=np.array([1, 2]))
    for _ in range(2):
        final, _, _, truncated, _ = env.step(np.zeros(2, np.int64))
    assert truncated.all()
    screens, before = env.reset(options={"reset_mask": np.array([True, False])})
    assert np.array_equal(screens[1], final[1])
    after = env.step(np.zeros(2, np.int64))[4]
    assert after["episode_frame_number"][0] == before["episode_frame_number"][0] + 4


def test_envpool_resets_the_rows_asked_for_and_spends_no_filler():
    env = envpool.make_gymnasium("CartPole-v1", num_envs=3, max_episode_steps=1)
    env.reset()
    assert env.step(np.zeros(3, np.int64))[3].all()
    assert env.reset(np.array([0, 2], np.int32))[1]["env_id"].tolist() == [0, 2]
    assert env.step(np.zeros(3, np.int64))[1].tolist() == [1, 0, 1]


def test_envpool_takes_seeds_only_when_built():
    env = envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=[5, 9, 5])
    first = env.reset()[0]
    assert np.array_equal(first[0], first[2]) and not np.array_equal(first[0], first[1])
    with pytest.warns(UserWarning, match="ignored"):
        assert not np.array_equal(env.reset(seed=5)[0][0], first[0])


def test_envpool_reports_a_fall_at_the_time_limit_as_a_truncation():
    def push(**kwargs):
        return played("envpool", "CartPole-v1", 20, lambda _: 1, slots=1, **kwargs)

    fall = int(push().terminated[:, 0].argmax())
    assert fall and push(max_episode_steps=fall).truncated[fall, 0]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("CartpoleBalance-v1", {"vector": (5,)}),
        ("MiniGrid-Empty-5x5-v0", {"vector": (100,), "image.image": (7, 7, 3)}),
        ("Taxi-v3", {"vector": (500,)}),
    ],
)
def test_envpool_observations_of_other_kinds_whatever_the_lanes(name, parts):
    trace = played("envpool", name, 12, max_episode_steps=5)
    assert {part.name: part.shape for part in trace.spec.parts} == parts
    assert trace.game_over.any() and all(part.any() for part in trace.final_obs.values())
    assert same_play(trace, played("envpool", name, 12, lanes=2, max_episode_steps=5))


def test_envpool_masks_follow_its_resets():
    trace = played("envpool", "Play2048-v1", 300)
    assert trace.spec.actions.masked and trace.game_over.any()
    assert trace.action_mask.any(-1).all() and not trace.action_mask.all()


@pytest.mark.parametrize(
    ("backend", "settings", "message"),
    [
        ("ale", {"env_name": "PongNoFrameSkip-v4"}, "Did you mean PongNoFrameskip-v4"),
        ("ale", {"env_name": "CartPole-v1"}, "runs ids like"),
        ("ale", {"env_kwargs": {"reward_clipping": True}}, "sets reward_clipping itself"),
        ("ale", {"env_kwargs": {"colour": 1}}, "cannot be built with the arguments"),
        ("ale", {"wrapper": (f"{VECTORS}:Doubled",)}, "--wrapper cannot reach"),
        ("envpool", {"env_name": "CartPol-v1"}, "Did you mean CartPole-v1"),
        ("envpool", {"env_name": "TicTacToe-v1"}, "several players"),
        ("envpool", {"env_kwargs": {"stack_num": 4}}, "sets stack_num itself"),
        ("envpool", {"env_kwargs": {"colour": 1}}, "cannot be built with the arguments"),
        ("envpool", {"wrapper": (f"{VECTORS}:Doubled",)}, "--wrapper cannot reach"),
    ],
)
def test_refusals(backend, settings, message):
    with pytest.raises(UsageError, match=message):
        make_envs(Config(env_backend=backend, **settings))


@pytest.mark.parametrize(
    ("backend", "module", "extra"),
    [("ale", "ale_py.vector_env", "atari"), ("envpool", "envpool", "envpool")],
)
def test_a_missing_package_names_its_extra(backend, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"\.\[{extra}\]"):
        make_envs(Config(env_backend=backend))
