from contextlib import closing

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, StickyAction

from a2c_ppo_acktr import Config, UsageError, resume
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.base import LIFE_LOST
from a2c_ppo_acktr.envs.single.factory import make_factory
from a2c_ppo_acktr.state.rebuild import NotRestored
from tests.support.continuations import play, resume_outcome, source_of
from tests.support.runs import episodes, run_python, tiny_run

PONG, BREAKOUT = "PongNoFrameskip-v4", "BreakoutNoFrameskip-v4"


def make(name, **kwargs):
    return make_factory(Config(env_name=name, env_kwargs=kwargs)).make()


def reference(game, seed, stickiness=0.0):
    """Gymnasium's own wrappers, drawing the same random numbers."""
    env = ale_py.AtariEnv(game, frameskip=1, repeat_action_probability=0.0)
    env.np_random = np.random.default_rng(seed)
    return AtariPreprocessing(StickyAction(env, stickiness) if stickiness else env)


@pytest.mark.parametrize(
    ("name", "game", "fires"),
    [(BREAKOUT, "breakout", True), ("Pong-v4", "pong", True), ("MsPacman-v4", "ms_pacman", False)],
)
def test_frames_rewards_and_lives_match_gymnasiums_wrappers(name, game, fires):
    ours, theirs, generator = make(name), reference(game, 3), np.random.default_rng(0)

    def open_with(actions, frame=None):
        for action in actions:
            frame = theirs.step(action)[0]
        return frame

    opening = [1, 2] if fires else []
    frame = ours.reset(seed=3)[0]
    assert (frame.shape, frame.dtype) == ((84, 84), np.uint8)
    assert np.array_equal(frame, open_with(opening, theirs.reset()[0]))
    lives_lost = 0
    for action in generator.integers(ours.action_space.n, size=300):
        lives = theirs.ale.lives()
        frame, reward, terminated, truncated, info = ours.step(action)
        expected, points, game_over, _, _ = theirs.step(action)
        assert info[LIFE_LOST] == (0 < theirs.ale.lives() < lives)
        assert (reward, terminated, truncated) == (points, game_over or info[LIFE_LOST], False)
        assert game_over or np.array_equal(frame, expected)
        if game_over:
            assert np.array_equal(ours.reset()[0], open_with(opening, theirs.reset()[0]))
        elif terminated:
            lives_lost += 1
            assert np.array_equal(ours.reset()[0], open_with([0, *opening]))
    assert lives_lost or game == "pong"


def test_v5_sticks_like_gymnasiums_wrapper_and_skips_once():
    ours = make("ALE/Pong-v5", noop_max=0)
    theirs = reference("pong", 0, stickiness=0.25)
    theirs.noop_max = 0
    ours.reset(seed=0)
    theirs.reset()
    theirs.env.last_action = 0  # a game starts with the stick at rest
    theirs.step(1), theirs.step(2)
    for action in np.random.default_rng(0).integers(6, size=100):
        assert np.array_equal(ours.step(action)[0], theirs.step(action)[0])
    assert ours.ale.getEpisodeFrameNumber() == 4 * 102


def test_a_seed_starts_the_same_game_whatever_came_before():
    env = make("ALE/Breakout-v5")

    def first_life(seed):
        frames, ended = [env.reset(seed=seed)[0].tobytes()], False
        while not ended:
            frame, _, ended, _, info = env.step(1 + len(frames) % 3)
            frames.append(frame.tobytes())
        assert info == {"lives": 4, LIFE_LOST: True}
        return frames

    assert first_life(5) == first_life(5) != first_life(6)


def test_the_logged_score_is_the_whole_games_with_the_points_of_resets():
    # Skiing charges for every frame, so the no-ops cost points too.
    kwargs = {"max_episode_steps": 5}
    with closing(source_of("SkiingNoFrameskip-v4", env_kwargs=kwargs).open(1, 1)) as envs:
        envs.reset()
        play(envs, 4)
        played = envs._own.steppers[0]._envs[0].state_dict()["played"]
        envs.send(0, {MAIN_GROUP: np.zeros((1, 1), np.float32)})
        packet = envs.recv(0)[MAIN_GROUP]
        ale = ale_py.AtariEnv("skiing", repeat_action_probability=0.0).ale
        ale.reset_game()
        points = [ale.act(code) for code in played + bytes(4)]
        assert sum(points[:-20]) < 0
        assert (packet.game_over[0], packet.score[0]) == (True, sum(points))


def test_five_lives_are_five_episodes_and_one_game():
    source = source_of(BREAKOUT)
    assert source.spec.atari
    with closing(source.open(1, 1)) as envs:
        packet = envs.reset()[0][MAIN_GROUP]
        ends, total = 0, 0.0
        for step in range(1000):
            play(envs, 1, step)
            ends, total = ends + packet.terminated[0], total + packet.reward[0]
            if packet.game_over[0]:
                break
        assert (ends, packet.score[0], packet.length[0]) == (5, total, step + 1)


