"""An upstream checkpoint's network, under this package's settings and parameter names."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.compat.unpickler import Forbidden, Stub, as_array, as_tensor, unpickle
from a2c_ppo_acktr.config.files import load_config
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import PolicyConfig, env_view, view
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import MAIN_GROUP, GroupSpec
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.base import EnvSource
from a2c_ppo_acktr.policy.actor_critic import ActorCritic, build_policy
from a2c_ppo_acktr.runs.checkpoints import Checkpoints, serialise
from a2c_ppo_acktr.runs.files import write_json
from a2c_ppo_acktr.runs.folder import RunFolder, require_writable_folders
from a2c_ppo_acktr.runs.manifest import new_manifest
from a2c_ppo_acktr.runs.policies import policies_state
from a2c_ppo_acktr.training.plan import resolve

_ACTION_SPACES = {
    "Categorical": spaces.Discrete,
    "DiagGaussian": spaces.Box,
    "Bernoulli": spaces.MultiBinary,
}
_CNN_LAYERS = ["Conv2d", "ReLU"] * 3 + ["Flatten", "Linear", "ReLU"]
_CNN_STRIDES = [(4, 4), (2, 2), (1, 1)]
FIRST_CONVOLUTION = "encoder.networks.0.0.weight"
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


def read_upstream(path: Path) -> UpstreamPolicy:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        return _translate(unpickle(data))
    except Forbidden as name:
        raise UsageError(
            f"{path} was refused, and nothing in it was run: it names {name!s:.100}, which is not "
            "part of upstream's policies. Only those can be imported."
        ) from None
    except UsageError as error:
        raise UsageError(f"{path} cannot be imported: {error}.") from None
    except Exception as error:  # damage can surface as almost anything
        raise UsageError(
            f"{path} is cut short, corrupt or not a checkpoint of upstream "
            f"({type(error).__name__}: {error!s:.100}). Copy it again."
        ) from None


def _translate(content: Any) -> UpstreamPolicy:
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
    if head.kind == "Bernoulli":  # a switch is a choice between the logits 0 and x
        for name in (f"actor.{last}.weight", f"actor.{last}.bias"):
            pairs = torch.stack([torch.zeros_like(weights[name]), weights[name]], 1)
            weights[name] = pairs.flatten(0, 1)
    if "memory.cell.weight_hh" in weights:
        width = weights["memory.cell.weight_hh"].shape[1]
        settings |= {"recurrent_policy": True, "recurrent_size": width}
    settings["normalize_obs"] = statistics is not None
    if statistics is not None:
        for ours, theirs in (("mean", "mean"), ("variance", "var"), ("count", "count")):
            values = as_array(statistics.state[theirs])
            weights[f"scaler.moments.0.{ours}"] = torch.tensor(values).flatten()
    first_layers = (FIRST_CONVOLUTION, "memory.cell.weight_ih", "actor.0.weight")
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
    """Named as if ACKTR had never split a layer from its bias."""
    for name, stub in module.state["_parameters"].items():
        if module.kind == "AddBias":  # it keeps a column
            yield f"{prefix}bias", as_tensor(stub).flatten()
        elif stub is not None:
            yield prefix + name, as_tensor(stub)
    for name, child in _children(module).items():
        yield from _parameters(child, prefix if module.kind == "SplitBias" else f"{prefix}{name}.")


_FIXED: dict[str, Any] = {"engine": "torch", "device": "cpu", "action_masks": False, "save_dir": ""}


def import_upstream(file: str | os.PathLike[str], settings: Mapping[str, Any]) -> RunFolder:
    """``settings`` name the environment and the folder. Nothing is written unless all fits."""
    requested = load_config(**{**settings, **_FIXED})
    require_writable_folders(requested)
    path = Path(file).expanduser()
    upstream = read_upstream(path)
    if not all(tensor.isfinite().all() for tensor in upstream.weights.values()):
        raise UsageError(f"{path} holds NaN or infinite weights. Import an earlier checkpoint.")
    origin = {"file": str(path), "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    source = make_envs(env_view(requested, 1))
    config, policy = _fit(upstream, requested, source)
    folder = RunFolder(config.log_dir) if config.log_dir else RunFolder.create_new(config)
    config = dataclasses.replace(config, log_dir=str(folder.path))
    data = serialise(policies_state(config, {MAIN_GROUP: source.spec}, {MAIN_GROUP: policy}))
    with folder.locked():
        if config.overwrite:
            folder.remove_run()
        folder.require_no_run()
        Checkpoints(folder.checkpoints).write(0, data, keep=1, best=True)
        manifest = new_manifest(config, requested.env_name, workers=0)
        write_json(folder.manifest, manifest | {"imported_from": origin})
    return folder


def _fit(
    upstream: UpstreamPolicy, requested: Config, source: EnvSource
) -> tuple[Config, ActorCritic]:
    spec, part = source.spec, source.spec.parts[0]
    misfit = (
        f"The policy does not fit {source.name}. Give the --env-name that it was trained on.\n"
        f"  the policy: {upstream}\n"
        f"  {source.name}: observations {spec.observation_space}, actions {spec.action_space}"
    )
    if not _same_kinds(upstream, spec):
        raise UsageError(misfit)
    frame_stack = upstream.inputs // part.shape[-1]
    config = dataclasses.replace(
        requested, env_name=source.name, frame_stack=frame_stack, **upstream.settings
    )
    config = resolve(config, spec)
    policy, weights = build_policy(view(config, PolicyConfig), spec), dict(upstream.weights)
    needed, found = (
        {name: tuple(tensor.shape) for name, tensor in each.items()}
        for each in (policy.state_dict(), weights)
    )
    for name in needed | found:
        if needed.get(name) != found.get(name):
            raise UsageError(
                f"{misfit}\n  {name} is {found.get(name, 'absent')} in the file, "
                f"and would have to be {needed.get(name, 'absent')}"
            )
    if part.is_image:
        weights[FIRST_CONVOLUTION] = weights[FIRST_CONVOLUTION] * ((part.scale or 1) / _PIXEL_SCALE)
    policy.load_state_dict(weights)
    return config, policy


def _same_kinds(upstream: UpstreamPolicy, spec: GroupSpec) -> bool:
    if len(spec.parts) != 1 or not isinstance(spec.action_space, upstream.action_kind):
        return False
    width = spec.parts[0].shape[-1]
    if upstream.takes_images:
        return spec.has_screens and upstream.inputs % width == 0
    return not spec.has_images and upstream.inputs == width
