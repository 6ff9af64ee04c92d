"""The MAgent2 backend, against the real library."""

import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import EnvError, UsageError
from a2c_ppo_acktr.envs.magent import world as world_module
from a2c_ppo_acktr.envs.magent.backend import _as_float16, make_magent
from a2c_ppo_acktr.envs.magent.games import GAMES, Placement, make_world_config
from a2c_ppo_acktr.envs.magent.world import COLOURS, Round
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.envs.spaces import space_from_data, space_to_data

STILL, HIT_LEFT, HIT_RIGHT = 6, 16, 17  # a soldier's actions
# Crowded, so that random play has deaths in it.
DEADLY = {
    "pursuit": {"map_size": 12},
    "battle": {"map_size": 8, "red_density": 0.28, "blue_density": 0.28},
    "tiger-deer": {"map_size": 10, "tiger_density": 0.4, "deer_density": 0.15},
    "gather": {"map_size": 10, "omnivore_density": 0.2, "food_density": 0.2},
}


def find(game, worlds=1, **kwargs):
    config = Config(env_backend="magent", env_name=game, num_processes=worlds, env_kwargs=kwargs)
    return make_magent(config)


def step(envs, lane=0, **actions):
    envs.send(lane, {name: np.float32(rows).reshape(-1, 1) for name, rows in actions.items()})
    return envs.recv(lane)


def random_actions(envs, generator):
    return {n: generator.integers(s.action_space.n, size=s.slots) for n, s in envs.groups.items()}


def play(envs, steps, seed=0):
    """Return every byte of every step, whatever the lanes, and the finished rounds."""
    generator, seen = np.random.default_rng(seed), []
    for _ in range(steps):
        actions = random_actions(envs, generator)
        lanes = [
            step(envs, lane, **{name: actions[name][cut] for name, cut in columns.items()})
            for lane, columns in enumerate(envs.lanes)
        ]
        for name in envs.groups:
            seen.append(b"".join(lane[name].records.tobytes() for lane in lanes))
            seen.append(b"".join(x[name].final_records[x[name].truncated].tobytes() for x in lanes))
    return seen, envs.finished_rounds()


def duel(monkeypatch, red, blue, max_steps):
    """Open a battle whose soldiers start at these cells."""
    start = Placement(np.zeros((0, 2)), {"red": np.array(red), "blue": np.array(blue)})
    monkeypatch.setattr(world_module, "draw_start", lambda plan, generator: start)
    densities = {"red_density": len(red) / 400, "blue_density": len(blue) / 400}
    envs = find("battle", map_size=20, max_steps=max_steps, **densities).open(1, 1)
    envs.reset()
    return envs


@pytest.mark.parametrize(
    ("game", "groups"),
    [
        ("pursuit", {"predator": (125, (10, 10, 5), 14, 13), "prey": (250, (9, 9, 5), 10, 9)}),
        ("battle", {"red": (400, (13, 13, 5), 22, 21), "blue": (400, (13, 13, 5), 22, 21)}),
        ("tiger-deer", {"tiger": (100, (9, 9, 5), 10, 9), "deer": (500, (3, 3, 5), 6, 5)}),
        ("gather", {"omnivore": (125, (15, 15, 5), 34, 33)}),
    ],
)
def test_groups_have_known_sizes_and_spaces_that_ignore_the_map(game, groups):
    source, other = find(game, worlds=3, map_size=100), find(game, map_size=30)
    assert list(source.groups) == list(groups)
    for name, (agents, view, features, actions) in groups.items():
        spec = source.groups[name]
        assert (spec.slots, spec.action_space.n, spec.sparse_live) == (3 * agents, actions, True)
        assert spec.observation_space["view"].shape == view
        assert spec.observation_space["features"].shape == (features,)
        saved = space_from_data(space_to_data(spec.observation_space))
        assert spec.parts == ObservationCodec(saved).parts == other.groups[name].parts


@pytest.mark.parametrize("game", GAMES)
def test_the_still_action_moves_and_hurts_nobody(game):
    with closing(find(game, map_size=20).open(1, 1)) as envs:
        envs.reset()
        before = envs.picture()
        packets = step(envs, **{n: s.still_action * s.slots for n, s in envs.groups.items()})
        assert (envs.picture() == before).all()
        for packet in packets.values():
            assert (np.abs(packet.reward) <= 0.011).all()  # at most the cost of living
        step(envs, **random_actions(envs, np.random.default_rng(0)))
        assert (envs.picture() != before).any()


