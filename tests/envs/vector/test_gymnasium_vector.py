"""``--env-backend vector``, beyond the conformance suite."""

import multiprocessing
import os
import signal
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from a2c_ppo_acktr.core.errors import EnvError, UsageError
from a2c_ppo_acktr.core.types import MAIN_GROUP
from tests.support import vector_envs
from tests.support.batches import VECTORS, open_batch, play, played, same_play
from tests.support.runs import ENVS, tiny_trainer

BATCH, COUNTING = f"{VECTORS}:batch", f"{VECTORS}:BatchedCounting-v0"
MODES = ["NextStep", "SameStep", "Disabled"]


def test_gymnasium_spends_a_step_on_each_reset_unless_we_reset_first():
    for forked, resets_first in [(False, False), (False, True), (True, True)]:
        with closing(vector_envs.batch(1, forked=forked)) as env:
            env.reset(seed=[0])
            while not env.step(np.array([1]))[2][0]:
                pass
            if resets_first:
                env.reset(options={"reset_mask": np.array([True])})
            observations, rewards, *_ = env.step(np.array([1]))
            assert (observations[0, 2], rewards[0]) == ((1, 2) if resets_first else (0, 0))


def test_gymnasium_cartpole_ignores_a_reset_mask():
    env = gymnasium.make_vec("CartPole-v1", 2)
    assert env.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
    before, _ = env.reset(seed=0)
    after, _ = env.reset(options={"reset_mask": np.array([True, False])})
    assert (before[1] != after[1]).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        (f"{ENVS}:nested", {}),
        (f"{ENVS}:vectors", {"masked": True}),
        (f"{ENVS}:pixels", {"shape": [3, 36, 40]}),
        (f"{VECTORS}:MaskMethod", {}),
        (f"{VECTORS}:MaskInfo", {}),
    ],
)
def test_packets_equal_the_pools(name, kwargs, mode):
    ours = played("vector", BATCH, 40, of=name.partition(":")[2], mode=mode, **kwargs)
    pools = played("gymnasium", name, 40, **kwargs)
    assert ours.spec == pools.spec and ours.truncated.any()
    assert same_play(ours, pools)


@pytest.mark.parametrize("name", ["Taxi-v4", "MiniGrid-Empty-5x5-v0", "BreakoutNoFrameskip-v4"])
def test_registered_ids_equal_the_pools(name):
    ours = played("vector", name, 110, slots=1)
    assert same_play(ours, played("gymnasium", name, 110, slots=1))
    assert (ours.terminated & ~ours.game_over).any() == ours.spec.atari


def test_fillers_leave_the_stored_live_transitions_as_the_pools():
    def transitions(**settings):
        with tiny_trainer(engine="torch", num_steps=60, frame_stack=2, **settings) as trainer:
            player = trainer.collector.players[MAIN_GROUP]
            storage = player.storage

            def act(step, columns):  # from the observation, since fillers shift the steps
                storage.actions[step, :, 0] = storage.obs["vector"][step, :, :3].sum(1) % 3
                return storage.actions[step].numpy()

            player.actor.act = act
            trainer.collector.reset()
            stats = trainer.collector.collect(60)
            assert stats.steps == storage.live[:-1].sum()
            rows, finals = storage.final_inputs()
            final_of = dict(zip(rows.tolist(), finals.obs["vector"].tolist(), strict=True))
            stacks = storage.inputs(storage.row_numbers.flatten()).obs["vector"]
            columns = [storage.actions, storage.rewards, storage.terminated, storage.first]
            return [
                [
                    [stacks[4 * step + slot].tolist(), final_of.get(4 * step + slot)]
                    + [column[step, slot].tolist() for column in columns]
                    for step in range(60)
                    if storage.live[step, slot]
                ]
                for slot in range(4)
            ]

    ours = transitions(env_backend="vector", env_name=BATCH, env_kwargs={"hidden": True})
    for live, pools in zip(ours, transitions(env_name=f"{ENVS}:Counting"), strict=True):
        assert 40 < len(live) < 60 and live == pools[: len(live)]


def test_a_filler_has_a_mask_that_allows_something():
    trace = played("vector", BATCH, 30, of="MaskMethod", hidden=True)
    steps = trace.obs["vector"][..., 2:3]
    assert np.array_equal(trace.action_mask, (np.arange(3) != steps % 3) | ~trace.live[..., None])


def test_dense_finals_and_termination_wins():
    trace = played("vector", f"{VECTORS}:Arrays", 3)
    assert trace.terminated[3].tolist() == [True, False, False]
    assert trace.truncated[3].tolist() == [False, True, True]
    assert trace.final_obs["vector"][3, 1:, 0].tolist() == [3, 3]
    assert not trace.obs["vector"][3, :, 0].any()


def test_wrappers_of_each_environment_and_of_the_batch():
    wrappers = {"wrapper": (f"{VECTORS}:Doubled", f"{VECTORS}:PlusOne")}
    for name in (COUNTING, "CartPole-v1"):
        trace = played("vector", name, 20, choose=lambda _: 0, settings=wrappers)
        steps = trace.length[1:] if name == COUNTING else 1
        assert np.array_equal(trace.reward[1:], (2 * steps + 1) * trace.live[:-1])