@pytest.mark.parametrize("limit", [{"max_episode_steps": 8}, {"max_num_frames_per_episode": 40}])
def test_a_time_out_truncates_and_starts_a_new_game(limit):
    env = make(BREAKOUT, noop_max=0, **limit)
    for seed in (0, None):
        env.reset(seed=seed)
        assert [env.step(0)[2:4] for _ in range(8)] == [(False, False)] * 7 + [(False, True)]


def test_a_game_that_ends_inside_reset_is_reported_by_the_next_step():
    env = make(BREAKOUT, noop_max=0)
    env.reset(seed=0)
    while not env.step(0)[2]:
        pass
    env = make(BREAKOUT, noop_max=0, max_num_frames_per_episode=env.ale.getEpisodeFrameNumber() + 5)
    env.reset(seed=0)
    while not env.step(0)[2]:
        pass
    assert env.reset()[1]["lives"] == 4
    assert env.step(0)[2:4] == (False, True)
    assert env.reset()[1]["lives"] == 5


def test_env_kwargs_reach_the_emulator():
    env = make("ALE/Pong-v5", obs_type="ram", full_action_space=True, frameskip=2, noop_max=0)
    assert np.array_equal(env.reset(seed=0)[0], env.ale.getRAM())
    assert (env.observation_space.shape, env.action_space.n) == ((128,), 18)
    assert env.ale.getEpisodeFrameNumber() == 4
    assert make(PONG, obs_type="rgb").reset(seed=0)[0].shape == (84, 84, 3)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"frameskip": [2, 5]}, "frameskip must be a whole number"),
        ({"max_episode_steps": 0}, "max_episode_steps must be"),
        ({"repeat_action_probability": 2}, "from 0 to 1"),
        ({"continuous": True}, "does not support continuous"),
        ({"obs_type": "grey"}, "Invalid observation type"),
        ({"speed": 2}, "speed"),
    ],
)
def test_bad_env_kwargs_are_usage_errors(kwargs, message):
    with pytest.raises(UsageError, match=message):
        source_of(PONG, env_kwargs=kwargs)


def test_wrappers_go_outside_and_frames_render_in_full():
    config = Config(env_name=PONG, wrapper=("gymnasium.wrappers:FlattenObservation",))
    env = make_factory(config).make(render_mode="rgb_array")
    assert env.reset(seed=0)[0].shape == (84 * 84,)
    assert (env.render().shape, env.metadata["render_fps"]) == ((210, 160, 3), 15)
    assert isinstance(env, gymnasium.wrappers.FlattenObservation)


def test_a_window_opens_and_there_is_no_banner(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    result = run_python(
        "-c",
        "from a2c_ppo_acktr import Config\n"
        "from a2c_ppo_acktr.envs.single.factory import make_factory\n"
        "env = make_factory(Config(env_kwargs={'noop_max': 0})).make(render_mode='human')\n"
        "env.reset(seed=0); env.step(0); print(env.ale.getBool('display_screen'))",
    )
    assert (result.stdout, result.stderr) == ("True\n", "")


@pytest.mark.parametrize(
    ("name", "before"), [("ALE/Pong-v5", 37), (BREAKOUT, 300), ("ALE/Qbert-v5", 150)]
)
def test_a_restored_game_goes_on_exactly(name, before):
    assert resume_outcome(source_of(name), before, 150) == "exact"


def test_the_action_that_sticks_is_restored():
    original, restored = (make("ALE/Pong-v5", repeat_action_probability=0.9) for _ in range(2))
    original.reset(seed=0)
    restored.reset(seed=1)
    for action in (2, 3, 2):
        for _ in range(12):
            original.step(action)
        restored.load_state_dict(original.state_dict())
        original.step(0), restored.step(0)
        assert restored.state_dict() == original.state_dict()


def test_a_game_that_replays_differently_is_refused():
    env = make(PONG)
    env.reset(seed=0)
    with pytest.raises(NotRestored, match="another course"):
        env.load_state_dict(env.state_dict() | {"ram": bytes(128)})
    with pytest.raises(NotRestored, match="another emulator or game"):
        make(BREAKOUT).load_state_dict(env.state_dict())


def test_training_resumes_to_the_same_weights_with_other_workers():
    settings = {"env_name": "ALE/Pong-v5", "env_kwargs": {"max_episode_steps": 10}, "algo": "a2c"}
    settings |= {"num_processes": 2, "num_steps": 8}
    whole = tiny_run("whole", num_env_steps=64, **settings)
    tiny_run("cut", num_env_steps=32, **settings)
    assert resume("cut", num_env_steps=64, num_workers=1).weights_sha256 == whole.weights_sha256
    assert episodes("cut") == episodes("whole") == [(0.0, 10)] * 6
