"""A model's network, under this package's settings and parameter names."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.compat.formats import Misfit, Translation, as_choices
from a2c_ppo_acktr.compat.sb3.files import Sb3Model, Statistics, read_model, read_statistics
from a2c_ppo_acktr.compat.sb3.inputs import Inputs, ModelInput, is_image, match_inputs, same_choices
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.envs.spaces import leaves, path_name

_EXTRACTOR = "features_extractor."
_NATURE_LAYERS = {"cnn.0": 0, "cnn.2": 2, "cnn.4": 4, "linear.0": 7}  # and our places for them
_KINDS = ("weight", "bias")
_EXPLN_EPSILON = 1e-6


@dataclass(frozen=True)
class Sb3Policy:
    path: Path
    model: Sb3Model
    statistics: Statistics | None

    def __str__(self) -> str:
        return f"observations {self.model.observation_space}, actions {self.model.action_space}"

    def translate(self, spec: GroupSpec, frame_stack: int | None) -> Translation:
        model, statistics = self.model, self.statistics
        if not _same_actions(spec.action_space, model.action_space):
            raise Misfit
        inputs = match_inputs(model, statistics, spec, frame_stack)
        try:
            settings, weights, _ = _translate(model, inputs, spec)
        except UsageError as error:
            raise UsageError(f"{self.path} cannot be imported: {error}.") from None
        returns = statistics.returns if statistics else None
        settings |= {
            "frame_stack": inputs.frame_stack,
            "normalize_obs": bool(statistics and statistics.observations),
            "normalize_reward": returns is not None,
        }
        return Translation(
            settings, weights | inputs.moments, returns.state_dict() if returns else None
        )


def read_sb3(path: Path, vec_normalize: Path | None, rewards_only: bool) -> Sb3Policy:
    """Read a model. ``rewards_only`` says that its ``VecNormalize`` left observations alone."""
    model = read_model(path)
    statistics = read_statistics(vec_normalize) if vec_normalize else None
    only_pixels = all(is_image(space) for _, space in leaves(model.observation_space))
    if model.was_normalised and not (statistics or only_pixels or rewards_only):
        beside = sorted([*path.parent.glob("*.pkl"), *path.parent.glob("*/vecnormalize.pkl")])
        raise UsageError(
            f"{path} was trained inside VecNormalize, and would take other actions without its "
            f"statistics. Add --vec-normalize {beside[0] if len(beside) == 1 else 'FILE.pkl'}, "
            "or --vec-normalize none if that scaled only the rewards."
        )
    if statistics and not model.was_normalised:
        warn(f"{path} shows no sign of VecNormalize. Check that {vec_normalize} belongs to it.")
    return Sb3Policy(path, model, statistics)


def _same_actions(ours: spaces.Space[Any], theirs: spaces.Space[Any]) -> bool:
    if not (isinstance(ours, spaces.Box) and isinstance(theirs, spaces.Box)):
        return same_choices(ours, theirs)
    return ours.shape == theirs.shape and np.allclose(
        [ours.low, ours.high], [theirs.low, theirs.high]
    )


def _translate(model: Sb3Model, inputs: Inputs, spec: GroupSpec) -> Translation:
    left = _with_one_extractor(model.weights)  # each step takes out what it has used
    settings, weights, _ = _convolutions(left, inputs, spec)
    columns, factors = _first_layer(inputs, spec, settings.get("cnn_features"))
    # Before version 1.8, actor and critic could share layers. Here each gets a copy of them.
    shared = _layers(left, "mlp_extractor.shared_net")
    for ours, setting, body, head in (
        ("actor", "hidden_sizes", "policy_net", "action_net"),
        ("critic", "critic_hidden_sizes", "value_net", "value_net"),
    ):
        layers = [*shared, *_layers(left, f"mlp_extractor.{body}"), _layer(left, head)]
        settings[setting] = tuple(len(layer["bias"]) for layer in layers[:-1])
        if layers[0]["weight"].shape[1] != len(columns):
            raise UsageError("its first layer does not fit its own observation space")
        layers[0] = layers[0] | {"weight": (layers[0]["weight"] * factors)[:, columns.argsort()]}
        if ours == "actor" and isinstance(model.action_space, spaces.MultiBinary):
            layers[-1] = {kind: as_choices(tensor) for kind, tensor in layers[-1].items()}
        for depth, layer in enumerate(layers):
            weights |= {f"{ours}.{2 * depth}.{kind}": layer[kind] for kind in _KINDS}
    if settings["critic_hidden_sizes"] == settings["hidden_sizes"]:
        del settings["critic_hidden_sizes"]
    weights["log_std"] = _log_std(left.pop("log_std", torch.zeros(0)), model, spec)
    if weights["log_std"].dim() == 2 and not settings["hidden_sizes"]:  # gSDE reads the features
        weights["log_std"] = (weights["log_std"] + factors.log()[:, None])[columns.argsort()]
    settings = model.settings | settings
    if model.squashes:
        warn(
            "gSDE cannot be squashed here, so the policy gets --distribution tanh. Its likeliest "
            "actions are the same, but its noise no longer depends on the observation."
        )
        settings |= {"distribution": "tanh", "sde_sample_freq": None}
        weights["log_std"] = (2 * weights["log_std"]).logsumexp(0) / 2  # as if each feature were 1
    if left:
        raise UsageError(f"our networks have no place for its {next(iter(left))}")
    return Translation(settings, weights)


def _with_one_extractor(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the actor's and the critic's copies of the extractor, and refuse any that differ."""
    copies = [name for name in weights if name.startswith((f"pi_{_EXTRACTOR}", f"vf_{_EXTRACTOR}"))]
    for name in copies:
        original = weights.get(name.partition("_")[2], torch.zeros(0))
        if not torch.equal(weights[name].nan_to_num(), original.nan_to_num()):
            raise UsageError(
                "its actor and critic each have a CNN (share_features_extractor=False), "
                "and ours share one"
            )
    return {name: tensor for name, tensor in weights.items() if name not in copies}


