"""Logged infos, and ``get_attr``, ``set_attr`` and ``call``, on the backends of whole batches."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.plugins import Reference
from a2c_ppo_acktr.envs.calls import NoSuchAttribute
from a2c_ppo_acktr.envs.physics.tasks import Hopper
from a2c_ppo_acktr.envs.tensor import backend as tensor_backend
from a2c_ppo_acktr.runs.checkpoints import load_plain, serialise
from a2c_ppo_acktr.transport.device import DevicePacket
from tests.envs.tensor import envs as tensors
from tests.support import envs, vector_envs
from tests.support.batches import open_batch, play, same_play
from tests.support.runs import tiny_trainer
from tests.transport.test_device_path import Border

KEYS = ("total:sum", "mean:mean", "late:max", "words", "typo")


class Dialled:
    bonus = 0.0

    def raise_bonus(self, by):
        self.bonus += by
        return self.bonus


class Telling(Dialled, envs.Counting):
    def reset(self, **options):
        return super().reset(**options)[0], {"total": 1000, "is_success": 7}

    def step(self, action):
        seen, reward, *flags, _ = super().step(action)
        info = {"total": self.steps, "mean": self.steps, "is_success": self.steps > 2}
        info |= {"late": -self.steps} if self.steps > 1 else {}
        return seen, reward + self.bonus, *flags, info | {"words": "text"}


class TellingTensors(Dialled, tensors.Counting):
    def step(self, actions):
        steps = self.seen[:, 2] + 1
        seen, reward, *flags, info = super().step(actions)
        info |= {"total": steps.long(), "mean": steps[:, None], "is_success": steps > 2}
        return seen, reward + self.bonus, *flags, info | {"late": -steps, "words": "text"}


def vector(num_envs, mode="NextStep", hidden=False, forked=False):
    kind = gymnasium.vector.AsyncVectorEnv if forked else gymnasium.vector.SyncVectorEnv
    env = kind([Telling] * num_envs, autoreset_mode=mode, **{"context": "fork"} if forked else {})
    return vector_envs.Opaque(env) if hidden else env


VECTOR, TENSOR = f"{__name__}:vector", f"{__name__}:TellingTensors"


def episodes_of(backend, name, log_info, device="cpu", rollouts=3, **kwargs):
    settings = {"env_backend": backend, "env_name": name, "env_kwargs": kwargs, "engine": "torch"}
    with tiny_trainer(device, log_info=log_info, **settings) as trainer:
        trainer.collector.reset()
        found = []
        for _ in range(rollouts):
            found += trainer.collector.collect(16).episodes
            trainer.learners["agent"].player.storage.after_update()
    assert found
    return found


@pytest.mark.parametrize("kind", ["disabled", "fillers", "same-step", "tensor", "as-on-a-gpu"])
def test_each_episode_has_its_own_infos(kind, caplog, monkeypatch):
    kwargs = {"fillers": {"hidden": True}, "same-step": {"mode": "SameStep"}, "disabled": {}}
    if kind == "as-on-a-gpu":
        monkeypatch.setattr(tensor_backend, "DevicePacket", lambda *x: DevicePacket(*x[:3], True))
    where = ("vector", VECTOR) if kind in kwargs else ("tensor", TENSOR)
    for episode in episodes_of(*where, KEYS, **kwargs.get(kind, {})):
        n = episode.length
        late = {"late": -1} if kind not in kwargs else {"late": -2} if n > 1 else {}
        expected = {"total": n * (n + 1) / 2, "mean": (n + 1) / 2, "is_success": n > 2}
        assert episode.infos == expected | late
    assert caplog.text.count("info['words'] is not") == caplog.text.count("'typo'") == 1


@pytest.mark.parametrize(("backend", "name"), [("vector", VECTOR), ("tensor", TENSOR)])
def test_success_needs_no_flag(backend, name):
    assert all(e.infos == {"is_success": e.length > 2} for e in episodes_of(backend, name, ()))


def test_infos_add_no_wait_on_a_device():
    settings = {"env_backend": "tensor", "env_name": TENSOR, "engine": "torch"}
    with tiny_trainer("meta", log_info=KEYS, **settings) as trainer:
        trainer.collector.reset()
        with Border() as collecting:
            trainer.collector.collect(16)
    assert (collecting.uploads, collecting.downloads) == (0, 1)


@pytest.mark.parametrize(
    ("backend", "library", "name", "limit"),
    [
        ("envpool", "envpool", "Hopper-v4", {"max_episode_steps": 9}),
        ("mujoco-batch", "mujoco", "Hopper-v5", {"max_episode_steps": 9}),
    ],
)
def test_a_simulators_terms_are_from_before_its_reset(backend, library, name, limit):
    pytest.importorskip(library)
    for episode in episodes_of(backend, name, ("x_velocity:sum", "x_position"), **limit):
        # A hopper starts within 5 mm of the origin, and a step takes 8 ms.
        travelled = 0.008 * episode.infos["x_velocity"]
        assert episode.infos["x_position"] == pytest.approx(travelled, abs=0.005)
        assert travelled


def test_ale_gives_its_infos():
    pytest.importorskip("ale_py")
    name, limit = "BreakoutNoFrameskip-v4", {"max_num_frames_per_episode": 40}
    assert episodes_of("ale", name, ("lives",), rollouts=1, **limit)[0].infos == {"lives": 5}


@pytest.mark.parametrize(
    ("backend", "name", "kwargs"),
    [
        ("vector", VECTOR, {"lanes": 2}),
        ("vector", VECTOR, {"forked": True}),
        ("tensor", TENSOR, {}),
    ],
)
def test_calls_reach_every_environment(backend, name, kwargs):
    with closing(open_batch(backend, name, **kwargs)) as batch:
        before = play(batch, 3)
        batch.set_attr("bonus", 2.0)
        assert batch.call("raise_bonus", by=3) == batch.get_attr("bonus") == [5, 5, 5]
        with pytest.raises(NoSuchAttribute, match="'bonsu'"):
            batch.set_attr("bonsu", 1)
        assert np.array_equal(play(batch, 3).reward[1:], before.reward[1:] + 5)


@pytest.mark.parametrize(
    ("backend", "name", "attribute", "value"),
    [
        ("vector", VECTOR, "bonus", 2.0),
        ("vector", "CartPole-v1", "gravity", 30.0),
        ("tensor", TENSOR, "bonus", 2.0),
        ("mujoco-batch", "Hopper-v5", "healthy_z_range", (1.245, 2.0)),
    ],
)
def test_a_change_and_the_running_infos_outlast_a_resume(backend, name, attribute, value, tmp_path):
    def opened():
        return closing(open_batch(backend, name, settings={"log_info": KEYS}))

    with opened() as batch:
        unchanged = play(batch, 7)
        batch.set_attr(attribute, value)
        before = play(batch, 7)
        assert not same_play(before, unchanged)
        (tmp_path / "saved.pt").write_bytes(serialise(batch.state_dict()))
        unbroken = play(batch, 1, start=before.records[-1])
        infos = np.array(batch.packets[0].infos.tolist())
    with opened() as fresh:
        assert fresh.load_state_dict(load_plain(tmp_path / "saved.pt")) is None
        assert same_play(play(fresh, 1, start=before.records[-1]), unbroken)
        np.testing.assert_array_equal(fresh.packets[0].infos.tolist(), infos)
        assert fresh.why_inexact() is None and fresh.get_attr(attribute) == [value] * 3


def test_a_value_that_no_checkpoint_holds_is_reported():
    with (
        closing(open_batch("tensor", TENSOR)) as batch,
        closing(open_batch("tensor", TENSOR)) as new,
    ):
        batch.reset()
        batch.set_attr("bonus", torch.nn.Identity())
        assert new.load_state_dict(batch.state_dict()) is None
        assert "set_attr('bonus')" in new.why_inexact()


def test_what_a_simulator_was_built_from_cannot_be_set():
    make = Reference.to(lambda: Hopper(frame_skip=2))
    with closing(open_batch("mujoco-batch", make)) as batch:
        with pytest.raises(UsageError, match="cannot change"):
            batch.set_attr("frame_skip", 1)
        assert batch.get_attr("frame_skip") == [2] * 3


@pytest.mark.parametrize(
    ("backend", "library", "name"),
    [
        ("ale", "ale_py", "PongNoFrameskip-v4"),
        ("envpool", "envpool", "CartPole-v1"),
        ("magent", "magent2", "pursuit"),
    ],
)
def test_native_libraries_refuse_what_cannot_reach_them(backend, library, name):
    pytest.importorskip(library)
    with pytest.raises(UsageError, match="own tasks, by name"):
        open_batch(backend, Reference.to(Telling))
    with pytest.raises(UsageError, match="builds them all at once"):
        open_batch(backend, name, settings={"env_index_kwarg": "port"})
    with closing(open_batch(backend, name, 1)) as batch, pytest.raises(UsageError, match="reach"):
        batch.get_attr("gravity")
