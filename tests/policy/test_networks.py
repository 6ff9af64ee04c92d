import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from a2c_ppo_acktr import ActorCritic, UsageError, load_policy
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.deploy import rendering
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.runs.policies import weights_sha256
from a2c_ppo_acktr.training.players import build_opponent
from tests.deploy.test_export import open_exported
from tests.policy import networks
from tests.support.games import GAMES
from tests.support.runs import ENVS, ROOT, tiny_flags, tiny_run, tiny_trainer

OURS = "tests.policy.networks"


def built(**settings):
    with tiny_trainer(engine="torch", **settings) as trainer:
        return trainer.learners[MAIN_GROUP].policy


def layers(network):
    return [getattr(each, "out_features", type(each)) for each in network]


class Drawn(ActorCritic):
    def __init__(self, spec, config):
        super().__init__(spec, config)
        self.drawn = np.random.rand(), random.random(), np.random.default_rng().random()


def test_the_seed_decides_whatever_a_network_draws_while_it_is_built():
    first, again, other = (built(network=Drawn, seed=seed).drawn for seed in (1, 1, 2))
    assert first == again and not set(first) & set(other)


def test_the_flags_shape_the_layers():
    policy = built(hidden_sizes=(8,), critic_hidden_sizes=(6, 5), activation="elu", layer_norm=True)
    assert layers(policy.actor) == [8, nn.LayerNorm, nn.ELU, 2]
    assert layers(policy.critic) == [6, nn.LayerNorm, nn.ELU, 5, nn.LayerNorm, nn.ELU, 1]
    policy = built(critic_hidden_sizes=(), activation="silu")
    assert (layers(policy.actor), layers(policy.critic)) == ([64, nn.SiLU, 64, nn.SiLU, 2], [1])


@pytest.mark.parametrize(
    ("settings", "convolutions", "features"),
    [
        ({"cnn": "impala"}, 15, 256),
        ({"cnn": "nature", "cnn_features": 24}, 3, 24),
        ({"cnn": "none"}, 0, 4 * 36 * 40 * 3),
    ],
)
def test_the_networks_for_images(settings, convolutions, features):
    policy = built(env_name=f"{ENVS}:pixels", **settings)
    assert sum(isinstance(each, nn.Conv2d) for each in policy.modules()) == convolutions
    encoded = policy.encoder({"image": torch.rand(2, 12, 36, 40)})
    assert encoded.shape == (2, features) and 0.1 < encoded.std() < 3


def test_a_loss_on_the_features_trains_the_actor_and_not_the_critic():
    with tiny_trainer(engine="torch", hidden_sizes=(8, 5)) as trainer:
        trainer.start()
        trainer.collector.collect(16)
        learner = trainer.learners[MAIN_GROUP]
        policy, batch = learner.policy, next(learner.player.storage.minibatches(1, None))
        now = policy.evaluate(batch.inputs, batch.actions)
    assert now.features.shape == (64, policy.feature_size) == (64, 5)
    assert torch.equal(now.distribution.log_prob(batch.actions), now.log_probs)
    now.features.sum().backward()
    trained = {name for name, each in policy.named_parameters() if each.grad is not None}
    assert trained == {"actor.0.weight", "actor.0.bias", "actor.2.weight", "actor.2.bias"}


def test_overriding_forward_counts_everywhere(cli):
    option = 0
    settings = {"network": f"{OURS}:Biased", "network_kwargs": {"option": option}}
    with tiny_trainer(recurrent_policy=True, **settings) as trainer:
        trainer.start()
        trainer.update()
        storage = trainer.learners[MAIN_GROUP].player.storage
        assert (storage.actions == option).all() and (storage.values > 90).all()
    tiny_run("run", **settings)
    policy, views = load_policy("run"), np.random.default_rng(0).normal(size=(20, 4))
    assert (policy.act(views) == option).all() and policy.value(views[0]) > 90
    assert cli("export", "run", "--out", "p.pt2")[0] == 0
    assert (open_exported("p.pt2")({"observation": np.float32(views)})["action"] == option).all()


def test_an_opponent_keeps_its_network_where_only_the_critic_sees_more():
    duel = {"env_backend": "pettingzoo", "env_name": f"{GAMES}:Duel", "num_processes": 2}
    tiny_run("rival", network=f"{OURS}:Own", critic_state=True, **duel)
    trained = load_policy("rival", group="blue").module
    with tiny_trainer(**duel) as trainer:
        source = make_envs(trainer.config)
    opponent = build_opponent("blue", source, "rival", None, 0, torch.device("cpu"))
    playing = opponent._policy.actor._policy
    assert type(playing) is networks.Own and playing.spec.parts != trained.spec.parts
    torch.testing.assert_close(playing.actor.state_dict(), trained.actor.state_dict())


