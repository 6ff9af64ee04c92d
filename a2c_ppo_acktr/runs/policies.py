"""A policy as it is saved: its weights and statistics, its settings and its spaces."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from a2c_ppo_acktr.config.schema import OBJECT, Config, stored_settings
from a2c_ppo_acktr.config.views import PolicyConfig, require_secrets, view
from a2c_ppo_acktr.core.errors import DivergenceError, UsageError
from a2c_ppo_acktr.core.types import GroupSpec, State
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.envs.observations import ObservationCodec
from a2c_ppo_acktr.envs.spaces import space_from_data, space_to_data
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.policy.build import build_policy
from a2c_ppo_acktr.runs.checkpoints import BEST, LAST, Checkpoints, read_checkpoint
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.manifest import read_manifest, stored_config
from a2c_ppo_acktr.runs.trust import signatures


class SavedPolicy(NamedTuple):
    config: Config
    spec: GroupSpec
    weights: dict[str, Tensor]
    wrapper_statistics: State | None = None


def policies_state(
    config: Config,
    specs: Mapping[str, GroupSpec],
    policies: Mapping[str, ActorCritic],
    return_statistics: Mapping[str, State | None] = {},
) -> State:
    """Return the part of a checkpoint that is enough to act. Refuses NaN and infinity.

    A group's ``return_statistics`` scaled its rewards, so they give its critic's units.
    """
    saved = {}
    for group, policy in policies.items():
        weights = {name: tensor.cpu() for name, tensor in policy.state_dict().items()}
        for name, tensor in weights.items():
            if not tensor.isfinite().all():
                raise DivergenceError(
                    f"The policy's {name} became NaN or infinite, so it was not saved. "
                    "Try a lower --lr."
                )
        saved[group] = {
            "observation_space": space_to_data(specs[group].observation_space),
            "action_space": space_to_data(specs[group].action_space),
            "masked": specs[group].actions.masked,
            "atari": specs[group].atari,
            "weights": weights,
            "wrapper_statistics": policy.wrapper_statistics,
            "return_statistics": return_statistics.get(group),
        }
    return {"config": stored_settings(config), "signatures": signatures(config), "policies": saved}


def has_one_policy(state: State) -> bool:
    """Return whether one group learned, or all that did shared a policy."""
    first, *others = (saved["weights"] for saved in state["policies"].values())
    return all(_sha256({"": weights}) == _sha256({"": first}) for weights in others)


def saved_policy(
    state: State, source: str, group: str | None = None, trust: bool = False
) -> SavedPolicy:
    """Return the policy of ``group``, which may be left out if there is only one policy."""
    groups = ", ".join(state["policies"])
    if group is None and not has_one_policy(state):
        raise UsageError(f"{source} has a policy for each of {groups}. Name one with --group.")
    if group is not None and group not in state["policies"]:
        raise UsageError(f"{source} has no policy for the group {group!r}, only for {groups}.")
    config = dataclasses.replace(stored_config(state, source), trust=trust)
    saved = state["policies"][group or next(iter(state["policies"]))]
    observations, actions = (
        space_from_data(saved[f"{k}_space"]) for k in ("observation", "action")
    )
    parts = ObservationCodec(observations, config.reading).parts
    layout = ActionCodec(actions, saved["masked"]).layout
    spec = GroupSpec(
        1, observations, actions, parts, layout, saved["atari"], reading=config.reading
    )
    return SavedPolicy(config, spec, saved["weights"], saved["wrapper_statistics"])


def rebuild_policy(saved: SavedPolicy) -> ActorCritic:
    for name, value in saved.config.network_kwargs.items():
        if saved.config.network and isinstance(value, dict) and OBJECT in value:
            raise UsageError(
                f"The network's keyword {name!r} was a {value[OBJECT]}, which a run does not "
                "store. Give it again, with load_policy(run, network_kwargs=...)."
            )
    require_secrets(saved.config, ("network_kwargs", "encoder"))
    policy = build_policy(view(saved.config, PolicyConfig, precision="float32"), saved.spec)
    try:
        policy.load_state_dict(saved.weights)
    except RuntimeError as error:
        raise UsageError(f"The saved weights do not fit the network: {error}") from None
    policy.wrapper_statistics = saved.wrapper_statistics
    return policy


def read_policy(
    run: str | os.PathLike[str],
    best: bool = False,
    group: str | None = None,
    or_only: bool = False,
    trust: bool = False,
) -> SavedPolicy:
    """With ``or_only``, a run that trained one policy lends it to any group."""
    state = read_policies(run, best)
    group = None if or_only and has_one_policy(state) else group
    return saved_policy(state, str(run), group, trust)


def read_policies(run: str | os.PathLike[str], best: bool = False) -> State:
    """Read a checkpoint or policy file, or a run folder's latest or best checkpoint."""
    path = Path(run).expanduser()
    if not path.exists():
        raise UsageError(f"There is no run folder or policy file {path}.")
    if path.is_file():
        if best:
            raise UsageError(f"Only a run folder has a best checkpoint, and {path} is a file.")
        return read_checkpoint(path)
    folder = RunFolder(path)
    read_manifest(folder)
    if best:
        return read_policies(folder.checkpoints / BEST)
    if (folder.checkpoints / LAST).exists():
        return read_checkpoint(folder.checkpoints / LAST)
    state = Checkpoints(folder.checkpoints).latest()
    if state is None:
        raise UsageError(f"{path} has no checkpoint yet. Let it train, or resume it.")
    return state


def weights_sha256(policies: Mapping[str, ActorCritic]) -> str:
    """Over every parameter and statistic, by name, each in row-major order."""
    return _sha256({group: policy.state_dict() for group, policy in policies.items()})


def checkpoint_sha256(state: State) -> str:
    return _sha256({group: saved["weights"] for group, saved in state["policies"].items()})


def _sha256(by_group: Mapping[str, Mapping[str, Tensor]]) -> str:
    digest = hashlib.sha256()
    for _, weights in sorted(by_group.items()):
        for name, tensor in sorted(weights.items()):
            digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()
