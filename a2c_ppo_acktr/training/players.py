"""Picks the player that suits a group: by its size, by where it lives, and by who plays it."""

import dataclasses
from typing import cast

import numpy as np
import torch

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import PolicyConfig, view
from a2c_ppo_acktr.core.errors import naming, warn
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.engines.choice import make_engine
from a2c_ppo_acktr.engines.jit import Engine
from a2c_ppo_acktr.envs.base import EnvSource
from a2c_ppo_acktr.envs.spaces import require_same_spaces
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.policy.build import build_policy
from a2c_ppo_acktr.rollout.multi_agent import InferencePlayer, MaskedActor, Opponent, SubsetPlayer
from a2c_ppo_acktr.rollout.on_device import DevicePlayer
from a2c_ppo_acktr.rollout.opponent_pool import OpponentPool, PoolPlan, PoolPlayer
from a2c_ppo_acktr.rollout.player import RolloutPlayer, TorchActor
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.rollout.turns import TurnPlayer
from a2c_ppo_acktr.runs.policies import SavedPolicy, read_policy, rebuild_policy, weights_sha256
from a2c_ppo_acktr.training.policy_mapping import RANDOM, STILL
from a2c_ppo_acktr.transport.device import link_to


def stored_spec(config: Config, spec: GroupSpec, past: np.ndarray | None = None) -> GroupSpec:
    """Return the spec with only the slots that are learned from."""
    slots = spec.slots - (0 if past is None else int(past.sum()))
    return dataclasses.replace(
        spec, slots=min(slots, config.learn_slots) if config.multi_agent else slots
    )


def build_player(
    policy: ActorCritic,
    spec: GroupSpec,
    config: Config,
    steps: int,
    noise: torch.Generator | None,
    past: np.ndarray | None = None,
) -> RolloutPlayer:
    """Return the player that fills a storage. ``past`` flags the opponent pool's slots."""
    spec = dataclasses.replace(spec, actions=policy.noise_layout)
    past = np.zeros(spec.slots, bool) if past is None else past
    kept, frames = stored_spec(config, spec, past), policy.frame_stack
    engine = make_engine(config.engine, policy.log_std.device, config.num_threads or 1)
    storage = RolloutStorage(kept, steps, engine.device, frames, policy.memory_size, engine)
    if config.on_device:
        return DevicePlayer(policy, storage, noise)
    link = link_to(storage.records)
    actor = (MaskedActor if spec.sparse_live else TorchActor)(policy, storage, link.download)
    player = (TurnPlayer if spec.may_wait else RolloutPlayer)(
        storage, link, cast(MaskedActor, actor), noise
    )
    if kept.slots == spec.slots:
        return player
    chosen = np.flatnonzero(~past)
    if kept.slots < len(chosen):
        warn(f"Learning from {kept.slots:,} of {len(chosen):,} agents (--learn-slots). All act.")
        random = np.random.default_rng(derive_seed(config.seed, Stream.SUBSET))
        chosen = np.sort(random.choice(chosen, kept.slots, replace=False))
    others = _inference_player(policy, spec, noise, engine)
    if past.any():
        seed = derive_seed(config.seed, Stream.OPPONENT_POOL)
        plan = PoolPlan(config.opponent_pool, config.pool_interval, seed, past)
        pool = OpponentPool(policy, others.storage, others.link.download, plan)
        others = PoolPlayer(others.storage, others.link, pool, noise)
    return SubsetPlayer(player, others, chosen)


def build_opponent(
    group: str,
    source: EnvSource,
    how: str,
    epsilon: float | None,
    seed: int,
    device: torch.device,
    trust: bool = False,
    engine: str = "torch",
) -> Opponent:
    """Return the player of a group that does not learn. ``how`` is random, still or a run."""
    spec = source.groups[group]
    if how in (RANDOM, STILL):
        return Opponent(spec, float(how == RANDOM), seed)
    with naming(f"{group} cannot be played by {how}"):
        saved = read_policy(how, group=group, or_only=True, trust=trust)
        policy = _fitted(saved, spec, f"{source.name}'s {group}")
    return frozen_opponent(policy.to(device), spec, epsilon, seed, engine)


def _fitted(saved: SavedPolicy, spec: GroupSpec, name: str) -> ActorCritic:
    """Rebuild a saved policy for this game, which may differ in what only a critic sees."""
    theirs, ours = ([p for p in each.parts if not p.critic_only] for each in (saved.spec, spec))
    if saved.spec.parts == spec.parts or (theirs, saved.spec.actions) != (ours, spec.actions):
        require_same_spaces(saved.spec, spec, name)
        return rebuild_policy(saved)
    trained = rebuild_policy(saved)
    spec = dataclasses.replace(spec, action_space=saved.spec.action_space)  # it keeps its bounds
    policy = build_policy(view(saved.config, PolicyConfig, precision="float32"), spec)
    fresh = policy.state_dict()
    # What has another shape here belongs to a critic: no network may act on a critic's keys.
    kept = {
        name: tensor
        for name, tensor in saved.weights.items()
        if not name.startswith(("scaler.", "critic.", "critic_encoder."))
        and tensor.shape == fresh.get(name, torch.zeros(0)).shape
    }
    policy.load_state_dict(kept, strict=False)
    statistics = dict(trained.scaler.normalised_parts())
    for part, moments in policy.scaler.normalised_parts():
        if not part.critic_only:
            moments.load_state_dict(statistics[part].state_dict())
    return policy


def frozen_opponent(
    policy: ActorCritic, spec: GroupSpec, epsilon: float | None, seed: int, engine: str
) -> Opponent:
    """Return a player that follows the policy. Without ``epsilon`` it samples its actions."""
    noise = seeded_generator(seed, policy.log_std.device) if epsilon is None else None
    player = _inference_player(policy, spec, noise, make_engine(engine, policy.log_std.device))
    return Opponent(spec, epsilon or 0, seed, player, weights_sha256({"": policy}))


def seeded_generator(seed: int, device: torch.device) -> torch.Generator:
    # The meta device, on which the tests trace the GPU path, has no generator of its own.
    return torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(seed)


def _inference_player(
    policy: ActorCritic, spec: GroupSpec, noise: torch.Generator | None, engine: Engine
) -> InferencePlayer:
    spec = dataclasses.replace(spec, actions=policy.noise_layout)
    storage = RolloutStorage(spec, 1, engine.device, policy.frame_stack, policy.memory_size, engine)
    link = link_to(storage.records)
    return InferencePlayer(storage, link, MaskedActor(policy, storage, link.download), noise)
