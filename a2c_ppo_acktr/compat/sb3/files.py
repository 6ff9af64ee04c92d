"""Reads a model's zip and a ``VecNormalize`` pickle as plain data.

The zip's ``data`` is JSON, in which each Python object is a base64 pickle beside a description of
it. Only the policy's class, its arguments and the spaces are opened: the schedules are code.
"""

import base64
import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from a2c_ppo_acktr.compat.formats import reading
from a2c_ppo_acktr.compat.unpickler import (
    Stub,
    as_array,
    as_dtype,
    as_tensor,
    full_name,
    unpickle,
    unpickle_torch,
)
from a2c_ppo_acktr.config.zoo_policy import ACTIVATIONS
from a2c_ppo_acktr.core.errors import UsageError

_SPACES = {
    "box": "Box",
    "discrete": "Discrete",
    "multi_discrete": "MultiDiscrete",
    "multi_binary": "MultiBinary",
    "dict": "Dict",
}
_ALLOWED = {
    **{f"{gym}.spaces.{m}": name for gym in ("gym", "gymnasium") for m, name in _SPACES.items()},
    # A space that was sampled from holds a random generator.
    "numpy.random._pickle": "__randomstate_ctor __generator_ctor __bit_generator_ctor",
    "numpy.random.bit_generator": "__pyx_unpickle_SeedSequence",
    "gym.utils.seeding": "RandomNumberGenerator._generator_ctor",
    "stable_baselines3.common.vec_env.vec_normalize": "VecNormalize",
    "stable_baselines3.common.running_mean_std": "RunningMeanStd",
}
_POLICIES = "stable_baselines3.common.policies"
_OTHER_ALGORITHMS = {
    "stable_baselines3.sac": "SAC",
    "stable_baselines3.dqn": "DQN",
    "stable_baselines3.td3": "TD3 or DDPG",
    "sb3_contrib.common.recurrent": "RecurrentPPO",
    "sb3_contrib.common.maskable": "MaskablePPO",
    "sb3_contrib.tqc": "TQC",
    "sb3_contrib.qrdqn": "QR-DQN",
    "sb3_contrib.crossq": "CrossQ",
    "sb3_contrib.ars": "ARS",
    "sbx": "SBX, in JAX",
}
_EXTRACTORS = r"stable_baselines3\.common\.torch_layers\.(NatureCNN|(Flatten|Combined)Extractor)"


class Sb3Model(NamedTuple):
    observation_space: spaces.Space[Any]  # after stacking, and with images channels first
    action_space: spaces.Space[Any]
    weights: dict[str, Tensor]
    settings: dict[str, Any]  # ours, as far as they do not show in the weights
    divides_images: bool
    squashes: bool
    uses_expln: bool
    was_normalised: bool