def test_async_workers_outlive_the_signals_that_stop_a_run():
    others = set(multiprocessing.active_children())
    with closing(open_batch("vector", COUNTING, 2, vectorization_mode="async")) as envs:
        before = play(envs, 10)
        workers = set(multiprocessing.active_children()) - others
        for worker, number in zip(workers, (signal.SIGINT, signal.SIGTERM), strict=True):
            os.kill(worker.pid, number)
        assert same_play(play(envs, 10), before)
    assert not any(worker.is_alive() for worker in workers)
    assert same_play(before, played("gymnasium", f"{ENVS}:Counting", 10, slots=2))


@pytest.mark.filterwarnings("ignore:.*ERROR")
@pytest.mark.parametrize(
    ("fault", "forked", "message"),
    [
        ("nan-obs", False, r"NaN or infinite observation: vector\[1\] is nan"),
        ("inf-obs", True, "NaN or infinite observation"),
        ("nan-reward", False, "NaN or infinite reward"),
        ("shape", False, r"shape \(1,\), but its space has shape \(3,\)"),
        ("raise", False, "the gearbox jammed"),
        ("raise", True, "the gearbox jammed"),
        ("exit", True, "exit code 7"),
        ("hang", False, "--env-timeout"),
        ("hang", True, "--env-timeout"),
    ],
)
def test_a_fault_names_its_slot(fault, forked, message):
    others = set(multiprocessing.active_children())
    options = {"settings": {"env_timeout": 1.0 if fault == "hang" else 60.0}, "slots": 4}
    with pytest.raises(EnvError, match=rf"(?s)^Environment 2 \(\S+third_is_faulty.*{message}"):
        played("vector", f"{VECTORS}:third_is_faulty", 5, fault=fault, forked=forked, **options)
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_a_wrong_shape_is_not_broadcast_by_async_workers():
    options = {"vectorization_mode": "async", "vector_kwargs": {"context": "fork"}}
    with pytest.raises(EnvError, match=r"^Environment \d .* shape \(1,\), but"):
        played("vector", f"{VECTORS}:BatchedFaulty-v0", 5, fault="shape", after=2, **options)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)^Environments 0 to 2 .*the gearbox jammed"),
        ("empty-mask", "^Environment 2 .* allows no value"),
        ("lost-mask", "^Environment 0 .* but none now"),
        ("outside", r"^Environment 2 .*observation\['die'\] = 6, which is outside"),
        ("shape", r"^Environment 0 .*shape \(2,\), but its space has shape \(1,\)"),
        ("short-batch", "^Environments 0 to 2 .* a batch of 2"),
        ("reward-shape", r"^Environments 0 to 2 .*rewards with shape \(3, 1\)"),
        ("no-final", "^Environments 0 to 2 .*final_obs"),
    ],
)
def test_bad_arrays(fault, message):
    with pytest.raises(EnvError, match=message):
        played("vector", f"{VECTORS}:Arrays", 3, fault=fault)


def test_a_slot_of_the_second_lane_keeps_its_number():
    with closing(open_batch("vector", f"{VECTORS}:Arrays", 4, 2, fault="outside")) as envs:
        envs.reset()
        with pytest.raises(EnvError, match=r"^Environment 3 "):
            for _ in range(2):
                envs.send(1, {MAIN_GROUP: np.zeros((2, 1), np.float32)})
                envs.recv(1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("CartPol-v1", {}, "Did you mean CartPole-v1"),
        (f"{VECTORS}:single", {}, "gave a Counting"),
        (f"{VECTORS}:always_four", {}, "asked for num_envs=1, but gave 4"),
        (BATCH, {"colour": "red"}, "cannot be built with the arguments"),
        (BATCH, {"num_envs": 3}, "sets num_envs itself"),
        (BATCH, {"settings": {"wrapper": (f"{VECTORS}:Doubled",)}}, "wraps one environment"),
        (COUNTING, {"vectorization_mode": "asink"}, "must be one of sync, async"),
        (COUNTING, {"vectorization_mode": "vector_entry_point"}, "it has none"),
        ("ALE/Pong-v5", {"vectorization_mode": "vector_entry_point"}, "use --env-backend ale"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(UsageError, match=message):
        open_batch("vector", name, **options)


@pytest.mark.parametrize(
    ("name", "kwargs", "lanes", "reason"),
    [
        ("Hopper-v5", {}, 1, "HopperEnv.data"),
        (BATCH, {}, 2, "saved in 1 lane"),
    ],
)
def test_what_cannot_be_restored_says_why(name, kwargs, lanes, reason):
    with closing(open_batch("vector", name, 2, **kwargs)) as envs:
        play(envs, 3)
        state = envs.state_dict()
    with closing(open_batch("vector", name, 2, lanes, **kwargs)) as envs:
        assert reason in envs.load_state_dict(state)
