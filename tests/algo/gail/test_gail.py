import json
import math
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer

from a2c_ppo_acktr import UsageError, load_policy, resume
from a2c_ppo_acktr.algo.gail.demonstrations import load_demonstrations
from a2c_ppo_acktr.algo.gail.formats import minari_episodes
from a2c_ppo_acktr.algo.gail.reward import LengthBalance, imitation_reward
from a2c_ppo_acktr.core.types import MAIN_GROUP, Trajectory
from a2c_ppo_acktr.envs.backends import make_envs
from tests.support.demonstrations import GAIL, padded
from tests.support.envs import Counting, nested
from tests.support.runs import (
    ENVS,
    episodes,
    progress,
    tiny_config,
    tiny_flags,
    tiny_run,
    tiny_trainer,
)


def loaded(**settings):
    config = tiny_config(**GAIL | settings)
    return load_demonstrations(config, make_envs(config).spec)


def record(cli, **settings):
    tiny_run("expert", num_env_steps=64, **settings)
    status, out, error = cli("record", "expert", "--episodes", "3", "--out", "demos.pt", "--json")
    assert status == 0, error
    return json.loads(out)


def test_both_rewards_are_exact_and_stay_finite():
    logits = torch.tensor([-200.0, math.log(3), 200])  # in the middle, D is 3/4
    assert imitation_reward(logits, "logit").tolist() == pytest.approx(
        [-200, math.log(0.75 / 0.25), 200]
    )
    assert imitation_reward(logits, "positive").tolist() == pytest.approx([0, -math.log(0.25), 200])


@pytest.mark.parametrize(("length", "sign"), [(10, 1), (50, 0), (200, -1)])
def test_living_pays_only_while_episodes_are_shorter_than_the_experts(length, sign):
    steps = torch.arange(200)
    expert = Trajectory({}, steps % 50 == 0, torch.zeros(200, 1), torch.zeros(200))
    logits, ended = -5 - steps[:, None] / 100, steps[:, None] % length == length - 1
    rewards = LengthBalance([expert], torch.device("cpu")).shifted(logits, ended, logits < 0)
    assert rewards.mean().round(decimals=4).sign() == sign
    torch.testing.assert_close(rewards - rewards.mean(), logits - logits.mean())


class Bribe(gymnasium.RewardWrapper):
    def reward(self, reward):
        return float(self.unwrapped.state[0]) * 100


def test_the_environments_reward_is_logged_and_never_learned_from():
    torch.save(padded(), "demos.pt")
    plain, bribed = (
        tiny_run("plain", **GAIL),
        tiny_run("bribed", wrapper=f"{__name__}:Bribe", **GAIL),
    )
    assert plain.weights_sha256 == bribed.weights_sha256 and plain.mean_return != bribed.mean_return
    assert all(score == length for score, length in episodes("plain"))
    row = progress("plain")[-1]
    assert float(row["discriminator_accuracy"]) > 0.5 and float(row["imitation_reward"]) != 1


@pytest.mark.parametrize("algo", ["ppo", "a2c", "acktr"])
@pytest.mark.parametrize("target", [-0.4, 0.4])
def test_the_policy_copies_whichever_behaviour_it_is_shown(algo, target):
    torch.save(padded((50, 50), 3, torch.full((2, 50, 2), target)), "demos.pt")
    settings = {
        "env_name": f"{ENVS}:Faulty",
        "gail_reward": "positive",
        "gamma": 0,
        "log_std_init": -1,
    }
    settings |= {"gail_epoch": 1, "gail_subsample": 1, "gail_warmup_epoch": 10}
    tiny_run(
        "run",
        algo=algo,
        num_env_steps=64 * 60,
        use_linear_lr_decay=True,
        actor_gain=0.01,
        advantage_norm="rollout",
        **GAIL | settings,
    )
    assert load_policy("run")(np.zeros(3)) == pytest.approx([target] * 2, abs=0.2)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("Faulty", {"gail_replay": 100, "gail_bc_epochs": 1}),
        ("Faulty", {"algo": "acktr", "kfac_interval": 3, "gail_input": "next-state"}),
        ("nested", {"algo": "a2c", "critic_keys": "secret", "frame_stack": 2}),
        (
            "pixels",
            {"recurrent_policy": True, "recurrent_size": 8, "gail_bc_epochs": 1, "gail_replay": 90},
        ),
    ],
    ids=str,
)
def test_it_works_with_everything_and_resumes_exactly(cli, task, settings):
    settings = settings | {"env_name": f"{ENVS}:{task}"}
    record(cli, env_name=settings["env_name"], critic_keys=settings.get("critic_keys", ()))
    whole = tiny_run("run", save_interval=2, gail_batch_size=8, **GAIL | settings)
    Path("run/checkpoints/update-000000000004.pt").unlink()
    assert resume("run", num_workers=1).weights_sha256 == whole.weights_sha256


