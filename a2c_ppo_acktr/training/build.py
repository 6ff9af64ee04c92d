"""From a resolved configuration to objects. The only place that picks implementations."""

import dataclasses
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
import torch

from a2c_ppo_acktr.algo.gail.cloning import clone_behaviour
from a2c_ppo_acktr.algo.gail.demonstrations import fingerprint, load_demonstrations
from a2c_ppo_acktr.algo.gail.reward import Discriminator, Gail
from a2c_ppo_acktr.algo.rewards import ReturnScaling, RewardSign, Transform
from a2c_ppo_acktr.config.fields import resolved
from a2c_ppo_acktr.config.schema import Config, for_one_of
from a2c_ppo_acktr.config.views import AlgorithmConfig, GailConfig, PolicyConfig, view
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.machine import format_bytes, keep_freed_memory, usable_memory
from a2c_ppo_acktr.core.plugins import construct
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.envs.base import EnvBatch, EnvSource
from a2c_ppo_acktr.policy.action_scale import ActionScale
from a2c_ppo_acktr.policy.actor_critic import ActorCritic, torch_threads
from a2c_ppo_acktr.policy.build import build_policy
from a2c_ppo_acktr.rollout.collector import Collector
from a2c_ppo_acktr.rollout.executor import GroupExecutor
from a2c_ppo_acktr.rollout.player import Player
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.runs.trackers import require_trackers
from a2c_ppo_acktr.training.arithmetic import repeatable_arithmetic
from a2c_ppo_acktr.training.plan import RunPlan, plan
from a2c_ppo_acktr.training.players import (
    build_opponent,
    build_player,
    seeded_generator,
    stored_spec,
)
from a2c_ppo_acktr.training.plugins import (
    algorithm_class,
    transform_classes,
    user_generators,
)
from a2c_ppo_acktr.training.trainer import Learner, Trainer
from a2c_ppo_acktr.training.transfer import initialise
from a2c_ppo_acktr.transport.packet import RecordLayout


def assemble(planned: RunPlan, stack: ExitStack, kind: type[Trainer] = Trainer) -> Trainer:
    """Build the environments, players and learners. ``stack`` closes what this opens."""
    config, source, mapping, _ = planned
    share = for_one_of(config, distributed.world_size())
    seeds = group_seeds(config, source)
    learners = {}
    players: dict[str, Player] = {}
    for index, (name, team) in enumerate(mapping.teams.items()):
        own = dataclasses.replace(share, seed=seeds[team.groups[0]])
        learners[name] = learner = build_learner(own, team.spec, _device(config, index), team.past)
        learner.groups = team.groups
        players |= dict.fromkeys(team.groups, learner.player)
    opponents = {
        name: build_opponent(
            name,
            source,
            how,
            config.group_epsilon,
            seeds[name],
            _device(config, index),
            config.trust,
            config.engine,
        )
        for index, (name, how) in enumerate(mapping.opponents.items(), len(learners))
    }
    executor = None
    if (size := len(learners) + len(opponents)) > 1:
        executor = stack.enter_context(closing(GroupExecutor(size, resolved(config.num_threads))))

    def open_envs(seed: int) -> EnvBatch:
        own = derive_seed(seed, Stream.RANK, distributed.rank()) if distributed.rank() else seed
        return source.open(own, resolved(config.num_lanes))

    collector = Collector(open_envs(config.seed), players | opponents, executor)
    stack.callback(collector.close)
    stack.enter_context(repeatable_arithmetic(config))
    return kind(config, collector, learners, opponents, open_envs)


def group_seeds(config: Config, source: EnvSource) -> dict[str, int]:
    """Return each group's seed. A single agent's is the run's own."""
    return {
        name: derive_seed(config.seed, Stream.GROUP, index) if config.multi_agent else config.seed
        for index, name in enumerate(source.groups)
    }


def _device(config: Config, index: int) -> torch.device:
    """Return the device of the group at ``index``. Groups take the GPUs in turn."""
    if config.multi_agent and config.device == "cuda":
        return torch.device("cuda", index % torch.cuda.device_count())
    return torch.device(config.device)


def check(config: Config) -> Config:
    """Refuse what ``train`` would, without stepping or writing. Returns the resolved settings."""
    require_trackers(config.trackers)
    planned = plan(config)
    for team in planned.mapping.teams.values():
        learner = build_learner(planned.config, team.spec, torch.device(planned.config.device))
        if learner.initialise:
            learner.initialise(team.groups[0])
    return planned.config


