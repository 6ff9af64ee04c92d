"""Makes a run folder of a policy that another library saved."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from a2c_ppo_acktr.compat.formats import ForeignPolicy, Misfit
from a2c_ppo_acktr.compat.sb3.files import is_model
from a2c_ppo_acktr.compat.sb3.network import read_sb3
from a2c_ppo_acktr.compat.upstream import read_upstream
from a2c_ppo_acktr.config.files import load_config
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import PolicyConfig, env_view, view
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.envs.backends import make_envs
from a2c_ppo_acktr.envs.base import EnvSource
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.policy.build import build_policy
from a2c_ppo_acktr.runs.checkpoints import Checkpoints, serialise
from a2c_ppo_acktr.runs.files import write_json
from a2c_ppo_acktr.runs.folder import RunFolder, require_writable_folders
from a2c_ppo_acktr.runs.manifest import new_manifest
from a2c_ppo_acktr.runs.policies import policies_state
from a2c_ppo_acktr.training.plan import resolve

_FIXED: dict[str, Any] = {"engine": "torch", "device": "cpu", "action_masks": False, "save_dir": ""}
# The other libraries read and scale observations in their own way, and do not scale actions.
_FIXED |= {"scale_actions": False, "robust_stats": False, "read_by_shape": True}


def import_policy(
    file: str | os.PathLike[str],
    settings: Mapping[str, Any],
    vec_normalize: str | os.PathLike[str] | None = None,
) -> RunFolder:
    """Write a run folder for the environment that ``settings`` name, if the policy fits it."""
    requested = load_config(**{**settings, **_FIXED})
    require_writable_folders(requested)
    path, rewards_only = Path(file).expanduser(), vec_normalize == "none"
    statistics = Path(vec_normalize).expanduser() if vec_normalize and not rewards_only else None
    foreign = _read(path, statistics, rewards_only)
    origin = _origin(path) | ({"vec_normalize": _origin(statistics)} if statistics else {})
    source = make_envs(env_view(requested, 1))
    config, policy, return_statistics = _fit(foreign, requested, source)
    if not all(tensor.isfinite().all() for tensor in policy.state_dict().values()):
        raise UsageError(
            f"{path} has NaN or infinite weights or statistics. Import an earlier checkpoint."
        )
    folder = RunFolder(config.log_dir) if config.log_dir else RunFolder.create_new(config)
    config = dataclasses.replace(config, log_dir=str(folder.path))
    by_group = ({MAIN_GROUP: source.spec}, {MAIN_GROUP: policy}, {MAIN_GROUP: return_statistics})
    state = policies_state(config, *by_group)
    data = serialise(state)
    with folder.locked():
        if config.overwrite:
            folder.remove_run()
        folder.require_no_run()
        Checkpoints(folder.checkpoints).write(0, data, keep=1, best=True)
        manifest = new_manifest(config, requested.env_name, workers=0)
        write_json(folder.manifest, manifest | {"imported_from": origin})
    return folder


def _read(path: Path, statistics: Path | None, rewards_only: bool) -> ForeignPolicy:
    if is_model(path):
        return read_sb3(path, statistics, rewards_only)
    upstream = read_upstream(path)
    if statistics:
        raise UsageError(
            f"{path} is a checkpoint of upstream, which holds its own statistics. "
            "Leave out --vec-normalize."
        )
    return upstream


def _origin(path: Path) -> dict[str, Any]:
    return {"file": str(path), "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def _fit(
    foreign: ForeignPolicy, requested: Config, source: EnvSource
) -> tuple[Config, ActorCritic, dict[str, Tensor] | None]:
    spec = source.spec
    try:
        settings, weights, return_statistics = foreign.translate(spec, requested.frame_stack)
        if requested.frame_stack not in (None, settings["frame_stack"]):
            raise Misfit(f"It takes {settings['frame_stack']} frame(s): leave out --frame-stack.")
        config = resolve(dataclasses.replace(requested, env_name=source.name, **settings), spec)
        policy = build_policy(view(config, PolicyConfig), spec)
        _require_same_shapes(policy.state_dict(), weights)
    except Misfit as reason:
        raise UsageError(
            f"The policy does not fit {source.name}. Give the --env-name, --env-kwargs and "
            f"--wrapper that it was trained with.\n  the policy: {foreign}\n"
            f"  {source.name}: observations {spec.observation_space}, actions {spec.action_space}"
            + "".join(f"\n  {sentence}" for sentence in reason.args)
        ) from None
    policy.load_state_dict(weights)
    return config, policy, return_statistics


def _require_same_shapes(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> None:
    needed, found = (
        {name: tuple(tensor.shape) for name, tensor in each.items()} for each in (ours, theirs)
    )
    for name in needed | found:
        if needed.get(name) != found.get(name):
            raise Misfit(
                f"{name} is {found.get(name, 'absent')} in the file, "
                f"and would have to be {needed.get(name, 'absent')}"
            )
