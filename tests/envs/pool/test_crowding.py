"""What the pool does when other work wants its cores. None of it may change a bit."""

from contextlib import closing
from time import monotonic

import pytest

from a2c_ppo_acktr.envs.pool.layout import WorkerLayout
from a2c_ppo_acktr.transport import signals
from a2c_ppo_acktr.transport.signals import Crowding, Signal
from tests.support.batches import play, same_play
from tests.support.continuations import source_of


def test_slow_yields_stop_the_spinning_for_ever_longer_and_rare_ones_do_not():
    crowding, pauses = Crowding(bytearray(Crowding.BYTES)), []
    for second in range(1, 100):
        crowding.note_loss(0.5, second)
    assert crowding.cells[0] == 0
    now = 100.0
    while len(pauses) < 5:
        crowding.note_loss(3e-3, now := now + 3e-3)
        if crowding.cells[0] > now:
            pauses.append(crowding.cells[1])
            now = crowding.cells[0]
    assert pauses == [0.25, 1, 4, 8, 8]
    for _ in range(9):
        crowding.note_loss(3e-3, now := now + (3e-3 if _ else 60))
    assert crowding.cells[1] == 0.25


def test_nobody_yields_during_a_pause(monkeypatch):
    crowding, signal, yields = Crowding(bytearray(Crowding.BYTES)), Signal(), []
    monkeypatch.setattr("os.sched_yield", lambda: yields.append(signal.post()))
    assert signal.wait(crowding, 0) and len(yields) == 1
    crowding.cells[0] = monotonic() + 60
    assert not signal.wait(crowding, 0) and len(yields) == 1


@pytest.mark.parametrize(("name", "moves"), [("CartPole-v1", True), ("Hopper-v5", False)])
def test_simple_environments_move_to_the_learner_and_back(name, moves, monkeypatch):
    monkeypatch.setattr(WorkerLayout, "automatic", lambda *_: WorkerLayout(1, True))
    alone, shared = (source_of(name, num_processes=4, num_workers=n) for n in (0, None))
    with closing(alone.open(1, 1)) as reference, closing(shared.open(1, 2)) as pool:
        start = None
        for pause in (0, 2, 2, 0):
            monkeypatch.setattr(pool._crowding, "pause", lambda pause=pause: pause)
            expected = play(reference, 70, start)
            assert same_play(play(pool, 70, start), expected)
            assert pool._workers_rest == bool(pause and moves)
            assert pool.state_dict()["slots"] == reference.state_dict()["slots"]
            for envs in (pool, reference):
                envs.set_attr("_max_episode_steps", 15 + pause)
            start = expected.records[-1]


def test_pipes_serve_where_a_semaphore_has_no_time_out(monkeypatch):
    monkeypatch.setattr(signals, "_HAS_TIMED_SEMAPHORES", False)
    signal = Signal()
    signal.post(), signal.post()
    assert [signal.wait(None, 0.01) for _ in range(3)] == [True, True, False]
    alone, shared = (source_of("CartPole-v1", num_workers=n) for n in (0, 1))
    with closing(alone.open(1, 1)) as reference, closing(shared.open(1, 1)) as pool:
        assert same_play(play(pool, 30), play(reference, 30))