def test_a_death_keeps_its_reward_and_leaves_the_other_slots_in_place(monkeypatch):
    envs = duel(monkeypatch, red=[(5, 5)], blue=[(6, 5), (1, 18), (15, 12)], max_steps=8)
    for _ in range(5):  # 10 health, less 2 a blow and plus 0.1 a step
        packets = step(envs, red=[HIT_RIGHT], blue=[STILL] * 3)
        assert packets["red"].reward == pytest.approx([0.2 - 0.1 - 0.005])
        assert packets["blue"].live.all() and not packets["blue"].terminated.any()
    red, blue = packets["red"], packets["blue"]
    assert red.obs["image.view"][0, 6, 7] == pytest.approx([0, 0, 0, 1, 0.05], abs=1e-4)

    step(envs, red=[HIT_RIGHT], blue=[STILL] * 3)
    assert red.reward == pytest.approx([5 - 0.1 - 0.005])
    assert blue.reward == pytest.approx([-0.1, -0.005, -0.005])
    assert blue.terminated.tolist() == [True, False, False]
    assert blue.live.tolist() == [False, True, True]
    assert not any(part[0].any() for part in blue.obs.values())

    step(envs, red=[STILL], blue=[np.nan, STILL, HIT_LEFT])
    assert not blue.records[0].any()
    assert blue.reward == pytest.approx([0, -0.005, -0.105])
    assert blue.obs["vector"][1:, :21].argmax(1).tolist() == [STILL, HIT_LEFT]
    assert blue.obs["image.view"][1:, 6, 5, 0].tolist() == [1, 0]  # a wall to the left
    assert envs.finished_rounds() == []

    step(envs, red=[STILL], blue=[-7, HIT_LEFT, STILL])
    assert blue.truncated.tolist() == [False, True, True] and red.truncated.all()
    assert blue.first.all() and blue.live.all() and not blue.terminated.any()
    assert blue.final_obs["vector"][1:, :21].argmax(1).tolist() == [HIT_LEFT, STILL]
    assert not blue.obs["vector"].any() and not blue.game_over.any()
    (result,) = envs.finished_rounds()
    assert (result.world, result.length, result.winner) == (0, 8, "blue")
    assert (result.survivors, result.steps) == ({"red": 1, "blue": 2}, {"red": 8, "blue": 22})
    assert result.returns == pytest.approx(
        {"red": 5 * 0.2 + 5 - 6 * 0.1 - 8 * 0.005, "blue": (-3 * 0.1 - 21 * 0.005) / 3}
    )
    assert envs.finished_rounds() == []


@pytest.mark.parametrize("max_steps", [6, 50])
def test_a_group_that_dies_out_terminates_the_survivors_even_at_the_cap(monkeypatch, max_steps):
    envs = duel(monkeypatch, red=[(5, 5), (15, 15)], blue=[(6, 5)], max_steps=max_steps)
    for _ in range(6):
        packets = step(envs, red=[HIT_RIGHT, STILL], blue=[STILL])
    for packet in packets.values():
        assert packet.terminated.all() and not packet.truncated.any()
        assert packet.first.all() and packet.live.all()
    assert packets["blue"].reward == pytest.approx([-0.1])
    assert packets["blue"].obs["image.view"][0, 6, 6].tolist() == [0, 1, 1, 0, 0]
    (result,) = envs.finished_rounds()
    assert (result.length, result.survivors, result.winner) == (6, {"red": 2, "blue": 0}, "red")
    packets = step(envs, red=[STILL] * 2, blue=[STILL])
    assert not packets["red"].first.any() and not packets["red"].terminated.any()


def test_equal_survivors_are_a_draw(monkeypatch):
    envs = duel(monkeypatch, red=[(5, 5)], blue=[(9, 5)], max_steps=1)
    step(envs, red=[STILL], blue=[STILL])
    assert envs.finished_rounds()[0].winner is None


@pytest.mark.parametrize("game", GAMES)
def test_rows_follow_the_librarys_ids_and_observations(game):
    envs = find(game, max_steps=60, **DEADLY[game]).open(1, 1)
    packets, generator = envs.reset()[0], np.random.default_rng(0)
    world = envs._runners[0].world
    ids = {name: world._grid.get_agent_id(world._handles[name]) for name in packets}
    for _ in range(59):
        step(envs, **random_actions(envs, generator))
        if world.is_over:
            break
        for name, packet in packets.items():
            handle = world._handles[name]
            assert ids[name][packet.live].tolist() == world._grid.get_agent_id(handle).tolist()
            view, features = world._grid.get_observation(handle)
            expected = np.hstack([features, view.reshape(len(view), -1)])
            rows = np.hstack([part.reshape(len(part), -1) for part in packet.obs.values()])
            np.testing.assert_allclose(rows[packet.live], expected, rtol=2**-10, atol=2**-24)
            assert not rows[~packet.live].any()
    has_deaths = any(len(world.slots[name]) < len(ids[name]) for name in ids)
    assert has_deaths == (game != "pursuit")


def test_the_quick_cast_keeps_every_float16_from_0_to_1():
    exact = np.arange(0x3C01, dtype=np.uint16).view(np.float16)
    assert exact[-1] == 1 and (_as_float16(exact.astype(np.float32)) == exact).all()


@pytest.mark.parametrize("game", GAMES)
def test_a_seed_fixes_every_bit_in_any_lanes_and_after_a_resume(game):
    source = find(game, worlds=3, max_steps=40, **DEADLY[game])
    one, two, other, resumed = (source.open(*each) for each in [(1, 1), (1, 2), (0, 1), (1, 1)])
    for envs in (one, two, other):
        envs.reset()
    opening = play(one, 70)
    assert opening == play(two, 70) != play(other, 70)
    assert {result.world for result in opening[1]} == {0, 1, 2}
    assert resumed.load_state_dict(one.state_dict()) is None
    assert play(resumed, 30, seed=1) == play(one, 30, seed=1)
    one.reset()
    assert play(one, 70) == opening


