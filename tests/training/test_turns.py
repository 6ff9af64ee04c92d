"""Games in turns: PettingZoo's AEC environments."""

import json
from collections import defaultdict

import pytest
import torch
from pettingzoo.test import api_test

from a2c_ppo_acktr import RunError, load_policy
from tests.support.games import GAMES, TIC_TAC_TOE, Cards
from tests.support.runs import tiny_run, tiny_trainer

CARDS = {"env_backend": "pettingzoo", "env_name": f"{GAMES}:Cards", "num_processes": 2}
FROZEN = {"normalize_obs": False, "normalize_reward": False, "warmup_steps": 0, "lr": 0}
SHARED = {"share_policy": ("ann+bob+cat",)}
# Worked out by hand, for gamma 1/2 and a value that is the number of moves made. By player and by
# the moves made before its own: the reward, the return, and the one-step return.
BY_HAND = {
    (0, 0): (3, 7.5, 5.5),  # 1, and a half from each of the four moves that ann waits
    (0, 5): (6, 9, 9),  # the time limit: 6 + V / 2
    (1, 1): (3, 5.5, 5),
    (1, 4): (5, 5, 5),  # bob is out
    (2, 2): (3, 7, 4.5),  # cat moves again at once
    (2, 3): (5, 8, 8),  # 4, two halves, and the time limit
}
FINISHED_AT = {(0, 0): 5, (0, 5): 6, (1, 1): 4, (1, 4): 5, (2, 2): 3, (2, 3): 6}


def learned_steps(rollouts, **settings):
    """Return what is learned from, by step as in ``BY_HAND``, and the rounds."""
    known = {"gamma": 0.5, "hidden_sizes": (), "step_info": ("moves",), "num_mini_batch": 1}
    found, rounds = defaultdict(list), []
    with tiny_trainer(**CARDS | FROZEN | known | settings) as trainer:
        for learner in trainer.learners.values():
            weight, bias = (each.detach() for each in learner.policy.critic.parameters())
            weight[:], bias[:] = torch.tensor([0, 1]), 0
        trainer.start()
        for _ in range(rollouts):
            stats = trainer.collect()
            for learner in trainer.learners.values():
                storage, algorithm = learner.player.storage, learner.algorithm
                algorithm.estimate_advantages()
                live = storage.live[:-1]
                own = algorithm.gae(storage.rewards, learner.policy.value)[1]
                assert own[live].equal(storage.returns[:-1][live])
                columns = storage.rewards, storage.returns[:-1], storage.infos["moves"]
                for seen, *numbers in zip(
                    *(each[live].tolist() for each in (storage.obs["vector"][:-1], *columns)),
                    strict=True,
                ):
                    found[tuple(seen)].append(tuple(numbers))
            rounds += trainer.learn(stats).rounds
        assert trainer.env_steps == 2 * rollouts * settings["num_steps"]
    return found, rounds


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_game_keeps_to_pettingzoos_rules():
    api_test(Cards())


def test_returns_are_those_worked_out_by_hand():
    found, rounds = learned_steps(1, num_steps=12, gae_lambda=1.0)
    assert found == {k: 4 * [(*each[:2], FINISHED_AT[k])] for k, each in BY_HAND.items()}
    # What bob and cat get before their first moves is in their scores, and in no step.
    assert [each.returns for each in rounds] == 4 * [{"ann": 9, "bob": 8.5, "cat": 9}]


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_step_that_spans_rollouts_is_learned_once(steps):
    found, _ = learned_steps(6, num_steps=steps, gae_lambda=0.0, num_lanes=2, **SHARED)
    assert found == {k: 2 * steps * [(*each[::2], FINISHED_AT[k])] for k, each in BY_HAND.items()}


@pytest.mark.parametrize("learn_slots", [6, 3])
def test_a_waiting_seat_keeps_its_memory_and_its_frames(learn_slots):
    settings = {"recurrent_policy": True, "recurrent_size": 8, "frame_stack": 2, "actor_gain": 3.0}
    settings |= {"num_steps": 4, "chunk_length": 2, "learn_slots": learn_slots}
    with tiny_trainer(**CARDS | FROZEN | SHARED | settings) as trainer:
        (learner,) = trainer.learners.values()
        storage, policy, second_moves = learner.player.storage, learner.policy, 0
        trainer.start()
        for _ in range(6):
            stats = trainer.collect()
            for batch in storage.minibatches(1, None, 2):
                live = batch.weights.bool()
                log_probs, _, values, *_ = policy.evaluate(batch.inputs, batch.actions)
                torch.testing.assert_close(log_probs[live], batch.log_probs[live])
                torch.testing.assert_close(values[live], batch.values[live])
            places = [(storage, True)]
            if learn_slots < 6:  # the other slots act from a storage of their own
                others = learner.player.everyone
                places += [(others.storage, ~others.actor.skipped)]
            for each, acts in places:
                inputs = each.inputs(each.row_numbers[each.live & ~each.first & acts])
                for stack, memory in zip(inputs.obs["vector"].tolist(), inputs.memory, strict=True):
                    assert stack in ([[0, 0], [0, 5]], [[1, 1], [1, 4]], [[2, 2], [2, 3]])
                    assert memory.any() or stack[0] == [0, 0]  # zeros leave no trace
                    second_moves += 1
            trainer.learn(stats)
        assert second_moves >= 12


def test_continuous_actions_reach_the_game_in_its_own_units():
    motley = {"env_name": f"{GAMES}:Motley", "scale_actions": True, "num_steps": 2}
    with tiny_trainer(**CARDS | FROZEN | motley) as trainer:
        trainer.start()
        trainer.collect()
        storage = trainer.learners["hen_1"].player.storage  # it acts from 0 to 1, and earns the sum
        expected = (0.5 + 0.5 * storage.actions[1]).clamp(0, 1).sum(1)
        assert storage.live[1].all() and storage.rewards[1].allclose(expected)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("stuck", "'bob', after move 4 of its round, .* allows no value"),
        ("stranger", "'dan', after move 4 of its round, set agent_selection"),
        ("bribe", "'dan', after move 4 of its round, gave a reward"),
        ("stays", "'bob', after move 5 of its round, kept a finished agent"),
    ],
)
def test_a_fault_names_the_world_the_agent_and_the_move(fault, message):
    with pytest.raises(RunError, match=rf"World 0 \(.*Cards\), for the agent {message}"):
        tiny_run("run", env_kwargs={"fault": fault}, **CARDS)


def test_a_board_game_is_evaluated_watched_and_played_from_either_seat(cli):
    from pettingzoo.classic.tictactoe.tictactoe import env

    tiny_run("run", **CARDS | {"env_name": TIC_TAC_TOE, "num_env_steps": 64})
    flags = ["--group", "player_2", "--against", "random", "--episodes", 8, "--json"]
    status, out, errors = cli("eval", "run", *flags)
    assert status == 0, errors
    first, second = (side["returns"] for side in json.loads(out)["groups"].values())
    assert any(first) and first == [-each for each in second]  # so no move was illegal
    assert cli("enjoy", "run", "--video", "game.gif", "--episodes", 1)[0] == 0
    game, policy = env(), load_policy("run", group="player_1")
    game.reset()
    for _ in range(4):
        seen = game.last()[0]
        game.step(move := policy(seen, seen["action_mask"]))
        assert seen["action_mask"][move]