def _convolutions(left: dict[str, Tensor], inputs: Inputs, spec: GroupSpec) -> Translation:
    seen = [key for key in inputs.keys if f"{_prefix(key)}cnn.0.weight" in left]
    if not seen:
        return Translation({"cnn": "none"} if spec.has_images else {}, {})
    weights: dict[str, Tensor] = {}
    for key in inputs.keys:
        name, part = path_name("observation", key.path), spec.parts[key.part]
        if not any(key is each for each in seen):
            if part.is_image:
                raise UsageError(
                    f"it flattens {name} and convolves another image, and ours treat all alike"
                )
            continue
        if not part.is_screen or (np.diff(key.places.ravel()) != 1).any():
            raise UsageError(f"it takes another axis of {name} for the channels than we do")
        for theirs, place in _NATURE_LAYERS.items():
            layer = _layer(left, _prefix(key) + theirs)
            if place == 0:
                layer["weight"] = layer["weight"] * key.factor
            weights |= {f"encoder.networks.{key.part}.{place}.{k}": layer[k] for k in _KINDS}
    return Translation({"cnn": "nature", "cnn_features": len(layer["bias"])}, weights)


def _prefix(key: ModelInput) -> str:
    return _EXTRACTOR + "".join(f"extractors.{name}." for name in key.path)


def _first_layer(
    inputs: Inputs, spec: GroupSpec, cnn_features: int | None
) -> tuple[Tensor, Tensor]:
    """Return two ``[features]`` tensors: our column for each of the model's, and its scale."""
    widths = [
        cnn_features
        if cnn_features and part.is_image
        else inputs.frame_stack * math.prod(part.shape)
        for part in spec.parts
    ]
    columns, factors = [], []
    for key in inputs.keys:
        convolved = cnn_features and spec.parts[key.part].is_image
        places = np.arange(widths[key.part]) if convolved else key.places.ravel()
        columns.append(torch.tensor(sum(widths[: key.part]) + places))
        factors.append(torch.full((len(places),), 1.0 if convolved else key.factor))
    return torch.cat(columns), torch.cat(factors)


def _layers(left: dict[str, Tensor], name: str) -> list[dict[str, Tensor]]:
    layers: list[dict[str, Tensor]] = []
    while f"{name}.{2 * len(layers)}.weight" in left:
        layers.append(_layer(left, f"{name}.{2 * len(layers)}"))
    return layers


def _layer(left: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    if any(f"{name}.{kind}" not in left for kind in _KINDS):
        raise UsageError(f"its weights lack the layer {name}")
    return {kind: left.pop(f"{name}.{kind}") for kind in _KINDS}


def _log_std(log_std: Tensor, model: Sb3Model, spec: GroupSpec) -> Tensor:
    if log_std.dim() == 1:
        if model.squashes:  # old versions took it without gSDE, and applied no tanh
            raise UsageError("it has squash_output=True without gSDE, which only rescales")
        return log_std
    if model.uses_expln:  # above 0, its deviation is 1 + log(1 + x) and not exp(x)
        above = (log_std.clamp(min=0) + _EXPLN_EPSILON).log1p().log1p()
        log_std = torch.where(log_std > 0, above, log_std)
    return log_std.expand(-1, spec.actions.continuous)  # full_std=False keeps one column
