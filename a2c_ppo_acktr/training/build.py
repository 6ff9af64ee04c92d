"""From a resolved configuration to objects. The only place that picks implementations."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import torch
from threadpoolctl import threadpool_limits

from a2c_ppo_acktr.algo.a2c import A2C
from a2c_ppo_acktr.algo.acktr import ACKTR
from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.gail.cloning import clone_behaviour
from a2c_ppo_acktr.algo.gail.demonstrations import fingerprint, load_demonstrations
from a2c_ppo_acktr.algo.gail.reward import Discriminator, Gail
from a2c_ppo_acktr.algo.ppo import PPO
from a2c_ppo_acktr.algo.rewards import ReturnScaling, RewardSign, RewardTransform
from a2c_ppo_acktr.config.fields import resolved
from a2c_ppo_acktr.config.schema import Config, for_one_of
from a2c_ppo_acktr.config.views import AlgorithmConfig, GailConfig, PolicyConfig, view
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.machine import format_bytes, keep_freed_memory, usable_memory
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import GroupSpec
from a2c_ppo_acktr.engines.cuda_graphs import use_graphs
from a2c_ppo_acktr.envs.base import EnvBatch, EnvSource
from a2c_ppo_acktr.policy.actor_critic import ActorCritic, build_policy, initialising, torch_threads
from a2c_ppo_acktr.rollout.collector import Collector, GroupExecutor
from a2c_ppo_acktr.rollout.player import Player
from a2c_ppo_acktr.rollout.storage import RolloutStorage
from a2c_ppo_acktr.training.plan import RunPlan
from a2c_ppo_acktr.training.players import (
    build_opponent,
    build_player,
    seeded_generator,
    stored_spec,
)
from a2c_ppo_acktr.training.trainer import Learner, Trainer
from a2c_ppo_acktr.transport.packet import RecordLayout


def assemble(planned: RunPlan, stack: ExitStack, kind: type[Trainer] = Trainer) -> Trainer:
    """``stack`` closes what this opens. The trainer has not been started."""
    config, source, mapping = planned
    share = for_one_of(config, distributed.world_size())
    seeds = group_seeds(config, source)
    learners = {}
    players: dict[str, Player] = {}
    for index, (name, team) in enumerate(mapping.teams.items()):
        own = dataclasses.replace(share, seed=seeds[team.groups[0]])
        learners[name] = learner = build_learner(own, team.spec, _device(config, index))
        learner.groups = team.groups
        players |= dict.fromkeys(team.groups, learner.player)
    opponents = {
        name: build_opponent(
            name, source, how, config.group_epsilon, seeds[name], _device(config, index)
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
    return {
        name: derive_seed(config.seed, Stream.GROUP, index) if config.multi_agent else config.seed
        for index, name in enumerate(source.groups)
    }


def _device(config: Config, index: int) -> torch.device:
    """Groups are dealt out over the GPUs, unless one was named."""
    if config.multi_agent and config.device == "cuda":
        return torch.device("cuda", index % torch.cuda.device_count())
    return torch.device(config.device)


ALGORITHMS: dict[str, type[Algorithm]] = {"ppo": PPO, "a2c": A2C, "acktr": ACKTR}


def build_learner(config: Config, spec: GroupSpec, device: torch.device) -> Learner:
    policy = build_policy(view(config, PolicyConfig), spec).to(device)
    _require_room(config, spec, policy, device)
    if spec.has_screens and device.type == "cpu":
        keep_freed_memory()
    noise, order = (
        seeded_generator(derive_seed(config.seed, stream, distributed.rank()), device)
        for stream in (Stream.NOISE, Stream.MINIBATCHES)
    )
    player = build_player(policy, spec, config, config.num_steps, noise)
    algorithm = ALGORITHMS[config.algo](
        policy, player.storage, view(config, AlgorithmConfig), order
    )
    if config.engine == "fused":
        from a2c_ppo_acktr.engines.fused import engine  # numba takes a while to import

        engine.announce_compilation()
        player.actor = actor = engine.FusedActor(policy, player.storage)
        engine.FusedUpdate(algorithm, actor, second_thread=config.num_workers != 0)
        scaling: RewardTransform = engine.FusedReturnScaling(actor, config.gamma)
    else:
        _ = algorithm.optimiser  # now, since it may refuse the network
        scaling = ReturnScaling(player.storage, config.gamma)
        if device.type == "cuda" and config.cuda_graphs and not spec.sparse_live:
            use_graphs(player, algorithm)
    rewards: list[RewardTransform] = [RewardSign(player.storage)] if config.clip_rewards else []
    if config.normalize_reward:
        rewards.append(scaling)
    learner = Learner(policy, player, rewards, algorithm, [noise, order])
    if config.gail:
        _add_imitation(learner, view(config, GailConfig), config.seed, spec, device)
    return learner


def _add_imitation(
    learner: Learner, config: GailConfig, seed: int, spec: GroupSpec, device: torch.device
) -> None:
    demonstrations = load_demonstrations(config, spec)
    with initialising(derive_seed(seed, Stream.DISCRIMINATOR)):
        discriminator = Discriminator(spec, learner.policy.scaler, config).to(device)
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


@contextmanager
def repeatable_arithmetic(config: Config) -> Iterator[None]:
    """Fix what else decides the rounding, and put it all back afterwards."""
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, "blas"))
        stack.enter_context(torch_threads(resolved(config.num_threads)))
        if config.device.startswith("cuda"):
            exact, tf32 = config.cuda_deterministic, config.precision != "float32"
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
            stack.enter_context(
                torch.backends.cudnn.flags(
                    enabled=True, benchmark=not exact, deterministic=exact, allow_tf32=tf32
                )
            )
            if exact:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                before = torch.are_deterministic_algorithms_enabled()
                stack.callback(torch.use_deterministic_algorithms, before)
                torch.use_deterministic_algorithms(True)
        yield


def _require_room(
    config: Config, spec: GroupSpec, policy: ActorCritic, device: torch.device
) -> None:
    kept, shape = stored_spec(config, spec), (resolved(config.frame_stack), policy.memory_size)
    needed = RolloutStorage.bytes_needed(kept, config.num_steps, *shape)
    if kept.slots < spec.slots:  # the latest step of every agent
        needed += RolloutStorage.bytes_needed(spec, 1, *shape)
    if config.on_device:  # a final observation for every row
        needed += config.rollout_size * RecordLayout(spec).size
    if config.engine == "fused":  # it keeps the scaled observations too
        needed += 4 * config.rollout_size * sum(policy.scaler.shape(p)[0] for p in spec.parts)
    if config.gail:  # and so does its ring
        needed += max(config.gail_replay, config.rollout_size) * RecordLayout(spec).size
    available = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else usable_memory()
    if (own := ALGORITHMS[config.algo].bytes_needed(policy)) > available:
        raise UsageError(
            f"{config.algo.upper()} needs {format_bytes(own)} of memory for this network, but "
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
