"""Starts a new run from another's weights and statistics, for ``--init-from``."""

from collections.abc import Sequence
from pathlib import Path

from a2c_ppo_acktr.algo.rewards import ReturnScaling, Transform
from a2c_ppo_acktr.config.algorithms import BUILT_IN_NETWORKS
from a2c_ppo_acktr.config.fields import flag, names_of
from a2c_ppo_acktr.config.files import override
from a2c_ppo_acktr.config.schema import Config, with_given
from a2c_ppo_acktr.config.sections import NetworkSettings
from a2c_ppo_acktr.core.errors import UsageError, naming, warn
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.runs.manifest import stored_config
from a2c_ppo_acktr.runs.policies import read_policies, saved_policy
from a2c_ppo_acktr.training.policy_mapping import RANDOM, STILL

_OF_TRAINING = {"log_std_init", "actor_gain", "chunk_length", "sde_sample_freq"}
# The settings that decide what the weights mean: the network, its inputs and the critic's units.
OF_THE_WEIGHTS = sorted(
    names_of(NetworkSettings) - _OF_TRAINING
    | {"frame_stack", "normalize_obs", "critic_keys", "critic_state"}
    | {"image_keys", "vector_keys", "max_items", "read_by_shape", "robust_stats"}
    | {"scale_actions", "normalize_reward", "clip_rewards"}
)


def read_source(config: Config) -> State:
    """Read the policies that ``--init-from`` names."""
    with naming("--init-from"):
        return read_policies(str(config.init_from))


def require_source_kept(config: Config, removed: Sequence[Path]) -> None:
    """Refuse to overwrite a run that ``--init-from`` or ``--group-policy`` reads."""
    places = {place for path in removed for place in (path.resolve(), path.resolve().parent)}
    opponents = [entry.partition("=")[2] for entry in config.group_policy]
    for source in filter(None, [config.init_from, *opponents]):
        if source not in (RANDOM, STILL) and Path(source).expanduser().resolve() in places:
            raise UsageError(
                f"--overwrite would delete {source}, which this run reads. "
                "Choose another --log-dir."
            )


def with_network_of(config: Config, source: Config) -> Config:
    """Take from ``source`` each setting of the weights that the user did not give."""
    taken = {name: getattr(source, name) for name in OF_THE_WEIGHTS if name not in config.given}
    return with_given(override(config, taken), config.given)


def inherit_network(config: Config) -> Config:
    """Take the weights' settings from ``--init-from``, and say which of them change."""
    source = stored_config(read_source(config), str(config.init_from))
    is_other = source.network != config.traits.defaults.get("network")
    if is_other and source.network in BUILT_IN_NETWORKS and "network" not in config.given:
        raise UsageError(
            f"--init-from has the network of --algo {source.algo}, which --algo {config.algo} "
            f"cannot train. Give --algo {source.algo}."
        )
    if given := _other_settings(config, source):
        warn(f"--init-from was trained with {given}. Your flags give its weights another meaning.")
    inherited = with_network_of(config, source)
    for name in OF_THE_WEIGHTS:
        if getattr(config, name) not in (None, getattr(inherited, name)):
            warn(f"Taking {_as_flag(name, source)} from --init-from.")
    return inherited


def initialise(
    config: Config, group: str, policy: ActorCritic, rewards: Sequence[Transform]
) -> None:
    """Load the source's weights and statistics, or list the layers that do not fit."""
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
        given = _other_settings(config, stored_config(state, str(config.init_from)))
        advice = f"It has {given}: leave yours out." if given else "Give a task with its spaces."
        raise UsageError(
            "\n".join([f"--init-from {config.init_from} does not fit:", *lines, advice])
        )
    policy.load_state_dict(weights)
    if config.reset_log_std:
        policy.reset_log_std()
    # The critic's values are in the units of the scaled rewards.
    moments = state["policies"][group]["return_statistics"]
    for transform in rewards:
        if isinstance(transform, ReturnScaling) and moments:
            transform.moments.load_state_dict(moments)


def _other_settings(config: Config, source: Config) -> str:
    """Return the source's flags for which the user gave another value."""
    given = (name for name in OF_THE_WEIGHTS if name in config.given)
    differing = (name for name in given if getattr(config, name) != getattr(source, name))
    return ", ".join(_as_flag(name, source) for name in differing)


def _as_flag(name: str, config: Config) -> str:
    value = getattr(config, name)
    if isinstance(value, bool) or value in (None, ()):
        return flag(name) if value else f"no {flag(name)}"
    return f"{flag(name)} {' '.join(map(str, value)) if isinstance(value, tuple) else value}"
