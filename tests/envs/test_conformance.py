"""What every ``EnvBatch`` must do. A new backend joins by adding a line to ``CASES``."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.pool.pool import EnvPool, WorkerLayout
from a2c_ppo_acktr.envs.single.factory import make_factory
from a2c_ppo_acktr.envs.single.probe import probe
from a2c_ppo_acktr.runs.checkpoints import load_plain, serialise
from tests.support.batches import SEED, TENSORS, VECTORS, open_batch, play, same_play

SLOTS = 7


class Case(NamedTuple):
    open: Callable
    kind: str = "counting"
    fillers: bool = False
    restores: bool = True
    steps: int = 40


def pool(workers, lanes, learner_steps=False):
    def open_pool():
        factory = make_factory(Config(env_name="tests.support.envs:Counting"))
        spec = probe(factory, SLOTS, 0)
        layout = WorkerLayout(workers, learner_steps)
        return EnvPool(factory, spec, seed=SEED, layout=layout, lanes=lanes)

    return Case(open_pool)


def vector(**options):
    opener = partial(open_batch, "vector", f"{VECTORS}:batch", SLOTS, **options)
    return Case(opener, fillers="hidden" in options, restores="forked" not in options)


def tensor(name):
    identities = [first_identity(slot) for slot in range(SLOTS)]
    opener = partial(open_batch, "tensor", f"{TENSORS}:{name}", SLOTS, identities=identities)
    return Case(opener, restores=name != "Unsaved")


def first_identity(slot):
    generator = np.random.default_rng(derive_seed(SEED, Stream.ENVIRONMENT, slot))
    return int(generator.integers(100_000))


def library(backend, name, **options):
    return Case(partial(open_batch, backend, name, **options), "other", restores=False, steps=80)


def atari(backend, name, **options):
    # A limit near the length of a random game of Breakout, so that games end in both ways.
    limit = {"max_num_frames_per_episode": 640} if backend == "ale" else {"max_episode_steps": 160}
    return library(backend, name, **limit | options)._replace(kind="atari", steps=330)


CASES = {
    "pool-0": pool(0, 1, learner_steps=True),
    "pool-0-two-lanes": pool(0, 2, learner_steps=True),
    "pool-1": pool(1, 1),
    "pool-1-and-learner-two-lanes": pool(1, 2, learner_steps=True),
    "pool-2-and-learner": pool(2, 1, learner_steps=True),
    "pool-3-two-lanes": pool(3, 2),
    "vector-next-step": vector(),
    "vector-next-step-fillers": vector(hidden=True),
    "vector-next-step-fillers-two-lanes": vector(hidden=True, lanes=2),
    "vector-same-step": vector(mode="SameStep"),
    "vector-disabled-two-lanes": vector(mode="Disabled", lanes=2),
    "vector-async-two-lanes": vector(forked=True, lanes=2),
    "vector-entry-point": library("vector", "CartPole-v1", max_episode_steps=18)._replace(
        fillers=True, restores=True
    ),
    "tensor": tensor("Counting"),
    "tensor-unsaved": tensor("Unsaved"),
    "tensor-built-in": library("tensor", "CartPole-v1", max_episode_steps=18)._replace(
        restores=True
    ),
    "ale-two-lanes": atari("ale", "ALE/Breakout-v5", lanes=2),
    "envpool-atari": atari("envpool", "BreakoutNoFrameskip-v4"),
    "envpool-two-lanes": library("envpool", "CartPole-v1", lanes=2, max_episode_steps=18),
    "envpool-mujoco": library("envpool", "Hopper-v4", max_episode_steps=18),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def envs(case):
    with closing(case.open()) as envs:
        yield envs


@pytest.fixture(scope="module")
def trace(case, envs):
    return play(envs, case.steps)


def zero_actions(envs, lane=0):
    slots = envs.lanes[lane][MAIN_GROUP]
    return np.zeros((slots.stop - slots.start, envs.groups[MAIN_GROUP].actions.width), np.float32)


def counting_reference(slot, actions, fillers):
    """Yield every row of one slot, from the rules of ``Counting`` alone."""
    identity, episode, step, score = first_identity(slot), 0, 0, 0
    opening = {"reward": 0, "terminated": False, "truncated": False, "game_over": False}
    opening |= {"first": True, "live": True, "score": 0, "length": 0}
    yield opening | {"obs": [identity, 0, 0, 0]}
    actions = iter(actions)
    for action in actions:
        step += 1
        score += step + action
        ended = step == 1 + (identity + episode) % 5
        row = opening | {"reward": step + action, "score": score, "length": step, "first": False}
        seen = [identity, episode, step, action]
        if not ended:
            yield row | {"obs": seen}
            continue
        row |= {"game_over": True}
        row |= {"truncated": True, "final_obs": seen} if episode % 2 else {"terminated": True}
        episode, step, score = episode + 1, 0, 0
        if not fillers:
            yield row | {"first": True, "obs": [identity, episode, 0, 0]}
            continue
        yield row | {"live": False}
        if next(actions, None) is not None:
            yield opening | {"obs": [identity, episode, 0, 0]}


def test_lanes_share_out_the_slots(envs):
    slots = range(envs.groups[MAIN_GROUP].slots)
    assert [slot for lane in envs.lanes for slot in slots[lane[MAIN_GROUP]]] == list(slots)


def test_rows_are_those_of_the_task(case, trace):
    if case.kind == "counting":
        found = vars(trace) | {"obs": trace.obs["vector"], "final_obs": trace.final_obs["vector"]}
        for slot in range(SLOTS):
            rows = list(counting_reference(slot, trace.actions[:, slot, 0].tolist(), case.fillers))
            assert len(rows) == case.steps + 1
            for step, row in enumerate(rows):
                assert {name: found[name][step, slot].tolist() for name in row} == row
    elif case.kind == "atari":
        assert trace.spec.atari
        assert [(part.shape, part.dtype) for part in trace.spec.parts] == [((84, 84, 1), "uint8")]
        for slot in range(trace.spec.slots):  # Breakout has five lives
            lives_lost = np.cumsum(trace.terminated[:, slot])
            ends = trace.game_over[:, slot].nonzero()[0]
            for end, lost in zip(ends, np.diff(lives_lost[ends], prepend=0), strict=True):
                assert lost == 5 if trace.length[end, slot] < 160 else lost <= 5
        assert trace.score.max() >= 1
    else:
        assert np.array_equal(trace.game_over, trace.terminated | trace.truncated)


def test_reset_opens_every_episode(trace):
    assert trace.first[0].all() and trace.live[0].all()
    for field in ("reward", "score", "length", "terminated", "truncated", "game_over"):
        assert not getattr(trace, field)[0].any(), field


def test_flags_agree(case, trace):
    ended = trace.terminated | trace.truncated
    assert (trace.terminated & trace.game_over).any() and trace.truncated.any()
    assert not (trace.terminated & trace.truncated).any()
    assert not (trace.game_over & ~ended).any()
    assert trace.game_over[trace.truncated].all()
    if case.fillers:
        assert np.array_equal(trace.live, ~ended)
        assert np.array_equal(trace.first[1:], ended[:-1])
        assert not trace.reward[1:][ended[:-1]].any() and not ended[1:][ended[:-1]].any()
    else:
        assert trace.live.all()
        assert np.array_equal(trace.first[1:], ended[1:])
    assert all(np.isfinite(part).all() for part in trace.obs.values())


def test_scores_are_whole_games_of_live_steps(trace):
    score, length = np.zeros((2, trace.spec.slots))
    for step in range(1, len(trace.live)):
        score += trace.reward[step]
        length += trace.live[step - 1]
        np.testing.assert_allclose(trace.score[step], score, rtol=1e-6)
        assert np.array_equal(trace.length[step], length)
        score[trace.game_over[step]] = length[trace.game_over[step]] = 0


def test_final_observation_belongs_to_the_old_episode(case, trace):
    ((name, seen),) = trace.obs.items()
    for step, slot in np.argwhere(trace.truncated[:-1]):
        final, opening = trace.final_obs[name][step, slot], seen[step + case.fillers, slot]
        assert final.any() and not np.array_equal(final, opening)
        if case.kind == "atari":  # the lives and the bricks are as they were a step before
            assert (final != seen[step - 1, slot]).sum() < (final != opening).sum()


def test_reset_repeats_and_slots_differ(case, envs, trace):
    again = play(envs, 40)
    assert np.array_equal(again.records, trace.records[:41])
    if case.kind != "atari":
        assert len({row.tobytes() for row in trace.records[0]}) == trace.spec.slots


def test_state_is_restored_exactly_or_not_claimed(case, envs, tmp_path):
    before = play(envs, 13)
    (tmp_path / "saved.pt").write_bytes(serialise(envs.state_dict()))
    state = load_plain(tmp_path / "saved.pt")
    unbroken = play(envs, 25, start=before.records[-1])
    with closing(case.open()) as fresh:
        actions = {MAIN_GROUP: zero_actions(fresh)}
        with pytest.raises(RuntimeError, match="must be reset"):
            fresh.send(0, actions)
        reason = fresh.load_state_dict(state)
        if case.restores:
            assert reason is None
            assert same_play(play(fresh, 25, start=before.records[-1]), unbroken)
        else:
            assert isinstance(reason, str) and reason
            assert same_play(play(fresh, 13), before)
        fresh.send(0, actions)  # closing must cope with a step in flight
    fresh.close()
    for call in (fresh.reset, fresh.state_dict, lambda: fresh.send(0, actions)):
        with pytest.raises(RuntimeError, match="closed"):
            call()
    with pytest.raises(RuntimeError, match="closed"):
        fresh.recv(0)


def test_calls_out_of_order_are_refused(envs):
    envs.reset()
    rows = zero_actions(envs)
    with pytest.raises(RuntimeError, match="Call send before recv"):
        envs.recv(0)
    with pytest.raises(ValueError, match="no lane 2"):
        envs.send(2, {MAIN_GROUP: rows})
    with pytest.raises(ValueError, match="shape"):
        envs.send(0, {MAIN_GROUP: rows[1:]})
    with pytest.raises(TypeError, match="float32"):
        envs.send(0, {MAIN_GROUP: rows.astype(np.int64)})
    with pytest.raises(ValueError, match="group"):
        envs.send(0, {"ghost": rows})
    envs.send(0, {MAIN_GROUP: rows})
    with pytest.raises(RuntimeError, match="already stepping"):
        envs.send(0, {MAIN_GROUP: rows})
    for call in (envs.reset, envs.state_dict):
        with pytest.raises(RuntimeError, match="Call recv before"):
            call()
    assert envs.recv(0)[MAIN_GROUP].length.tolist() == [1] * len(rows)
