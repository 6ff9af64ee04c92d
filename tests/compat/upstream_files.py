"""Writes files shaped like upstream's. Its classes exist only while they are being pickled."""

import sys
import types
from unittest import mock

import numpy as np
import torch
from torch import nn

SB3 = "stable_baselines3.common.running_mean_std"
BASELINES = "baselines.common.running_mean_std"
_CLASSES = {}


def new(module, name, base=nn.Module, /, **attributes):
    made = _CLASSES.setdefault((module, name), type(name, (base,), {"__module__": module}))()
    for key, value in attributes.items():
        setattr(made, key, value)
    return made


def add_bias(values):
    return new("a2c_ppo_acktr.utils", "AddBias", _bias=nn.Parameter(values.detach()[:, None]))


def network(inputs, actions, head="Categorical", cnn=False, gru=False, activation=nn.Tanh):
    """The CNN takes 36x44 images."""
    torch.manual_seed(0)
    if cnn:
        width = 512
        main = nn.Sequential(
            *(nn.Conv2d(inputs, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
            *(nn.Conv2d(64, 32, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, width), nn.ReLU()),
        )
        parts = {"main": main} | ({"gru": nn.GRU(width, width)} if gru else {})
    else:
        width = 24
        parts = {"gru": nn.GRU(inputs, width)} if gru else {}
        for name in ("actor", "critic"):
            first = nn.Linear(width if gru else inputs, width)
            parts[name] = nn.Sequential(first, activation(), nn.Linear(width, width), activation())
    kind = "CNNBase" if cnn else "MLPBase"
    base = new("a2c_ppo_acktr.model", kind, critic_linear=nn.Linear(width, 1), **parts)
    layers = {"linear": nn.Linear(width, actions)}
    if head == "DiagGaussian":
        layers = {"fc_mean": layers["linear"], "logstd": add_bias(torch.randn(actions))}
    dist = new("a2c_ppo_acktr.distributions", head, **layers)
    return new("a2c_ppo_acktr.model", "Policy", base=base, dist=dist)


def statistics(width, module=SB3):
    generator = np.random.default_rng(0)
    mean, variance = generator.normal(size=width), generator.random(width) + 0.5
    variance[0] = 1e-3  # so that the clipping matters
    return new(module, "RunningMeanStd", object, mean=mean, var=variance, count=np.float64(77))


@torch.no_grad()
def forward(policy, moments, observations):
    """The values and the head's outputs, over a sequence. Images are channels-first stacks."""
    base = policy.base
    if moments is not None:
        observations = ((observations - moments.mean) / np.sqrt(moments.var + 1e-8)).clip(-10, 10)
    features = torch.tensor(observations, dtype=torch.float32)
    if hasattr(base, "main"):
        features = base.main(features / 255)
    if hasattr(base, "gru"):
        features = base.gru(features)[0]
    for_actor, for_critic = (
        getattr(base, name, nn.Identity())(features) for name in ("actor", "critic")
    )
    return base.critic_linear(for_critic)[:, 0], next(policy.dist.children())(for_actor)


def split_biases(policy):
    """As ACKTR leaves a network: each bias in a module of its own, and hooks to the optimiser."""

    def save_input(*_):
        pass

    optimiser = new("a2c_ppo_acktr.algo.kfac", "KFACOptimizer", object, model=policy)
    type(optimiser).save_input = save_input
    for parent in list(policy.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.Linear | nn.Conv2d):
                bias, layer.bias = add_bias(layer.bias), None
                layer.register_forward_pre_hook(optimiser.save_input)
                split = new("a2c_ppo_acktr.algo.kfac", "SplitBias", module=layer, add_bias=bias)
                setattr(parent, name, split)


def save(path, policy, moments, old=False):
    """``old`` gives torch's legacy format, numpy 1's names, and tensors that were on a GPU."""
    modules = {}
    for (module, name), kind in _CLASSES.items():
        root = module.partition(".")[0]
        if root not in sys.modules:
            modules[root] = types.ModuleType(root)
        setattr(modules.setdefault(module, types.ModuleType(module)), name, kind)
    with (
        mock.patch.dict(sys.modules, modules),
        mock.patch("torch.serialization.location_tag", lambda _: "cuda:0" if old else "cpu"),
    ):
        torch.save([policy, moments], path, _use_new_zipfile_serialization=not old)
    if old:
        path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
