"""Behaviour cloning: makes the demonstrated actions likelier, before any reinforcement."""

import torch

from a2c_ppo_acktr.algo.optimiser import TorchOptimiser
from a2c_ppo_acktr.config.views import GailConfig
from a2c_ppo_acktr.core.types import PolicyInput, Trajectory
from a2c_ppo_acktr.maths.moments import weighted_mean
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.frames import FrameRing
from a2c_ppo_acktr.rollout.samplers import minibatch_stacks

_SEQUENCE_LENGTH = 32  # for a policy with memory; each starts from an empty one


def clone_behaviour(
    policy: ActorCritic,
    demonstrations: list[Trajectory],
    config: GailConfig,
    generator: torch.Generator,
) -> None:
    """Train the policy on every demonstrated step, but leave the spread of its actions alone."""
    device, steps = policy.log_std.device, sum(len(each.first) for each in demonstrations)
    for each in demonstrations:  # or the statistics would soon shift under what was learned
        frames = {name: part.to(device) for name, part in each.frames.items()}
        policy.scaler.observe(frames, torch.ones(len(each.first), device=device))
    everything = torch.ones(steps, dtype=torch.bool)
    ring = FrameRing.holding(
        demonstrations, everything, policy.scaler.parts, config.frame_stack, device
    )
    length = min(_SEQUENCE_LENGTH, steps) if policy.memory else 1
    count = max(1, steps // max(config.gail_batch_size, length))
    optimiser, log_std = TorchOptimiser(policy, "adam", config.eps), policy.log_std.detach().clone()
    for _ in range(config.gail_bc_epochs):
        stacks = minibatch_stacks(steps, 1, length, count, generator, device)
        for sequences, real in (each for stack in stacks for each in zip(*stack, strict=True)):
            rows = sequences.flatten()
            inputs = PolicyInput(
                obs=ring.stacks(rows),
                first=ring.first(rows),
                action_mask=real.new_ones(len(rows), policy.layout.logits),
                memory=log_std.new_zeros(sequences.shape[1], policy.memory_size),
            )
            log_probs = policy.evaluate(inputs, ring.actions[rows]).log_probs
            optimiser.step(-weighted_mean(log_probs, real.flatten().float()), config.gail_lr)
            policy.log_std.detach().copy_(log_std)
