"""Builds the stock network or the user's, from a seed."""

from a2c_ppo_acktr.config.views import PolicyConfig
from a2c_ppo_acktr.core.plugins import check_keywords, construct, load_class
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.policy.checks import require_room
from a2c_ppo_acktr.policy.validate import try_out
from a2c_ppo_acktr.state.generators import ALL_SOURCES, GlobalGenerators


def build_policy(config: PolicyConfig, spec: GroupSpec, rows: int = 2) -> ActorCritic:
    """Build the stock network or the user's, if memory can hold it and a pass over ``rows``."""
    require_room(config, spec, rows)
    seed = derive_seed(config.seed, Stream.WEIGHTS)
    policy: ActorCritic = GlobalGenerators(0, ALL_SOURCES).call_seeded(seed, _build, config, spec)
    return policy


def _build(config: PolicyConfig, spec: GroupSpec) -> ActorCritic:
    if config.network is None:
        return ActorCritic(spec, config)
    kind = load_class(config.network, "--network", ActorCritic)
    check_keywords(kind, config.network_kwargs, "--network-kwargs", ActorCritic)
    policy = construct(kind, "--network", spec, config, **config.network_kwargs)
    try_out(policy, config.network)
    return policy