def test_worlds_and_rounds_start_differently():
    envs = find("pursuit", worlds=2, max_steps=1).open(1, 1)
    prey = envs.reset()[0]["prey"].obs["image.view"]
    starts = {half.tobytes() for half in np.split(prey, 2)}
    play(envs, 1)
    assert len(starts | {half.tobytes() for half in np.split(prey, 2)}) == 4


def test_a_state_that_does_not_replay_is_reported():
    envs = find("battle", map_size=20).open(1, 1)
    envs.reset()
    play(envs, 5)
    state = envs.state_dict()
    assert "did not lead" in find("battle", map_size=20).open(2, 1).load_state_dict(state)
    assert "other settings" in find("battle", map_size=21).open(1, 1).load_state_dict(state)
    state["worlds"][0]["actions"][2]["red"] = b"\x00"
    assert "did not lead" in envs.load_state_dict(state)


@pytest.mark.parametrize("action", [-1, 21, 1.5, np.nan, 1e30])
def test_a_bad_action_never_reaches_the_library(monkeypatch, action):
    envs = duel(monkeypatch, red=[(5, 5)], blue=[(6, 5), (9, 9)], max_steps=5)
    with pytest.raises(EnvError, match="Agent 1 of blue .* from 0 to 20"):
        step(envs, red=[STILL], blue=[STILL, action])


@pytest.mark.parametrize(
    ("game", "kwargs", "message"),
    [
        ("persuit", {}, "Did you mean pursuit"),
        ("battle", {"prey_density": 0.1}, "no setting 'prey_density'. It takes .*red_density"),
        ("pursuit", {"map_size": 5}, "map_size must be a whole number from 6"),
        ("pursuit", {"map_size": 20.5}, "map_size must be a whole"),
        ("pursuit", {"map_size": "big"}, "map_size must be"),
        ("pursuit", {"max_steps": 0}, "max_steps must be"),
        ("pursuit", {"max_steps": True}, "max_steps must be"),
        ("pursuit", {"wall_density": -0.1}, "wall_density must be a number from 0 to 1"),
        ("pursuit", {"prey_density": 0}, "puts no prey"),
        ("pursuit", {"predator_density": 0.25}, "predator_density overfills the map"),
        ("pursuit", {"wall_density": 0.5, "prey_density": 0.45}, "densities overfill the map"),
        ("battle", {"red_density": 0.5}, "red_density overfills the map"),
        ("battle", {"map_size": 9000}, "MAgent2 can hold 2,541,400"),
        ("pursuit", {"map_size": 4000, "max_steps": 2e9}, "of memory"),
    ],
)
def test_bad_settings_are_refused(game, kwargs, message):
    with pytest.raises(UsageError, match=message):
        find(game, **kwargs)


@pytest.mark.parametrize(
    ("game", "densities"),
    [
        ("pursuit", {"predator_density": 0.1, "prey_density": 0.2, "wall_density": 0.04}),
        ("battle", {"red_density": 0.32, "blue_density": 0.32}),
        ("gather", {"omnivore_density": 0.32, "food_density": 0.32}),
    ],
)
def test_a_map_without_a_free_cell_plays(game, densities):
    envs = find(game, map_size=10, max_steps=5, **densities).open(1, 1)
    envs.reset()
    assert not (envs.picture() == COLOURS[0]).all(2).any()
    assert len(play(envs, 10)[1]) == 2


def test_armies_start_apart_and_on_either_side():
    plan, red_is_left = make_world_config("battle", {}), set()
    for seed in range(8):
        world = Round(plan, seed)
        red, blue = (world.positions(name)[:, 0] for name in ("red", "blue"))
        assert red.max() < blue.min() or blue.max() < red.min()
        red_is_left.add(bool(red.max() < blue.min()))
    assert red_is_left == {True, False}


def test_the_picture_shows_every_cell_of_a_map_with_many_walls():
    envs = find("pursuit", map_size=400, wall_density=0.2).open(1, 1)
    envs.reset()
    picture = envs.picture()
    assert (picture.shape, picture.dtype) == ((400, 400, 3), np.uint8)
    cells = [(picture == colour).all(2).sum() for colour in COLOURS[1:]]
    assert cells == [32_000 + 4 * 399, 4 * 2000, 4000]


def test_the_picture_of_a_large_map_is_bounded():
    envs = find("pursuit", map_size=1500, predator_density=1e-4, prey_density=1e-4).open(1, 1)
    envs.reset()
    assert envs.picture().shape == (1024, 1024, 3)


def test_loading_leaves_torch_and_its_threads_alone():
    code = (
        "import os, sys; from a2c_ppo_acktr.envs.magent import backend, world\n"
        "world.new_grid('gather', 10)\n"
        "print('OMP_NUM_THREADS' in os.environ, 'torch' in sys.modules, end='')"
    )
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output == "False False"