def build_learner(
    config: Config, spec: GroupSpec, device: torch.device, past: np.ndarray | None = None
) -> Learner:
    """Build a policy with its storage, reward transforms and algorithm, on ``device``."""
    rows = config.rollout_size // config.minibatches if device.type == "cpu" else 2
    policy = build_policy(view(config, PolicyConfig), spec, rows).to(device)
    _require_room(config, spec, policy, device)
    if spec.has_screens and device.type == "cpu":
        keep_freed_memory()
    noise, order = (
        seeded_generator(derive_seed(config.seed, stream, distributed.rank()), device)
        for stream in (Stream.NOISE, Stream.MINIBATCHES)
    )
    player = build_player(policy, spec, config, config.num_steps, noise, past)
    generators = [noise, order]

    def build_plugin(kind: Any, flag: str, keywords: dict[str, Any], index: int) -> Any:
        seed = derive_seed(config.seed, Stream.PLUGIN, index)
        if index:  # a transform draws from a generator of its own
            own = derive_seed(seed, Stream.RANK, distributed.rank())
            generators.append(seeded_generator(own, device))
        parts = policy, player.storage, view(config, AlgorithmConfig), generators[-1]
        with torch_threads(1):  # so that a seed gives the same weights on every machine
            make = partial(construct, kind, flag, *parts, **keywords)
            plugin = user_generators(device).call_seeded(seed, make)
        if not hasattr(plugin, "storage"):
            raise UsageError(f"{flag}: {kind.__name__}.__init__ must call super().__init__(*args).")
        saves, loads = (
            getattr(kind, name).__module__.startswith("a2c_ppo_acktr.")
            for name in ("state_dict", "load_state_dict")
        )
        if loads and not saves:
            raise UsageError(f"{flag}: {kind.__name__} needs both state_dict and load_state_dict.")
        plugin.finish_building()
        return plugin

    is_own = ":" in config.algo
    algorithm = build_plugin(
        algorithm_class(config), "--algo", config.algo_kwargs if config.takes_algo_kwargs else {}, 0
    )
    rewards: list[Transform] = [RewardSign(player.storage)] if config.clip_rewards else []
    for index, (kind, keywords) in enumerate(transform_classes(config), 1):
        rewards.append(build_plugin(kind, "--reward-transform", keywords, index))
    if config.normalize_reward:
        rewards.append(ReturnScaling(player.storage, config.gamma, config.robust_stats))
    learner = Learner(policy, player, rewards, algorithm, generators)
    if config.gail:
        _add_imitation(learner, view(config, GailConfig), config.seed, spec, device)
    learner.updates_statistics = not config.freeze_obs_stats
    if is_own or config.reward_transform:
        learner.plugin_seed = derive_seed(config.seed, Stream.UPDATE, distributed.rank())
    if config.init_from:
        learner.initialise = partial(initialise, config, policy=policy, rewards=rewards)
    learner.finish_building()
    return learner


def _add_imitation(
    learner: Learner, config: GailConfig, seed: int, spec: GroupSpec, device: torch.device
) -> None:
    scale = ActionScale(spec, learner.policy.config.scale_actions)
    demonstrations = [
        each._replace(actions=scale.to_policy(each.actions))
        for each in load_demonstrations(config, spec)
    ]
    make = partial(Discriminator, spec, learner.policy.scaler, config, scale)
    own_seed = derive_seed(seed, Stream.DISCRIMINATOR)
    discriminator = user_generators(None).call_seeded(own_seed, make).to(device)
    generator = seeded_generator(derive_seed(seed, Stream.IMITATION, distributed.rank()), device)
    learner.generators.append(generator)
    learner.rewards.insert(
        0, Gail(discriminator, learner.player.storage, demonstrations, config, generator)
    )
    learner.data_sha256 = fingerprint(demonstrations)
    if config.gail_bc_epochs:
        learner.pretrain = partial(
            clone_behaviour, learner.policy, demonstrations, config, generator
        )


def _require_room(
    config: Config, spec: GroupSpec, policy: ActorCritic, device: torch.device
) -> None:
    spec = dataclasses.replace(spec, actions=policy.noise_layout)  # gSDE's is large
    kept, shape = stored_spec(config, spec), (resolved(config.frame_stack), policy.memory_size)
    needed = RolloutStorage.bytes_needed(kept, config.num_steps, *shape)
    if kept.slots < spec.slots:  # the latest step of every agent
        needed += RolloutStorage.bytes_needed(spec, 1, *shape)
    if config.on_device:  # a final observation for every row
        needed += config.rollout_size * RecordLayout(spec).size
    if config.gail:  # its ring of past steps
        needed += max(config.gail_replay, config.rollout_size) * RecordLayout(spec).size
    available = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else usable_memory()
    if (own := algorithm_class(config).bytes_needed(policy)) > available:
        raise UsageError(
            f"{config.algo_name} needs {format_bytes(own)} of memory for this network, but "
            f"{device} has {format_bytes(available)} available. Shrink the observation with "
            "a --wrapper."
        )
    if needed > available:
        raise UsageError(
            f"The rollout storage needs {format_bytes(needed)} of memory, but {device} has "
            f"{format_bytes(available)} available. Lower --num-steps or "
            + ("--learn-slots" if config.multi_agent else "--num-processes")
            + (", or --gail-replay." if config.gail_replay else ".")
        )
