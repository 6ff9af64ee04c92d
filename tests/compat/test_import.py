import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from a2c_ppo_acktr import load_policy
from a2c_ppo_acktr.core.types import PolicyInput
from a2c_ppo_acktr.runs.checkpoints import read_checkpoint
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.policies import read_policy, rebuild_policy
from tests.compat import upstream_files as upstream
from tests.deploy.policies import KINDS, OURS, save_policy
from tests.support.runs import ENVS, read_json

FILE = Path("up.pt")
pytestmark = pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")


@pytest.fixture
def bring(cli):
    def run(env_name="CartPole-v1", *flags):
        return cli("import", FILE, "--env-name", env_name, "--log-dir", "run", *flags)

    return run


@torch.no_grad()
def imported_outputs(part, stacks):
    policy = rebuild_policy(read_policy("run"))
    first = torch.zeros(len(stacks), dtype=torch.bool)
    inputs = PolicyInput({part: stacks}, first, None, torch.zeros(1, policy.memory_size))
    distribution, values, *_ = policy(inputs)
    return policy, values, distribution


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("gru", "acktr", "source", "activation"),
    [
        (False, False, upstream.SB3, nn.Tanh),
        (True, False, upstream.BASELINES, nn.Tanh),
        (False, True, None, nn.ReLU),
    ],
)
def test_an_mlp_gives_what_it_gave(bring, old, gru, acktr, source, activation):
    network = upstream.network(5, 3, "DiagGaussian", gru=gru, activation=activation)
    moments = source and upstream.statistics(5, source)
    observations = np.random.default_rng(1).normal(size=(6, 5)) * 3
    values, means = upstream.forward(network, moments, observations)
    if acktr:
        upstream.split_biases(network)
    upstream.save(FILE, network, moments, old)
    assert bring(f"{OURS}:forces")[0] == 0
    policy, found, _ = imported_outputs("vector", torch.tensor(observations).float()[:, None])
    np.testing.assert_allclose(found, values, atol=1e-5)
    assert torch.equal(policy.log_std, network.dist.logstd._bias[:, 0])
    act = load_policy("run", best=True)
    np.testing.assert_allclose(list(map(act, observations)), means.clamp(-0.4, 0.6), atol=1e-5)


@pytest.mark.parametrize(("gru", "acktr", "high"), [(False, True, 255), (True, False, 100)])
def test_a_cnn_gives_what_it_gave(bring, gru, acktr, high):
    network = upstream.network(4, 4, cnn=True, gru=gru)
    stacks = np.random.default_rng(1).integers(high, size=(3, 4, 36, 44), dtype=np.uint8)
    values, logits = upstream.forward(network, None, stacks)
    if acktr:
        upstream.split_biases(network)
    upstream.save(FILE, network, None)
    assert bring(f"{OURS}:screens", "--env-kwargs", f'{{"high": {high}}}')[0] == 0
    _, found, distribution = imported_outputs("image", torch.tensor(stacks)[..., None])
    np.testing.assert_allclose(found, values, atol=1e-6)
    np.testing.assert_allclose(distribution.log_probabilities[0], logits.log_softmax(1), atol=1e-6)


def test_switches_keep_their_probabilities(bring):
    network, observations = upstream.network(5, 3, "Bernoulli"), torch.randn(6, 5)
    upstream.save(FILE, network, None)
    assert bring(f"{OURS}:switches")[0] == 0
    *_, distribution = imported_outputs("vector", observations[:, None])
    on = torch.stack(distribution.log_probabilities, 1)[..., 1].exp()
    logits = upstream.forward(network, None, observations.numpy())[1]
    np.testing.assert_allclose(on, logits.sigmoid(), atol=1e-6)


def test_the_folder_is_a_run_like_any_other(cli, bring):
    upstream.save(FILE, upstream.network(4, 2), upstream.statistics(4))
    assert bring()[0] == 0
    assert "trainer" not in read_checkpoint(Path("run/checkpoints/update-000000000000.pt"))
    assert read_json("run/run.json")["imported_from"]["file"] == "up.pt"
    assert cli("eval", "run", "--episodes", 1, "--num-workers", 0)[0] == 0
    assert cli("enjoy", "run", "--video", "v.mp4", "--max-steps", 2)[0] == 0
    assert cli("export", "run", "--out", "p.pt2", "--best")[0] == 0
    assert "imported policy" in cli("resume", "run")[2]


