"""Models that the real Stable-Baselines3 trains and saves."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

from a2c_ppo_acktr import load_policy
from a2c_ppo_acktr.core.types import PolicyInput
from a2c_ppo_acktr.runs.policies import read_policies, read_policy, rebuild_policy
from tests.compat.sb3_models import TASK, edit_zip, serialised, task
from tests.support.runs import read_json, tiny_flags

STATISTICS = ("--vec-normalize", "stats.pkl")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:stable_baselines3")


def trained(sees="vector", does="choice", algo=PPO, layers=(), model=None, **policy_kwargs):
    """``layers`` wrap the environment, innermost first. Returns the model, and the raw one."""
    raw = envs = DummyVecEnv([lambda: task(sees, does)])
    for wrap in layers:
        envs = wrap(envs)
    kind = "MultiInputPolicy" if sees in ("keys", "cameras", "mixed") else "MlpPolicy"
    options = {"policy": kind, "n_steps": 8, "learning_rate": 1e-4, "seed": 1} | (model or {})
    options |= {"batch_size": 8, "n_epochs": 1} if algo is PPO else {}
    agent = algo(env=envs, policy_kwargs=policy_kwargs, device="cpu", **options).learn(16)
    with torch.no_grad():  # or it would take one action everywhere, and explore evenly
        agent.policy.action_net.weight *= 30
        if hasattr(agent.policy, "log_std"):
            agent.policy.log_std += torch.randn_like(agent.policy.log_std) / 2
    agent.save("model.zip")
    if normaliser := agent.get_vec_normalize_env():
        normaliser.training = False
        normaliser.save("stats.pkl")
    return agent, raw


@pytest.fixture
def bring(cli):
    def run(*flags, file="model.zip", **spaces):
        place = ("--env-name", TASK, "--env-kwargs", json.dumps(spaces), "--log-dir", "run")
        return cli("import", file, *place, *flags)

    return run


@torch.no_grad()
def require_same_play(agent, raw, reshape=lambda observation: observation):
    """Through every wrapper of theirs, against our policy on the raw observations."""
    ours, envs = load_policy("run"), agent.get_env()
    seen, values = envs.reset(), set()
    for _ in range(12):
        given = raw._obs_from_buf()
        given = {k: v[0] for k, v in given.items()} if isinstance(given, dict) else given[0]
        actions, given = agent.predict(seen, deterministic=True)[0], reshape(given)
        theirs = agent.policy.obs_to_tensor(seen)[0]
        value, log_prob, _ = agent.policy.evaluate_actions(theirs, torch.tensor(actions))
        assert ours.value(given) == pytest.approx(value.item(), abs=1e-5)
        if not agent.policy.squash_output:
            inputs = ours._critic_inputs([given])
            found = ours.module.evaluate(inputs, torch.tensor(actions).float().reshape(1, -1))
            np.testing.assert_allclose(found.log_probs, log_prob, atol=1e-4, rtol=1e-4)
        np.testing.assert_allclose(ours(given), actions[0], atol=1e-5, rtol=0)
        values.add(value.item())
        seen, _, done, _ = envs.step(actions)
        if done[0]:
            ours.reset()
    assert len(values) > 2


def stack(frames):
    return lambda envs: VecFrameStack(envs, frames)


def normalise(**options):
    return lambda envs: VecNormalize(envs, **options)


CNN, SDE = {"policy": "CnnPolicy"}, {"use_sde": True, "sde_sample_freq": 4}
KINDS = {
    "mlp": {},
    "a2c": {"algo": A2C, "does": "forces", "layers": [normalise()]},
    "uneven": {"does": "choices", "net_arch": {"pi": [7], "vf": [9, 5]}, "activation_fn": nn.ELU},
    "linear critic": {"does": "switches", "net_arch": {"pi": [7]}, "activation_fn": nn.SiLU},
    "linear": {"sees": "state", "net_arch": [], "share_features_extractor": False},
    "gelu": {"activation_fn": nn.GELU, "layers": [normalise(clip_obs=0.5, epsilon=0.1)]},
    "leaky": {"activation_fn": nn.LeakyReLU, "layers": [normalise(), stack(3)]},
    "rewards only": {"sees": "matrix", "layers": [normalise(norm_obs=False), stack(2)]},
    "gsde": {"does": "forces", "model": SDE, "activation_fn": nn.ReLU, "layers": [normalise()]},
    "gsde, one column": {"does": "forces", "model": SDE, "full_std": False, "use_expln": True},
    "gsde, squashed": {"does": "forces", "model": SDE, "squash_output": True},
    "gsde, linear": {
        "sees": "grid",
        "does": "forces",
        "model": SDE,
        "net_arch": {"vf": [4]},
        "layers": [stack(2)],
    },
    "flat grid": {"sees": "grid", "layers": [stack(2)]},
    "flat cells": {"sees": "cells", "layers": [stack(2)]},
    "cnn": {"sees": "screen", "model": CNN, "layers": [stack(2)]},
    "cnn, channels first": {
        "sees": "planes",
        "model": CNN,
        "layers": [stack(3)],
        "net_arch": [6],
        "features_extractor_kwargs": {"features_dim": 24},
    },
    "cnn, floats": {"sees": "depth", "model": CNN, "normalize_images": False},
    "dict": {"sees": "keys", "layers": [normalise(norm_obs_keys=["arm"])]},
    "dict of cameras": {
        "sees": "cameras",
        "does": "forces",
        "layers": [normalise(norm_obs_keys=["joints"]), stack(2)],
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_gives_the_actions_and_values_that_it_gave(bring, kind):
    agent, raw = trained(**KINDS[kind])
    spaces = {key: KINDS[kind][key] for key in ("sees", "does") if key in KINDS[kind]}
    status, _, notes = bring(*STATISTICS * Path("stats.pkl").exists(), **spaces)
    assert status == 0 and bool(notes) == ("squashed" in kind), notes
    require_same_play(agent, raw)


def test_an_atari_model_takes_our_frames(cli):
    envs = VecFrameStack(make_atari_env("ale_py:PongNoFrameskip-v4", seed=1), 4)
    agent = A2C("CnnPolicy", envs, seed=1, device="cpu")
    agent.save("model.zip")
    assert (
        cli("import", "model.zip", "--env-name", "PongNoFrameskip-v4", "--log-dir", "run")[0] == 0
    )
    frames = np.random.default_rng(1).integers(256, size=(1, 4, 84, 84), dtype=np.uint8)
    inputs = PolicyInput({"image": torch.tensor(frames)[..., None]}, None, None, torch.zeros(1, 0))
    value = rebuild_policy(read_policy("run")).value(inputs)
    torch.testing.assert_close(value, agent.policy.predict_values(torch.tensor(frames))[0])


def test_a_zip_from_the_gym_years_with_shared_layers(bring):
    agent, raw = trained(net_arch={"pi": [8, 6], "vf": [8, 5]})
    layers = agent.policy.mlp_extractor
    layers.value_net[0] = layers.policy_net[0]

    def make_old(data, weights):
        space = gym.spaces.Box(-30, 50, (5,))
        space.sample()
        data["observation_space"] = serialised(space)
        data["action_space"] = serialised(gym.spaces.Discrete(4, seed=1))
        data["policy_kwargs"] = {"net_arch": [8, {"pi": [6], "vf": [5]}]}
        for kind in ("weight", "bias"):
            first = weights[f"mlp_extractor.policy_net.0.{kind}"]
            weights[f"mlp_extractor.shared_net.0.{kind}"] = first
            for net in ("mlp_extractor.policy_net", "mlp_extractor.value_net"):
                weights[f"{net}.0.{kind}"] = weights.pop(f"{net}.2.{kind}")

    edit_zip("model.zip", make_old)
    assert bring()[0] == 0
    require_same_play(agent, raw)


def test_it_can_be_scored_exported_and_fine_tuned(cli, bring):
    agent, _ = trained(**KINDS["gsde"], net_arch={"pi": [7], "vf": [9]})
    assert bring(*STATISTICS, does="forces")[0] == 0
    assert read_json("run/run.json")["imported_from"]["vec_normalize"]["file"] == "stats.pkl"
    assert cli("eval", "run", "--episodes", 1, "--num-workers", 0)[0] == 0
    assert cli("export", "run", "--out", "p.pt2")[0] == 0
    observations = np.random.default_rng(1).uniform(-30, 50, (4, 5)).astype(np.float32)
    expected = agent.predict(agent.get_env().normalize_obs(observations), deterministic=True)[0]
    exported = torch.export.load("p.pt2").module()(observation=torch.tensor(observations))
    np.testing.assert_allclose(exported["action"], expected, atol=1e-5)
    flags = tiny_flags(env_name=TASK, env_kwargs={"does": "forces"}, lr=0, num_env_steps=64)
    returns = read_policies("run")["policies"]["agent"]["return_statistics"]
    assert returns["variance"].tolist() == [agent.get_env().ret_rms.var]
    status, _, error = cli(
        "train", *flags, "--init-from", "run", "--freeze-obs-stats", "--log-dir", "tuned"
    )
    assert status == 0, error
    np.testing.assert_allclose(list(map(load_policy("tuned"), observations)), expected, atol=1e-5)


def test_stable_baselines3_and_gym_need_not_be_installed():
    trained(layers=[normalise()])
    script = (
        "import sys; sys.modules.update(stable_baselines3=None, gym=None)\n"
        "from a2c_ppo_acktr.cli.main import main; sys.exit(main())"
    )
    flags = ["import", "model.zip", *STATISTICS, "--env-name", TASK]
    subprocess.run([sys.executable, "-c", script, *flags], check=True)


def test_missing_statistics_are_refused_and_needless_ones_get_a_warning(bring):
    agent, raw = trained(layers=[normalise(norm_obs=False)])
    status, _, error = bring()
    assert status == 2 and "--vec-normalize stats.pkl" in error and not Path("run").exists()
    assert bring("--vec-normalize", "none")[::2] == (0, "")
    require_same_play(agent, raw)
    trained()
    assert "no sign of VecNormalize" in bring(*STATISTICS, "--overwrite")[2]


def test_statistics_of_stacks_and_cells_name_the_wrapper_that_makes_them_fit(bring):
    agent, raw = trained("cells", layers=[normalise()])
    wrapper = "gymnasium.wrappers:FlattenObservation"
    assert wrapper in bring(*STATISTICS, sees="cells")[2]
    assert bring(*STATISTICS, "--wrapper", wrapper, sees="cells")[0] == 0
    require_same_play(agent, raw, np.ravel)

    agent, _ = trained(layers=[stack(2), normalise()])
    wrapper = bring(*STATISTICS, "--overwrite")[2].partition("--wrapper '")[2].partition("'")[0]
    assert bring(*STATISTICS, "--overwrite", "--wrapper", wrapper)[0] == 0
    stacks = agent.get_env().venv
    stacks._obs_from_buf = lambda: stacks.stacked_obs.stacked_obs
    require_same_play(agent, stacks, lambda observation: observation.reshape(2, 5))


class Extractor(FlattenExtractor):
    pass


class OwnPolicy(ActorCriticPolicy):
    pass


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"features_extractor_class": Extractor}, "custom features extractor"),
        ({"model": {"policy": OwnPolicy}}, "its policy is a custom class"),
        ({"activation_fn": nn.Softsign}, "its activation is Softsign"),
        ({"sees": "screen", "model": CNN, "share_features_extractor": False}, "each have a CNN"),
        ({"sees": "mixed"}, "flattens observation['map']"),
    ],
)
def test_a_network_that_we_lack_is_named(bring, options, said):
    trained(**options)
    status, _, error = bring(sees=options.get("sees", "vector"))
    assert status == 2 and said in error and not Path("run").exists()


@pytest.mark.parametrize(("algo", "does"), [(SAC, "forces"), (DQN, "choice")])
def test_another_algorithm_is_named(bring, algo, does):
    algo("MlpPolicy", task(does=does), buffer_size=8, device="cpu").save("model.zip")
    status, _, error = bring(does=does)
    assert status == 2 and f"a model of {algo.__name__}" in error


@pytest.mark.parametrize(
    ("spaces", "theirs"),
    [
        ({"sees": "matrix", "does": "forces"}, "(2, 3)"),
        ({"sees": "keys", "does": "forces"}, "Dict("),
        ({"does": "choice"}, "Discrete(4)"),
        ({"does": "stronger"}, "Box(-2.0, 2.0"),
    ],
)
def test_a_model_for_other_spaces_shows_both_sides(bring, spaces, theirs):
    trained(does="forces")
    status, _, error = bring(**spaces)
    assert status == 2 and theirs in error and "(5,), float32), actions Box(-0.4, 0.6" in error


def test_a_wider_observation_is_not_taken_for_a_stack(cli):
    PPO("MlpPolicy", "Acrobot-v1", device="cpu").save("model.zip")
    flags = ("import", "model.zip", "--env-name", "MountainCar-v0", "--log-dir", "run")
    assert "last 3 frames" in cli(*flags)[2]
    assert cli(*flags, "--frame-stack", 3)[0] == 0


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


@pytest.mark.parametrize(
    "place", ["observation_space", "policy_class", "policy_kwargs", "weights", "statistics"]
)
def test_a_pickle_that_would_run_code_is_refused(bring, place):
    trained(layers=[normalise()])
    if place == "statistics":
        Path("stats.pkl").write_bytes(pickle.dumps(Hostile()))
    elif place == "weights":
        edit_zip("model.zip", lambda _, weights: weights.update(extra=Hostile()))
    else:
        edit_zip("model.zip", lambda data, _: data.update({place: serialised(Hostile())}))
    status, _, error = bring(*STATISTICS)
    assert status == 2 and "nothing in it was run" in error and "mkdir" in error
    assert not Path("it-ran").exists()


def test_schedules_are_never_opened(bring):
    trained()
    edit_zip("model.zip", lambda data, _: data.update(lr_schedule=serialised(Hostile())))
    assert bring()[0] == 0 and not Path("it-ran").exists()


def test_other_and_damaged_files_are_explained(bring):
    trained("matrix", layers=[normalise()])
    trained()
    assert "statistics of shape (2, 3)" in bring(*STATISTICS)[2]
    assert "VecNormalize.save()" in bring("--vec-normalize", "model.zip")[2]
    assert "Cannot read no.pkl" in bring("--vec-normalize", "no.pkl")[2]
    Path("cut.zip").write_bytes(Path("model.zip").read_bytes()[:-50])
    assert "cut short" in bring(file="cut.zip")[2]
    with zipfile.ZipFile("logs.zip", "w") as archive:
        archive.write("model.zip")
    assert "lacks the members data and policy.pth" in bring(file="logs.zip")[2]
    edit_zip("model.zip", lambda _, weights: weights["value_net.bias"].fill_(torch.nan))
    assert "NaN" in bring()[2]
    assert not Path("run").exists()
