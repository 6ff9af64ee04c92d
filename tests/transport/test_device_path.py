"""The GPU path: traced on the ``meta`` device everywhere, and run where there is a GPU."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from a2c_ppo_acktr import resume
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.transport.device import DeviceLink
from tests.support.demonstrations import GAIL, padded
from tests.support.runs import ENVS, tiny_run, tiny_trainer

aten = torch.ops.aten
CASES = {
    "ppo": {
        "env_name": f"{ENVS}:Faulty",
        "recompute_advantages": True,
        "advantage_norm": "minibatch",
    },
    "a2c": {"env_name": f"{ENVS}:Counting", "algo": "a2c", "clip_rewards": True},
    "acktr": {"env_name": f"{ENVS}:pixels", "algo": "acktr"},
    "pixels": {"env_name": f"{ENVS}:pixels", "recurrent_policy": True, "recurrent_size": 8},
    "nested": {"env_name": f"{ENVS}:nested", "critic_keys": "secret", "frame_stack": 2},
}


class Border(TorchDispatchMode):
    """Counts copies between host and device, and refuses any other mixing of the two.

    Reading a meta tensor's value, which on a GPU would be a sync, raises by itself.
    """

    uploads = downloads = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if operator is aten.copy_.default and args[0].is_cpu and args[1].is_meta:
            self.downloads += 1
            return args[0]  # a meta tensor has no values, so the environments get zeros
        result = operator(*args, **kwargs)
        if (
            any(each.is_cpu for each in tensors)
            and isinstance(result, torch.Tensor)
            and result.is_meta
        ):
            assert operator in (aten.copy_.default, aten._to_copy.default), operator
            self.uploads += 1
        return result


def test_the_border_catches_a_stray_tensor_and_a_sync():
    with Border(), pytest.raises(AssertionError):
        torch.ones(2, device="meta")[torch.tensor([0])]
    with Border(), pytest.raises(RuntimeError):
        torch.ones(1, device="meta").item()


@pytest.mark.parametrize("case", CASES)
def test_a_step_is_one_upload_and_one_download_a_lane_and_an_update_never_syncs(case):
    with tiny_trainer("meta", engine="torch", num_lanes=2, num_steps=10, **CASES[case]) as trainer:
        learner = trainer.learners[MAIN_GROUP]
        with Border():
            trainer.collector.reset()
        with Border() as collecting:
            trainer.collector.collect(10)
        assert (collecting.uploads, collecting.downloads) == (2 * 10, 2 * 10)
        with Border() as learning:
            for transform in learner.rewards:
                transform.apply()
            metrics = learner.algorithm.update(0.5)
            learner.player.actor.refresh_statistics()
            learner.player.storage.after_update()
        valuations = 2 if trainer.config.recompute_advantages else 1
        # The truncated rows and their final observations go up together.
        assert (learning.uploads, learning.downloads) == (2 * valuations, 0)
        assert metrics["value_loss"].is_meta


def test_imitation_never_leaves_the_device():
    torch.save(padded(), "demos.pt")
    with (
        tiny_trainer("meta", engine="torch", gail_replay=200, **GAIL) as trainer,
        Border() as border,
    ):
        assert trainer.learners[MAIN_GROUP].rewards[0].apply()["imitation_reward"].is_meta
    assert (border.uploads, border.downloads) == (0, 0)


def test_the_staging_copy_carries_the_same_rollout():
    def rollout(staged):
        with tiny_trainer(engine="torch", num_lanes=2) as trainer:
            player = trainer.learners[MAIN_GROUP].player
            if staged:
                player.link = DeviceLink(player.storage.records)
                act = player.act
                player.act = lambda *where: player.link.download(torch.as_tensor(act(*where)))
            trainer.start()
            trainer.collector.collect(16)
            return player.storage.records

    assert rollout(True).equal(rollout(False))


@pytest.mark.cuda
@pytest.mark.parametrize("registered", [True, False])
def test_cuda_stores_what_the_workers_wrote_through_pinned_memory(registered, monkeypatch):
    if not registered:
        monkeypatch.setattr(DeviceLink, "_register", lambda *_: False)
    with tiny_trainer(
        "cuda", engine="torch", num_lanes=2, num_workers=2, **CASES["a2c"]
    ) as trainer:
        trainer.collector.reset()
        trainer.collector.collect(16)
        player = trainer.learners[MAIN_GROUP].player
        for shared, staging in player.link._sources.values():
            assert (shared if staging is None else staging).is_pinned()
        assert (player.link.uploads, player.link.downloads) == (2 * 17, 2 * 16)
        storage = player.storage
        expected = storage.obs["vector"][:-1, :, 2] + 1 + storage.actions[..., 0]
        assert storage.rewards.equal(expected)


@pytest.mark.cuda
@pytest.mark.parametrize("case", sorted(CASES.keys() - {"acktr"}))  # that one draws noise to learn
def test_cuda_computes_what_the_cpu_does(case):
    outcomes = []
    for device in ("cpu", "cuda"):
        with tiny_trainer(
            device, engine="torch", num_mini_batch=1, ppo_epoch=1, **CASES[case]
        ) as trainer:
            learner = trainer.learners[MAIN_GROUP]
            learner.player.noise = None  # the two devices draw different numbers
            noise = learner.player.storage.noise
            noise.copy_(torch.tensor(np.random.default_rng(0).normal(size=noise.shape)))
            trainer.start()
            trainer.collector.collect(16)
            outcomes.append(learner.update(0.0))
    assert outcomes[1] == pytest.approx(outcomes[0], rel=1e-2, abs=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("case", [CASES["pixels"], CASES["acktr"], GAIL | {"gail_bc_epochs": 1}])
def test_cuda_gives_the_same_bits_for_any_worker_count_and_after_a_resume(tmp_path, case):
    torch.save(padded(), "demos.pt")
    settings = {"device": "cuda", "cuda_deterministic": True, "save_interval": 2, **case}
    expected = tiny_run("whole", **settings).weights_sha256
    assert tiny_run("cut", num_workers=3, **settings).weights_sha256 == expected
    (tmp_path / "cut/checkpoints/update-000000000004.pt").unlink()
    assert resume("cut").weights_sha256 == expected
