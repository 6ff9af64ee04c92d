"""The player whose environments live on the device, against the one that reads host packets."""

import pytest
import torch

from a2c_ppo_acktr.core.types import MAIN_GROUP
from tests.envs.test_conformance import first_identity
from tests.support.batches import SEED, TENSORS
from tests.support.runs import ENVS, tiny_trainer
from tests.transport.test_device_path import Border

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
CASES = {
    "CartPole-v1": {},
    "Pendulum-v1": {"frame_stack": 2},
    "Acrobot-v1": {"recurrent_policy": True},
    f"{TENSORS}:Mixed": {"critic_keys": "secret", "frame_stack": 2},
}


def tensor_trainer(device, name, **settings):
    return tiny_trainer(device, env_backend="tensor", env_name=name, engine="torch", **settings)


def rollouts(trainer, count=2):
    """Return each rollout's harvest, records, truncated rows and final inputs."""
    storage, found = trainer.learners[MAIN_GROUP].player.storage, []
    trainer.collector.reset()
    for _ in range(count):
        stats = trainer.collector.collect(storage.steps)
        rows, finals = storage.final_inputs()
        found.append(
            (stats, storage.records.tolist(), rows.tolist(), finals.obs["vector"].tolist())
        )
        storage.after_update()
    return found


@pytest.mark.parametrize("device", DEVICES)
def test_rollouts_episodes_and_finals_are_those_of_the_pool(device):
    settings = {"seed": SEED, "frame_stack": 3, "num_lanes": 1}
    with tiny_trainer(device, env_name=f"{ENVS}:Counting", engine="torch", **settings) as trainer:
        expected = rollouts(trainer)
    kwargs = {"identities": [first_identity(slot) for slot in range(4)]}
    with tensor_trainer(device, f"{TENSORS}:Counting", env_kwargs=kwargs, **settings) as trainer:
        assert rollouts(trainer) == expected
    assert expected[1][0].steps == 64 and len(expected[1][0].episodes) > 10


def test_without_final_observations_the_step_before_stands_in(caplog):
    with tensor_trainer("cpu", f"{TENSORS}:Counting", env_kwargs={"finals": False}) as trainer:
        rollouts(trainer)
        trainer.collector.collect(16)
        storage = trainer.learners[MAIN_GROUP].player.storage
        rows, finals = storage.final_inputs()
        assert finals.obs["vector"].equal(storage.inputs(rows).obs["vector"])
    assert caplog.text.count('without info["final_obs"]') == 1


@pytest.mark.parametrize("name", CASES)
def test_steps_never_cross_the_border_and_a_rollout_waits_once(name):
    with tensor_trainer("meta", name, **CASES[name]) as trainer:
        learner = trainer.learners[MAIN_GROUP]
        with Border() as resetting:
            trainer.collector.reset()
        with Border() as collecting:
            trainer.collector.collect(16)
        with Border() as learning:
            for transform in learner.rewards:
                transform.apply()
            assert learner.algorithm.update(0.5)["value_loss"].is_meta
    crossings = [(each.uploads, each.downloads) for each in (resetting, collecting, learning)]
    assert crossings == [(0, 0), (0, 1), (0, 0)]


@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES)
def test_cuda_steps_never_synchronise(name):
    with tensor_trainer("cuda", name, cuda_graphs=False, **CASES[name]) as trainer:
        trainer.collector.reset()
        envs, player = trainer.collector.envs, trainer.learners[MAIN_GROUP].player
        columns = envs.lanes[0][MAIN_GROUP]
        torch.cuda.set_sync_debug_mode("error")
        try:
            for step in range(16):
                envs.send(0, {MAIN_GROUP: player.act(step, columns)})
                player.record(envs.recv(0)[MAIN_GROUP], step + 1, columns)
        finally:
            torch.cuda.set_sync_debug_mode("default")
