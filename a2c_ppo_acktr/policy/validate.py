"""Tries a user's network on a few rows, so that a mistake is named before any work."""

from collections.abc import Iterator

import torch
from torch import Tensor

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.plugins import user_traceback
from a2c_ppo_acktr.core.types import PolicyInput
from a2c_ppo_acktr.policy.actor_critic import ActorCritic

_ROWS = 3


@torch.no_grad()
def try_out(policy: ActorCritic, reference: str) -> None:
    """Refuse a network that breaks its contract, and put its layers in eval mode."""
    if not hasattr(policy, "spec"):
        raise UsageError(f"--network {reference} must call super().__init__(spec, config).")
    try:
        problem = next(_problems(policy.eval()), None)
    except Exception as error:
        raise UsageError(
            f"--network {reference} failed on {_ROWS} trial rows. Its forward(inputs) must return "
            f"(distribution, values, memory, features).\n{user_traceback(error)}"
        ) from None
    if problem:
        raise UsageError(f"--network {reference} {problem}")


def _problems(policy: ActorCritic) -> Iterator[str]:
    """Yield the faults with which a network would train, and be wrong in silence."""
    layout, inputs = policy.noise_layout, _some_inputs(policy, secret=0)
    if policy.memory_size and not policy.config.recurrent_policy:
        yield "has a memory, which learns only from sequences. Add --recurrent-policy."
    noise = torch.zeros(_ROWS, layout.noise_width)
    step = policy.act(inputs, noise)
    now = policy.evaluate(inputs, step.actions)
    shapes = {
        "actions": (step.actions, (_ROWS, layout.width)),
        "log-probabilities": (now.log_probs, (_ROWS,)),
        "entropies": (now.entropy, (_ROWS,)),
        "values": (now.values, (_ROWS,)),
        "a memory": (step.memory, inputs.memory.shape),
    }
    for name, (found, shape) in shapes.items():
        if found.shape != shape:
            yield f"gave {name} of shape {tuple(found.shape)} for {_ROWS} rows, not {tuple(shape)}."
    if not all(map(_same, step, policy.act(inputs, noise))):
        yield (
            "gave two answers to one input. Its forward must draw no random numbers, and "
            "change no state: a distribution's sample(noise) is handed all that it may use."
        )
    if not _same(step.actions, policy.act(_some_inputs(policy, secret=1), noise).actions):
        yield "acts on what only the critic may see. Take those keys out of --critic-keys."


def _some_inputs(policy: ActorCritic, secret: int) -> PolicyInput:
    """Fill the parts that only the critic sees with ``secret``, and the others with ones."""
    layout, stacks = policy.layout, (_ROWS, policy.frame_stack)
    return PolicyInput(
        obs={
            part.name: torch.full(
                (*stacks, *part.shape),
                secret if part.critic_only else 1,
                dtype=getattr(torch, part.dtype),
            )
            for part in policy.spec.parts
        },
        first=torch.zeros(_ROWS, dtype=torch.bool),
        action_mask=torch.ones(_ROWS, layout.logits * layout.masked, dtype=torch.bool),
        memory=torch.zeros(_ROWS, policy.memory_size),
    )


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
