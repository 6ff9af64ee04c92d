"""PettingZoo games in the pool, without a learner."""

from contextlib import closing

import numpy as np
import pytest

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import EnvError, UsageError
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import MultiAgentEpisode
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.envs.pettingzoo import factory
from tests.support.games import GAMES, ROUND, TIC_TAC_TOE

TAG = "mpe2.simple_tag_v4:parallel_env"


def game(name="Farm", kwargs=None, **settings):
    name = name if ":" in name else f"{GAMES}:{name}"
    settings = {"num_processes": 2, "num_workers": 0, "env_kwargs": kwargs or {}} | settings
    return make_envs(Config(env_backend="pettingzoo", env_name=name, **settings))


def step(envs, action=1):
    """Every live agent takes the same action, and the others a NaN."""
    actions = {
        name: np.where(packet.live[:, None], action, np.nan).astype(np.float32)
        for name, packet in envs.lane_packets[0].items()
    }
    envs.send(0, actions)
    return envs.recv(0)


def play(envs, steps):
    """Take seeded random actions; returns all that the learner would see."""
    seen = []
    codecs = {n: ActionCodec(s.action_space, s.actions.masked) for n, s in envs.groups.items()}
    for _ in range(steps):
        for lane, packets in enumerate(envs.lane_packets):
            actions = {name: np.zeros_like(packet.actions) for name, packet in packets.items()}
            for name, packet in packets.items():
                for row, mask in enumerate(packet.action_mask):
                    slot = envs.lanes[lane][name].start + row
                    generator = np.random.default_rng([len(seen), slot, len(name)])
                    actions[name][row] = codecs[name].random_row(generator, mask)
            envs.send(lane, actions)
        lanes = [envs.recv(lane) for lane in range(len(envs.lanes))]
        records = [lane[name].records.tobytes() for name in codecs for lane in lanes]
        finals = [p.final_records[p.truncated] for n in codecs for p in (x[n] for x in lanes)]
        cut = b"".join(rows.tobytes() for rows in finals)
        seen.append((b"".join(records), cut, envs.finished_rounds()))
    return seen


def flags(packet, row):
    names = {"terminated": "T", "truncated": "C", "game_over": "!", "first": "F", "live": "L"}
    return "".join(letter for name, letter in names.items() if getattr(packet, name)[row]) or "-"