def test_a_run_is_replaced_only_when_asked_unlocked_and_fitting(bring):
    upstream.save(FILE, upstream.network(4, 2), None)
    bring()
    best = Path("run/checkpoints/best.pt")
    before = best.read_bytes()
    upstream.save(FILE, upstream.network(6, 3), None)
    assert "already holds a run" in bring("Acrobot-v1")[2]
    assert "does not fit" in bring("CartPole-v1", "--overwrite")[2]
    with RunFolder("run").locked():
        assert "holds its lock" in bring("Acrobot-v1", "--overwrite")[2]
    assert best.read_bytes() == before
    assert bring("Acrobot-v1", "--overwrite")[0] == 0
    assert load_policy("run").action_space.n == 3


@pytest.mark.parametrize(
    ("shape", "env_name", "sides"),
    [
        ((4, 2), "Acrobot-v1", ["vectors of 4 numbers, actions Discrete(2)", "Discrete(3)"]),
        ((4, 3), "CartPole-v1", ["actions Discrete(3)", "Discrete(2)"]),
        ((4, 2, "DiagGaussian"), "CartPole-v1", ["actions Box(2)", "Discrete(2)"]),
        ((4, 4, "Categorical", True), f"{ENVS}:pixels", ["4 stacked channels", "(36, 40, 3)"]),
    ],
)
def test_a_misfit_shows_both_sides(bring, shape, env_name, sides):
    upstream.save(FILE, upstream.network(*shape), None)
    status, _, error = bring(env_name)
    assert status == 2 and all(side in error for side in sides)
    assert not Path("run").exists()


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("it-ran",)


@pytest.mark.parametrize(
    "write",
    [
        lambda: torch.save([Hostile(), None], FILE),
        lambda: torch.save([Hostile(), None], FILE, _use_new_zipfile_serialization=False),
        lambda: FILE.write_bytes(pickle.dumps(Hostile())),
    ],
)
def test_a_hostile_file_is_refused_without_running(bring, write):
    write()
    status, _, error = bring()
    assert status == 2 and "nothing in it was run" in error and "mkdir" in error
    assert list(Path().iterdir()) == [FILE]


def test_the_allowed_getattr_reaches_nothing(bring):
    # getattr(OrderedDict, "fromkeys")(()), which would succeed if getattr were the real one
    FILE.write_bytes(b"c__builtin__\ngetattr\n(ccollections\nOrderedDict\nVfromkeys\ntR()tR.")
    status, _, error = bring()
    assert status == 2 and "not callable" in error


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("kept", [0, 500, -10])
def test_a_cut_file_is_refused(bring, old, kept):
    upstream.save(FILE, upstream.network(4, 2), None, old)
    FILE.write_bytes(FILE.read_bytes()[:kept])
    status, _, error = bring()
    assert status == 2 and "cut short" in error


def test_other_files_and_changed_networks_are_explained(cli, bring):
    assert "Cannot read up.pt" in bring()[2]
    assert "Give --env-name" in cli("import", FILE)[2]
    save_policy(FILE, **KINDS["box"])
    assert "open it as it is" in bring()[2]
    torch.save(nn.Linear(4, 2).state_dict(), FILE)
    assert "a policy and its statistics" in bring()[2]
    network = upstream.network(4, 2)
    network.dist.linear.weight.data[0, 0] = torch.nan
    upstream.save(FILE, network, None)
    assert "NaN" in bring()[2]
    network.base.actor[3] = nn.ReLU()
    upstream.save(FILE, network, None)
    assert "not those of upstream's MLP" in bring()[2]
    network = upstream.network(4, 4, cnn=True)
    network.base.main[0].stride = (3, 3)
    upstream.save(FILE, network, None)
    assert "not those of upstream's CNN" in bring()[2]
