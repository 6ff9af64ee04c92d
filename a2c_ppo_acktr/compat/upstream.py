"""An upstream checkpoint's network, under this package's settings and parameter names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.compat.formats import Misfit, Translation, as_choices, reading
from a2c_ppo_acktr.compat.unpickler import Stub, as_array, as_tensor, unpickle_torch
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import GroupSpec

_UPSTREAM = {
    "model": "Policy MLPBase CNNBase Flatten",
    "distributions": "Categorical DiagGaussian Bernoulli",
    "utils": "AddBias",
    "algo.kfac": "KFACOptimizer SplitBias",  # ACKTR's hooks drag the optimiser into the file
}
_ALLOWED = {
    **_UPSTREAM,  # from before upstream was a package
    **{f"a2c_ppo_acktr.{module}": names for module, names in _UPSTREAM.items()},
    "stable_baselines3.common.running_mean_std": "RunningMeanStd",
    "baselines.common.running_mean_std": "RunningMeanStd",
    "torch.nn.backends.thnn": "_get_thnn_function_backend",
    "torch.nn.modules.activation": "Tanh ReLU",
    "torch.nn.modules.container": "Sequential",
    "torch.nn.modules.conv": "Conv2d",
    "torch.nn.modules.flatten": "Flatten",
    "torch.nn.modules.linear": "Linear",
    "torch.nn.modules.rnn": "GRU GRUCell",
    "collections": "defaultdict",
    "__builtin__": "set dict getattr",
    "builtins": "set dict getattr",
}
_ACTION_SPACES = {
    "Categorical": spaces.Discrete,
    "DiagGaussian": spaces.Box,
    "Bernoulli": spaces.MultiBinary,
}
_CNN_LAYERS = ["Conv2d", "ReLU"] * 3 + ["Flatten", "Linear", "ReLU"]
_CNN_STRIDES = [(4, 4), (2, 2), (1, 1)]
_FIRST_CONVOLUTION = "encoder.networks.0.0.weight"
_PIXEL_SCALE = 255  # upstream divides every image by this, whatever its bounds


@dataclass(frozen=True)
class UpstreamPolicy:
    settings: dict[str, Any]
    weights: dict[str, Tensor]
    takes_images: bool
    inputs: int  # features, or channels of the whole stack
    action_kind: type[spaces.Space[Any]]
    actions: int

    def __str__(self) -> str:
        seen = "images with {} stacked channels" if self.takes_images else "vectors of {} numbers"
        kind = self.action_kind.__name__
        return f"observations are {seen.format(self.inputs)}, actions {kind}({self.actions})"

    def translate(self, spec: GroupSpec, frame_stack: int | None) -> Translation:
        part, weights = spec.parts[0], dict(self.weights)
        frames, rest = divmod(self.inputs, part.shape[-1])
        fits = spec.has_screens if self.takes_images else frames == 1 and not spec.has_images
        if len(spec.parts) != 1 or not isinstance(spec.action_space, self.action_kind):
            raise Misfit
        if rest or not fits:
            raise Misfit
        if part.is_image:
            scale = (part.scale or 1) / _PIXEL_SCALE
            weights[_FIRST_CONVOLUTION] = weights[_FIRST_CONVOLUTION] * scale
        return Translation(self.settings | {"frame_stack": frames}, weights)


def read_upstream(path: Path) -> UpstreamPolicy:
    with reading(path, "a checkpoint of upstream or a model of Stable-Baselines3") as data:
        return _describe(unpickle_torch(data, _ALLOWED))


def _describe(content: Any) -> UpstreamPolicy:
    if isinstance(content, dict) and "format_version" in content:
        raise UsageError("a2c-ppo wrote it, so eval, enjoy and export open it as it is")
    is_pair = isinstance(content, list | tuple) and len(content) == 2
    if not is_pair or getattr(content[0], "kind", None) != "Policy":
        raise UsageError("it does not hold upstream's list of a policy and its statistics")
    policy, statistics = content
    base, head = (_children(policy)[name] for name in ("base", "dist"))
    takes_images = base.kind == "CNNBase"
    old = dict(_parameters(policy))
    settings = _cnn_settings(base, old) if takes_images else _mlp_settings(base, old)
    last = 2 * len(settings["hidden_sizes"])
    weights = {_our_name(name, last): tensor for name, tensor in old.items()}
    weights.setdefault("log_std", torch.zeros(0))
    actions = len(weights[f"actor.{last}.bias"])
    if head.kind == "Bernoulli":
        for name in (f"actor.{last}.weight", f"actor.{last}.bias"):
            weights[name] = as_choices(weights[name])
    if "memory.cell.weight_hh" in weights:
        width = weights["memory.cell.weight_hh"].shape[1]
        settings |= {"recurrent_policy": True, "recurrent_size": width}
    settings["normalize_obs"] = statistics is not None
    if statistics is not None:
        for ours, theirs in (("mean", "mean"), ("variance", "var"), ("count", "count")):
            values = as_array(statistics.state[theirs])
            weights[f"scaler.moments.0.{ours}"] = torch.tensor(values).flatten()
    first_layers = (_FIRST_CONVOLUTION, "memory.cell.weight_ih", "actor.0.weight")
    inputs = next(weights[name] for name in first_layers if name in weights).shape[1]
    kind = _ACTION_SPACES[head.kind]
    return UpstreamPolicy(settings, weights, takes_images, inputs, kind, actions)


def _mlp_settings(base: Stub, weights: dict[str, Tensor]) -> dict[str, Any]:
    actor, critic = ([layer.kind for layer in _layers(base, name)] for name in ("actor", "critic"))
    depth = len(actor) // 2
    if actor != critic or actor not in (["Linear", "Tanh"] * depth, ["Linear", "ReLU"] * depth):
        raise UsageError(f"its layers ({', '.join(actor)}) are not those of upstream's MLP")
    widths = tuple(len(weights[f"base.actor.{2 * index}.weight"]) for index in range(depth))
    return {"hidden_sizes": widths, "activation": actor[1].lower()}


def _cnn_settings(base: Stub, weights: dict[str, Tensor]) -> dict[str, Any]:
    layers = _layers(base, "main")
    convolutions = [layer.state for layer in layers if layer.kind == "Conv2d"]
    if (
        [layer.kind for layer in layers] != _CNN_LAYERS
        or [each["stride"] for each in convolutions] != _CNN_STRIDES
        or any((each["padding"], each["dilation"]) != ((0, 0), (1, 1)) for each in convolutions)
    ):
        raise UsageError("its layers, strides or padding are not those of upstream's CNN")
    is_nature = len(weights["base.main.4.weight"]) == 64
    return {"hidden_sizes": (), "cnn": "nature" if is_nature else "upstream"}


def _our_name(name: str, last: int) -> str:
    for theirs, ours in (
        (r"base\.gru\.(\w+?)(_l0)?$", r"memory.cell.\1"),
        (r"base\.main\.", "encoder.networks.0."),
        (r"base\.(actor|critic)\.", r"\1."),
        (r"base\.critic_linear\.", f"critic.{last}."),
        (r"dist\.(linear|fc_mean)\.", f"actor.{last}."),
        (r"dist\.logstd\.bias", "log_std"),
    ):
        if re.match(theirs, name):
            return re.sub(theirs, ours, name, count=1)
    raise UsageError(f"upstream's networks have no parameter {name}")


def _children(module: Stub) -> dict[str, Stub]:
    return dict(module.state["_modules"])


def _layers(base: Stub, name: str) -> list[Stub]:
    layers = _children(_children(base)[name]).values()
    return [_children(each)["module"] if each.kind == "SplitBias" else each for each in layers]


def _parameters(module: Stub, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each parameter, under the name it had before ACKTR split layers from their biases."""
    for name, stub in module.state["_parameters"].items():
        if module.kind == "AddBias":  # it keeps a column
            yield f"{prefix}bias", as_tensor(stub).flatten()
        elif stub is not None:
            yield prefix + name, as_tensor(stub)
    for name, child in _children(module).items():
        yield from _parameters(child, prefix if module.kind == "SplitBias" else f"{prefix}{name}.")