def test_lives_follow_the_script():
    expected = {  # at the reset, and after each step of two rounds
        ("fox", 0): "FL L L L L L CFL L L L L L CFL",
        ("fox", 1): "FL L - - TFL L CFL L - - TFL L CFL",
        ("hen", 0): "FL L L - - - TFL L L - - - TFL",
        ("hen", 1): "- FL L L - - C FL L L - - C",
        ("hen", 2): "- - FL L L L T - FL L L L T",
    }
    numbers = dict(zip(expected, (0, 2, 1, 3, 4), strict=True))
    with closing(game().open(0, 1)) as envs:
        assert {name: spec.slots for name, spec in envs.groups.items()} == {"fox": 4, "hen": 6}
        assert all(spec.sparse_live and spec.still_action is None for spec in envs.groups.values())
        packets, acted_at = envs.reset()[0], {}
        for clock in range(2 * ROUND + 1):
            for (name, index), story in expected.items():
                packet, number, now = packets[name], numbers[name, index], story.split()[clock]
                reward = 0
                if now not in ("-", "FL"):
                    time = acted_at[number] % ROUND + 1
                    reward = number + time / 8 + 1 / 64
                    if (number, time) == (2, 2):  # fox_1 is also paid when it comes back
                        reward += number + 4 / 8
                for row in (index, index + len(packet.live) // 2):
                    assert (flags(packet, row), packet.reward[row]) == (now, reward)
                    view = packet.obs["vector"][row, :2].tolist()
                    assert view == ([number, clock % ROUND] if packet.live[row] else [0, 0])
                    if packet.truncated[row]:
                        final = packet.final_obs["vector"][row]
                        assert final[[0, 1, 3]].tolist() == [number, time, 1]
                if "L" in now:
                    acted_at[number] = clock
            packets = step(envs)
        # Foxes: (21/8 + 6/64 + 10 + 18/8 + 4/64) / 2. Hens: (3 + 12 + 20 + 36/8 + 10/64) / 3.
        figures = ({"fox": 7.515625, "hen": 39.65625 / 3}, {"fox": 2, "hen": 0})
        rounds = [MultiAgentEpisode(w, 6, *figures, {"fox": 10, "hen": 10}, "hen") for w in (0, 1)]
        assert envs.finished_rounds() == 2 * rounds and envs.finished_rounds() == []


def test_equal_returns_are_a_draw_and_an_absent_group_cannot_win():
    with closing(game("Duel").open(0, 1)) as envs:
        envs.reset()
        for _ in range(ROUND):
            step(envs)
        assert [each.winner for each in envs.finished_rounds()] == [None, None]
    lives = {"fox_0": [[0, 1, "dies"]], "hen_0": [[5, 6, "cut"]]}
    with closing(game(kwargs={"lives": lives}, num_processes=1).open(0, 1)) as envs:
        envs.reset()
        assert flags(step(envs)["fox"], 0) == "TFL"
        returns, nobody = {"fox": 9 / 64, "hen": 0}, {"fox": 0, "hen": 0}
        assert envs.finished_rounds() == [
            MultiAgentEpisode(0, 1, returns, nobody, {"fox": 1, "hen": 0}, None)
        ]


def test_a_real_game_is_played_as_the_library_plays_it():
    from mpe2.simple_tag_v4 import parallel_env

    source = game(TAG, {"max_cycles": 3}, critic_state=True)
    with closing(source.open(5, 1)) as envs, closing(parallel_env(max_cycles=3)) as own:
        packets = envs.reset()[0]
        rows = {f"adversary_{i}": ("adversary", 3 + i) for i in range(3)} | {
            "agent_0": ("agent", 1)
        }

        def compare(views, field):
            for agent, (name, row) in rows.items():
                parts = getattr(packets[name], field)
                assert (parts["vector"][row] == views[agent]).all()
                assert (parts["critic_vector"][row] == own.state()).all()

        for number in range(2):
            seed = derive_seed(derive_seed(5, Stream.ENVIRONMENT, 1), Stream.ENVIRONMENT, number)
            compare(own.reset(seed=seed)[0], "obs")
            for action in (1, 4, 2):
                packets = step(envs, action)
                views, rewards, *_ = own.step(dict.fromkeys(rows, action))
                compare(views, "obs" if own.agents else "final_obs")
                assert all(
                    packets[n].reward[r] == np.float32(rewards[a]) for a, (n, r) in rows.items()
                )


@pytest.mark.parametrize("masks", [None, "observation"])
def test_the_global_state_is_for_the_critic_alone(masks):
    config = Config(env_backend="pettingzoo", critic_state=True)
    for spec in game(kwargs={"masks": masks}, critic_state=True).groups.values():
        assert spec.parts == ObservationCodec(spec.observation_space, config.reading).parts
        found = [(part.shape, part.critic_only) for part in spec.parts]
        assert found == [((7 if masks else 4,), False), ((3,), True)]


@pytest.mark.parametrize("masks", ["info", "observation"])
def test_masks_reach_the_packet(masks):
    with closing(game(kwargs={"masks": masks}).open(0, 1)) as envs:
        hens = envs.reset()[0]["hen"]
        assert hens.action_mask[:3].tolist() == [[1, 0, 1], [1, 1, 1], [1, 1, 1]]
        play(envs, 2)
        assert hens.action_mask[:3].tolist() == [[0, 1, 1], [1, 1, 0], [0, 1, 1]]
    assert not game(kwargs={"masks": masks}, action_masks=False).groups["hen"].actions.masked


def test_groups_come_from_names_and_then_from_spaces():
    def sizes(source):
        return {name: spec.slots for name, spec in source.groups.items()}

    names = ["red team-1", "7", "a+b", "red team-12", "scout3", "8"]
    lives = {name: [[0, 2, "cut"]] for name in names}
    found = sizes(game(kwargs={"lives": lives}, num_processes=1))
    assert found == {"red_team": 2, "agent": 2, "a_b": 1, "scout": 1}
    source = game("Motley", num_processes=1)
    assert sizes(source) == {"fox_0": 1, "fox_1": 1, "hen_0": 2, "hen_1": 1}
    with closing(source.open(0, 1)) as envs:
        envs.reset()
        assert len(play(envs, ROUND)[-1][2]) == 1


def test_a_wrapper_applies():
    with closing(game(wrapper=(f"{GAMES}:Doubled",)).open(0, 1)) as envs:
        envs.reset()
        assert step(envs, 0)["hen"].reward[0] == 2 * (1 + 1 / 8)


def test_workers_and_lanes_change_no_bit():
    def outcome(workers, lanes, seed=3):
        source = game(kwargs={"masks": "info"}, num_processes=5, num_workers=workers)
        with closing(source.open(seed, lanes)) as envs:
            assert envs.workers == workers or workers is None
            envs.reset()
            return play(envs, 14)

    first = outcome(0, 1)
    assert [each.world for _, _, rounds in first for each in rounds] == 2 * [0, 1, 2, 3, 4]
    assert outcome(2, 2) == outcome(None, 2) == first != outcome(0, 1, seed=4)


@pytest.mark.parametrize(
    ("name", "kwargs", "workers"),
    [
        ("Farm", {"masks": "info"}, 1),
        ("Seasons", {}, 0),
        ("Cards", {}, 0),
        (TIC_TAC_TOE, {}, 0),
        (TAG, {"max_cycles": 6, "continuous_actions": True}, 0),
        ("pettingzoo.sisl.pursuit_v6:parallel_env", {"max_cycles": 6, "n_pursuers": 2}, 0),
    ],
)
def test_a_restored_pool_goes_on_exactly(name, kwargs, workers):
    source = game(name, kwargs)
    with closing(source.open(1, 1)) as original:
        original.reset()
        play(original, 9)
        state, expected = original.state_dict(), play(original, 10)
    with closing(game(name, kwargs, num_workers=workers).open(1, 2)) as restored:
        assert restored.load_state_dict(state) is None
        assert restored.state_dict() == state
        assert play(restored, 10) == expected


def test_a_restore_that_would_be_wrong_is_refused():
    source = game("Seasons", {"hidden": True})
    with closing(source.open(1, 1)) as original, closing(source.open(1, 1)) as restored:
        original.reset()
        play(original, 15)
        reason = restored.load_state_dict(original.state_dict())
        assert "world 0 keeps state in Seasons.calendar" in reason


def test_a_game_may_leave_out_an_agents_last_words():
    def last_step(fault):
        with closing(game(kwargs={"fault": fault}).open(0, 1)) as envs:
            envs.reset()
            return [step(envs)["hen"] for _ in range(ROUND)][-1]

    hens = last_step("no-final")
    assert flags(hens, 1) == "C" and hens.final_obs["vector"][1, :2].tolist() == [3, 3]
    hens = last_step("vanish")
    assert flags(hens, 1) == "T" and hens.reward[1] == 0


@pytest.mark.parametrize(
    ("fault", "workers", "phrases"),
    [
        ("raise", 0, ["games.py", "ZeroDivisionError: the gate is open"]),
        ("exit", 1, ["in worker 0", "exited with status 7"]),
        ("hang", 0, ["not answered for 0.5 s"]),
        ("nan-obs", 1, ["in worker 0, for the agent 'hen_2',", "vector[2] is nan"]),
        ("nan-final", 0, ["'hen_1'", "vector[2] is nan"]),
        ("nan-reward", 0, ["'hen_2'", "reward: nan"]),
        ("shape", 0, ["'fox_1'", "shape (2,), but its space has shape (4,)"]),
        ("unseen", 0, ["'fox_1'", "no observation"]),
        ("stranger", 0, ["'wolf'", "possible_agents"]),
        ("no-way", 0, ["'hen_2'", "allows no value"]),
        ("lists", 0, ["five dictionaries"]),
        ("old", 0, ["4 values from step"]),
    ],
)
def test_a_fault_names_the_world_and_the_agent(fault, workers, phrases):
    kwargs, timeout = {"fault": fault, "masks": "info"}, 0.5 if fault == "hang" else 300
    with closing(game(kwargs=kwargs, num_workers=workers, env_timeout=timeout).open(0, 1)) as envs:
        envs.reset()
        with pytest.raises(EnvError) as caught:
            play(envs, ROUND)
    message = str(caught.value)
    assert message.startswith(f"World 0 ({GAMES}:Farm)")
    assert [phrase for phrase in phrases if phrase not in message] == []


def test_a_fault_in_a_later_world_is_placed_there():
    with closing(game(num_processes=4).open(0, 2)) as envs:
        envs.reset()
        envs._own_steppers[1]._envs[1].fault = "nan-obs"
        with pytest.raises(EnvError, match=r"World 3 \(.*'hen_2'"):
            play(envs, 4)


def test_a_mask_that_appears_late_is_not_ignored():
    with closing(game(kwargs={"masks": "late"}).open(0, 1)) as envs:
        envs.reset()
        with pytest.raises(EnvError, match="'fox_0'.*none at its first reset"):
            step(envs)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mpe2.simple_v3:parallel", {}, "Did you mean parallel_env"),
        ("gymnasium.envs.classic_control:CartPoleEnv", {}, "leave out --env-backend pettingzoo"),
        ("Stateless", {"critic_state": True}, r"needs a state\(\) method"),
        ("Farm", {"kwargs": {"colour": 1}}, "cannot be built with the arguments"),
        ("Farm", {"wrapper": ("builtins:str",)}, "--wrapper str returned"),
        ("Farm", {"critic_keys": ("secret",)}, "no key 'secret'"),
    ],
)
def test_what_is_no_game_is_refused(name, settings, message):
    with pytest.raises(UsageError, match=message):
        game(name, **settings)


def test_a_bare_name_and_a_missing_package_are_explained(monkeypatch):
    with pytest.raises(UsageError, match="module:factory"):
        make_envs(Config(env_backend="pettingzoo", env_name="simple_spread"))
    monkeypatch.setattr(factory, "find_spec", lambda _: None)
    with pytest.raises(UsageError, match="'pettingzoo' extra"):
        game(TAG)


def test_a_picture_shows_the_first_world():
    with closing(game(kwargs={"render_mode": "rgb_array"}).open(0, 1)) as envs:
        envs.reset()
        luck, picture = step(envs)["fox"].obs["vector"][0, 2], envs.picture()
        assert picture.shape == (16, 24, 3) and picture[0, 0].tolist() == [40, int(255 * luck), 7]
    with closing(game().open(0, 1)) as envs, pytest.raises(UsageError, match="cannot render"):
        envs.reset()
        envs.picture()