class Moments(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    count: float  # type: ignore[assignment]

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Return these moments as the state of our ``RunningMeanStd``."""
        return {prefix + k: torch.tensor(np.ravel(v)) for k, v in self._asdict().items()}


class Statistics(NamedTuple):
    observations: dict[tuple[str, ...], Moments]  # by path: (key,) in a Dict, or else ()
    limit: float
    epsilon: float
    returns: Moments | None  # if it scales the rewards


def is_model(path: Path) -> bool:
    """Tell a model's zip from one of ``torch.save``, which keeps everything inside one folder."""
    if path.suffix.lower() == ".zip":  # if it is cut short, the next test may find a zip within
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return not any(name.endswith("/data.pkl") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False


def read_model(path: Path) -> Sb3Model:
    with reading(path, "a model of Stable-Baselines3") as content:
        archive = zipfile.ZipFile(io.BytesIO(content))
        if "parameter_list" in archive.namelist():
            raise UsageError("it is from Stable-Baselines 2, whose networks are TensorFlow's")
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            raise UsageError(
                "it lacks the members data and policy.pth, so it is cut short, "
                "or model.save() did not write it"
            )
        data = json.loads(archive.read("data"))
        _require_actor_critic(data["policy_class"])
        activation = _activation(data["policy_kwargs"])
        options = _opened(data["policy_kwargs"])
        tensors = unpickle_torch(archive.read("policy.pth"), {})
        settings: dict[str, Any] = {
            "algo": "ppo" if "clip_range" in data else "a2c",
            "gamma": float(as_array(_opened(data["gamma"]))),
            "activation": activation,
            "log_std_init": float(as_array(options.get("log_std_init", 0))),
        }
        if data.get("use_sde"):
            steps = int(as_array(_opened(data["sde_sample_freq"])))
            settings |= {"distribution": "gsde", "sde_sample_freq": steps if steps > 0 else None}
        return Sb3Model(
            _as_space(_opened(data["observation_space"])),
            _as_space(_opened(data["action_space"])),
            {name: as_tensor(stub) for name, stub in tensors.items()},
            settings,
            divides_images=bool(options.get("normalize_images", True)),
            squashes=bool(options.get("squash_output")),
            uses_expln=bool(options.get("use_expln")),
            was_normalised=data.get("_last_original_obs") is not None,
        )


def read_statistics(path: Path) -> Statistics:
    with reading(path, "a saved VecNormalize") as content:
        wrapper = None if content.startswith(b"PK") else unpickle(content, _ALLOWED)
        if not (isinstance(wrapper, Stub) and wrapper.kind == "VecNormalize"):
            raise UsageError("--vec-normalize takes the file that VecNormalize.save() wrote")
        state = wrapper.state
        found = state["obs_rms"] if state["norm_obs"] else {}
        paths = {(): found} if isinstance(found, Stub) else {(k,): v for k, v in found.items()}
        return Statistics(
            {path: _as_moments(stub.state) for path, stub in paths.items()},
            float(as_array(state["clip_obs"])),
            float(as_array(state["epsilon"])),
            _as_moments(state["ret_rms"].state) if state["norm_reward"] else None,
        )


def _opened(entry: Any) -> Any:
    if isinstance(entry, dict) and ":serialized:" in entry:
        return unpickle(base64.b64decode(entry[":serialized:"]), _ALLOWED)
    return entry


def _require_actor_critic(policy_class: dict[str, Any]) -> None:
    module = policy_class.get("__module__", _POLICIES)
    for package, algorithm in _OTHER_ALGORITHMS.items():
        if f"{module}.".startswith(f"{package}."):
            raise UsageError(
                f"it is a model of {algorithm}, whose networks have no counterpart here. "
                "Only the policies of Stable-Baselines3's PPO and A2C do"
            )
    if module != _POLICIES or not full_name(_opened(policy_class)).startswith(_POLICIES):
        raise UsageError(
            f"its policy is a custom class, from {module}, and what that computes is code. "
            "Only MlpPolicy, CnnPolicy and MultiInputPolicy can be read as data"
        )


def _activation(options: dict[str, Any]) -> str:
    """Return our name for the activation, and refuse a custom extractor.

    Both are read from their descriptions, since a class of the user's script is pickled as code.
    """
    extractor, activation = (
        re.sub(r"^<class '(.*)'>$", r"\1", str(options.get(name) or ""))
        for name in ("features_extractor_class", "activation_fn")
    )
    if extractor and not re.fullmatch(_EXTRACTORS, extractor):
        raise UsageError(
            f"it has the custom features extractor {extractor:.100}, and what that computes is "
            "code. To train with one here, see --encoder"
        )
    name = activation.removeprefix("torch.nn.modules.activation.") or "Tanh"
    if name not in ACTIVATIONS:
        raise UsageError(f"its activation is {name:.100}, and ours are {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _as_space(stub: Stub) -> spaces.Space[Any]:
    state = stub.state
    match stub.kind:
        case "Dict":
            return spaces.Dict([(key, _as_space(each)) for key, each in state["spaces"].items()])
        case "Box":
            dtype = as_dtype(state["dtype"])
            low, high = (as_array(state[end]).astype(dtype) for end in ("low", "high"))
            return spaces.Box(low, high, dtype=dtype.type)
        case "Discrete":
            return spaces.Discrete(int(as_array(state["n"])))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(as_array(state["nvec"]).astype(int))
        case "MultiBinary":
            return spaces.MultiBinary(as_array(state["n"]).astype(int).tolist())
    raise ValueError(f"a {stub.kind} stands where a space should")


def _as_moments(state: dict[str, Any]) -> Moments:
    return Moments(as_array(state["mean"]), as_array(state["var"]), float(as_array(state["count"])))