def test_a_run_is_not_resumed_on_other_demonstrations():
    torch.save(padded(), "demos.pt")
    tiny_run("run", **GAIL)
    torch.save(padded((6, 5)), "demos.pt")
    with pytest.raises(UsageError, match="demonstrations have changed"):
        resume("run", num_env_steps=512)


@pytest.mark.parametrize("settings", [{}, {"recurrent_policy": True}], ids=str)
def test_behaviour_cloning_alone_learns_the_demonstrated_choice(settings):
    data = padded((100, 100))
    data["actions"] = (data["states"][..., 1:2] > 0).float()
    torch.save(data, "demos.pt")
    tiny_run(
        "run", lr=0, num_env_steps=64, gail_bc_epochs=60, gail_batch_size=64, **GAIL, **settings
    )
    policy = load_policy("run")
    assert [policy(np.array([0, x, 0, 0])) for x in (-1, 1, 2, -2)] == [0, 1, 1, 0]


@pytest.mark.parametrize("backend", ["gymnasium", "vector"])
def test_record_keeps_whole_episodes_in_order(cli, backend):
    settings = {"env_name": f"{ENVS}:Counting"}
    if backend == "vector":  # natively vectorised, so it has filler rows
        settings = {"env_backend": "vector", "env_name": "CartPole-v1"}
    tiny_run("expert", num_env_steps=64, **settings)
    scores = json.loads(
        cli("record", "expert", "--episodes", "20", "--out", "demos.pt", "--json")[1]
    )
    found = loaded(gail_trajectories=99, **settings)
    assert [each.rewards.sum() for each in found] == scores["returns"] and len(found) == 20
    for each in found:
        assert each.first.nonzero().tolist() == [[0]]
        if backend == "gymnasium":
            identity, episode, steps, last_actions = each.frames["vector"].long().T
            assert steps.tolist() == list(range(Counting.length(identity[0], episode[0])))
            assert last_actions[1:].equal(each.actions[:-1, 0].long())


def write_hdf5(data, path):
    with h5py.File(path, "w") as file:
        for name, tensor in zip(
            ("obs_B_T_Do", "a_B_T_Da", "r_B_T", "len_B"), data.values(), strict=True
        ):
            file[name] = tensor.numpy()


@pytest.mark.parametrize("form", ["pt", "old pt", "h5"])
def test_upstreams_forms_are_found_and_read(form):
    data = padded((6, 0, 4))
    Path("gail_experts").mkdir()
    if form == "h5":
        write_hdf5(data, "gail_experts/trajs_cartpole.h5")
    else:
        torch.save(
            data, "gail_experts/trajs_cartpole.pt", _use_new_zipfile_serialization=form == "pt"
        )
    first, second = loaded(gail_experts=None)
    assert first.frames["vector"].equal(data["states"][0])
    assert second.actions.equal(data["actions"][2, :4])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "source", ["minari:test/nested-v0", "test/nested-v0", "test/nested-v0/data"]
)
def test_a_minari_dataset_is_read_by_id_or_by_folder(tmp_path, monkeypatch, source):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = nested()
    batches = [
        gymnasium.vector.utils.batch_space(s, n)
        for s, n in ((env.observation_space, 4), (env.action_space, 3))
    ]
    for batch in batches:
        batch.seed(0)
    observations, actions = (batch.sample() for batch in batches)
    flags = {"terminations": [False, False, True], "truncations": [False] * 3}
    buffer = EpisodeBuffer(observations=observations, actions=actions, rewards=[1.0, 2, 3], **flags)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("test/nested-v0", [buffer], **spaces)

    (episode,) = loaded(env_name=f"{ENVS}:nested", gail_experts=source)
    each = gymnasium.vector.utils.iterate(batches[0], observations)
    expected = [gymnasium.spaces.flatten(env.observation_space, one) for one in each][:3]
    np.testing.assert_allclose(episode.frames["vector"], expected, rtol=1e-6)
    np.testing.assert_array_equal(episode.actions[:, :2], actions["gear"][:, 0] - [1, -1])
    np.testing.assert_array_equal(episode.actions[:, 4:6], actions["force"][:, 0])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("jpeg", [True, False])