def test_the_class_itself_trains_as_its_name_does():
    by_name, itself = (
        tiny_run(folder, network=network).weights_sha256
        for folder, network in (("a", f"{OURS}:Own"), ("b", networks.Own))
    )
    assert by_name == itself and type(load_policy("b").module) is networks.Own


def test_the_manuals_networks_train():
    names = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/networks.md").read_text(), re.S):
        exec(block, names)
    for name, keywords in (("WideCritic", {"width": 7}), ("HeavyTailed", {})):
        own = {"network": names[name], "network_kwargs": keywords, "env_name": "Pendulum-v1"}
        with tiny_trainer(engine="torch", **own) as trainer:
            trainer.start()
            before = weights_sha256(trainer.policies)
            trainer.update()
            assert weights_sha256(trainer.policies) != before


def test_what_a_run_cannot_store_is_asked_for_and_given_again():
    class Local(networks.Biased):
        pass

    given = {"network": Local, "network_kwargs": {"bonus": torch.tensor(50.0)}}
    tiny_run("run", **given)
    with pytest.raises(UsageError, match="'bonus' was a Tensor"):
        load_policy("run", network=Local)
    with pytest.raises(UsageError, match="Local belongs to the script"):
        load_policy("run", network_kwargs=given["network_kwargs"])
    assert load_policy("run", **given).value(np.zeros(4)) == pytest.approx(50, abs=5)


def test_playing_needs_no_plug_in_but_the_network(cli, monkeypatch):
    Path("gone.py").write_text(
        "import a2c_ppo_acktr as a2c\n"
        "class Algo(a2c.PPO): pass\n"
        "class Bonus(a2c.RewardTransform):\n    def apply(self): return {}\n"
        "class Watch:\n    def on_update(self, run, update): pass\n"
    )
    plugins = {"algo": "gone:Algo", "reward_transform": "gone:Bonus", "callback": "gone:Watch"}
    monkeypatch.syspath_prepend(Path.cwd())
    tiny_run("run", network=f"{OURS}:Own", **plugins)
    monkeypatch.setitem(sys.modules, "gone", None)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(rendering, "prepare_rendering", lambda offscreen: None)  # it sets variables
    for verb, *flags in (
        ("eval", "--episodes", 1, "--num-workers", 0),
        ("enjoy", "--video", "v.gif", "--max-steps", 2),
        ("export", "--out", "p.pt2"),
    ):
        status, _, error = cli(verb, "run", *flags)
        assert status == 0, error
    assert load_policy("run")(np.zeros(4)) in (0, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": "nowhere:Net"}, "--network: there is no module 'nowhere'"),
        ({"network": f"{OURS}:Residual"}, "--network.*Residual.*ActorCritic"),
        ({"network": f"{OURS}:Biased", "network_kwargs": {"bonsu": 1}}, "bonsu.*bonus"),
        ({"network": f"{OURS}:Raising"}, r'networks\.py", line \d+, in forward.*the layer melted'),
        ({"network": f"{OURS}:Column"}, r"values of shape \(3, 1\)"),
        ({"network": f"{OURS}:Noisy"}, "two answers to one input"),
        ({"network": f"{OURS}:Remembering"}, "Add --recurrent-policy"),
        (
            {"network": f"{OURS}:Peeking", "env_name": f"{ENVS}:nested", "critic_keys": "secret"},
            "acts on what only the critic may see",
        ),
        ({"algo": "acktr", "layer_norm": True}, "no curvature for actor.1.weight"),
    ],
)
def test_a_bad_network_is_refused_by_name(cli, settings, message):
    status, _, error = cli("train", *tiny_flags(log_dir="run", **settings))
    assert status == 2 and re.search(message, error, re.DOTALL), error
    assert "actor_critic.py" not in error


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hidden_sizes": (10**6, 10**6)}, r"32\.0 TB .* Lower --hidden-sizes"),
        ({"critic_hidden_sizes": (10**18,)}, "Lower --critic-hidden-sizes"),
        ({"recurrent_policy": True, "recurrent_size": 10**6}, "Lower --recurrent-size"),
        (
            {"frame_stack": 1000, "env_name": f"{ENVS}:pixels"},
            "--frame-stack, or the size of a mini",
        ),
    ],
)
def test_a_huge_network_is_refused_before_it_is_built(settings, named, monkeypatch):
    monkeypatch.setattr("a2c_ppo_acktr.policy.checks.usable_memory", lambda: 30 * 10**6)
    with pytest.raises(UsageError, match=named):
        built(**settings)
