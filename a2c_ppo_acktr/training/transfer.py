"""``--init-from``: a new run that starts from another's weights and statistics."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from a2c_ppo_acktr.algo.rewards import ReturnScaling, Transform
from a2c_ppo_acktr.config.fields import flag, names_of
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.sections import NetworkSettings
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.runs.manifest import stored_config
from a2c_ppo_acktr.runs.policies import read_policies, saved_policy

_OF_TRAINING = {"log_std_init", "actor_gain", "chunk_length", "sde_sample_freq"}
_OF_THE_NETWORK = sorted(
    names_of(NetworkSettings) - _OF_TRAINING | {"frame_stack", "normalize_obs"}
)
_SAME_SHAPES = ("activation", "distribution", "network", "encoder")  # another function all the same


def read_source(config: Config) -> State:
    try:
        return read_policies(str(config.init_from))
    except UsageError as error:
        raise UsageError(f"--init-from: {error}") from None


def require_source_kept(config: Config, removed: Sequence[Path]) -> None:
    if config.init_from:
        source = Path(config.init_from).resolve()
        if any(source in (path.resolve(), path.resolve().parent) for path in removed):
            raise UsageError(
                f"--overwrite would delete {config.init_from}, which --init-from starts from. "
                "Choose another --log-dir."
            )


def with_network_of(config: Config, source: Config) -> Config:
    """Take the network's settings that ``config`` leaves at their defaults."""
    default = Config()
    taken = {
        name: getattr(source, name)
        for name in _OF_THE_NETWORK
        if getattr(config, name) == getattr(default, name)
    }
    return dataclasses.replace(config, **taken)


def inherit_network(config: Config) -> Config:
    source = stored_config(read_source(config), str(config.init_from))
    inherited = with_network_of(config, source)
    for name in _OF_THE_NETWORK:
        given, then = getattr(config, name), getattr(source, name)
        if given != getattr(inherited, name) and (given is not None or name in _SAME_SHAPES):
            warn(f"Taking {flag(name)} {then} from --init-from.")
        elif name in _SAME_SHAPES and getattr(inherited, name) != then:
            warn(
                f"--init-from was trained with {flag(name)} {then}, so it will act otherwise here."
            )
    return inherited


def initialise(
    config: Config, group: str, policy: ActorCritic, rewards: Sequence[Transform]
) -> None:
    state = read_source(config)
    group = next(iter(state["policies"])) if len(state["policies"]) == 1 else group
    weights, own = saved_policy(state, "--init-from", group).weights, policy.state_dict()
    shapes = [{name: tuple(each.shape) for name, each in w.items()} for w in (weights, own)]
    lines = [
        f"  {name}: {shapes[0].get(name, 'absent')} there, {shapes[1].get(name, 'absent')} here"
        for name in shapes[0] | shapes[1]
        if shapes[0].get(name) != shapes[1].get(name)
    ]
    if lines:
        advice = "Give a task with the same spaces, and leave out the network's flags."
        raise UsageError(
            "\n".join([f"--init-from {config.init_from} does not fit:", *lines, advice])
        )
    policy.load_state_dict(weights)
    if config.reset_log_std:
        policy.reset_log_std()
    # The critic's values are in the units of the scaled rewards.
    for transform in rewards:
        if isinstance(transform, ReturnScaling) and (moments := _return_statistics(state, group)):
            transform.moments.load_state_dict(moments)


def _return_statistics(state: State, group: str) -> State | None:
    for name, learner in state.get("trainer", {}).get("learners", {}).items():
        for saved in learner["rewards"] if group in name.split("+") else ():
            if saved.keys() == {"sums", "moments"}:
                return saved["moments"]
    return state["policies"][group].get("return_statistics")