def test_minari_s_lossy_images_get_a_notice(tmp_path, monkeypatch, caplog, jpeg):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    frames = np.random.default_rng(0).integers(256, size=(3, 36, 36, 3), dtype=np.uint8)
    flags = {"terminations": [False, True], "truncations": [False] * 2}
    minari.create_dataset_from_buffers(
        "test/pixels-v0",
        [EpisodeBuffer(observations=frames, actions=[0, 1], rewards=[1.0, 2], **flags)],
        observation_space=gymnasium.spaces.Box(0, 255, frames.shape[1:], np.uint8),
        action_space=gymnasium.spaces.Discrete(2),
        jpeg_encoding=jpeg,
    )
    (episode,) = minari_episodes("test/pixels-v0")
    assert ("JPEG" in caplog.text) == jpeg == (episode.observations != frames).any()


def with_nan():
    data = padded()
    data["states"][1, 2, 0] = torch.inf
    return data


@pytest.mark.parametrize(
    ("data", "phrases"),
    [
        (None, ["there is no demos.pt", "a2c-ppo record"]),
        (padded(()), ["empty", "(4,)"]),
        (padded((0, 0)), ["empty", "(4,)"]),
        (with_nan(), ["Episode 1", "(4, 4)", "step 2"]),
        (padded(width=11), ["(11,)", "(4,)"]),
        (padded(actions=torch.zeros(2, 6, 3)), ["actions (3,)", "Discrete(2)"]),
        (padded(actions=torch.full((2, 6), 0.5)), ["out of range", "Discrete(2)"]),
        (padded() | {"lengths": torch.tensor([6, 9])}, ["states has shape (2, 6, 4)", "[6, 9]"]),
        ({"obs": torch.zeros(1)}, ["holds ['obs']", "states"]),
        (padded() | {"states": [torch.zeros(6, 4), torch.zeros(4, 4)]}, ["padded tensors"]),
        (padded() | {"states": np.zeros((2, 6, 4))}, ["padded tensors"]),
        (b"not a tensor file", ["demos.pt"]),
        (b"\x89HDF cut", ["not a whole HDF5 file"]),
    ],
)
def test_bad_demonstrations_are_refused_before_any_work(cli, data, phrases):
    if isinstance(data, bytes):
        Path("demos.pt").write_bytes(data)
    elif data is not None:
        torch.save(data, "demos.pt")
    status, _, error = cli("train", *tiny_flags(log_dir="run", **GAIL))
    assert status == 2 and [phrase for phrase in phrases if phrase not in error] == []
    assert not Path("run").exists()


def test_a_recording_of_another_environment_shows_both_spaces(cli):
    record(cli, env_name=f"{ENVS}:Faulty")
    with pytest.raises(UsageError, match=r"(?s)\(3,\).*\(4,\)"):
        loaded()


def test_a_recording_of_another_task_with_the_same_shapes_is_refused(cli):
    record(cli, env_name="Walker2d-v5")
    with pytest.raises(UsageError, match="demonstrations: Walker2d-v5"):
        loaded(env_name="HalfCheetah-v5")
    assert len(loaded(env_name="Walker2d-v4")) == 3
    data = torch.load("demos.pt")
    data["episodes"][1]["actions"] = data["episodes"][1]["actions"][1:]
    torch.save(data, "demos.pt")
    with pytest.raises(UsageError, match="steps in arrays of"):
        loaded(env_name="Walker2d-v5")


def test_a_minari_dataset_never_gets_to_build_its_environment():
    Path("set/data").mkdir(parents=True)
    Path("set/data/metadata.json").write_text('{"env_spec": "{}", "data_format": "hdf5"}')
    with pytest.raises(UsageError, match="lacks its spaces"):
        loaded(gail_experts="set")


def test_an_episode_ends_in_zeros_where_a_filler_follows_it():
    torch.save(padded(), "demos.pt")
    with tiny_trainer(env_backend="vector", num_steps=64, **GAIL) as trainer:
        trainer.start()
        trainer.collector.collect(64)
        learner = trainer.learners[MAIN_GROUP]
        learner.rewards[0].apply()
        storage = learner.player.storage
        following = learner.rewards[0]._played.next_stacks(
            storage.row_numbers[:-1][storage.terminated]
        )
        assert not storage.live.all() and not following["vector"].any()


def test_one_short_episode_and_a_rollout_smaller_than_the_batch_simply_work(caplog):
    torch.save(padded((1,)), "demos.pt")
    sizes = {"num_processes": 1, "num_steps": 1, "num_env_steps": 3, "gail_subsample": 20}
    assert tiny_run("run", algo="a2c", **GAIL | sizes).status == "finished"
    assert "only 1 episode" in caplog.text
