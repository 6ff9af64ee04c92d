"""The policy, built from a seed: a normaliser, an encoder, a memory, an actor and a critic."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.config.fields import resolved
from a2c_ppo_acktr.config.views import PolicyConfig
from a2c_ppo_acktr.core.seeding import Stream, derive_seed
from a2c_ppo_acktr.core.types import GroupSpec, PolicyInput
from a2c_ppo_acktr.maths.distributions import ActionDistribution
from a2c_ppo_acktr.policy.encoders import build_encoder
from a2c_ppo_acktr.policy.layers import HIDDEN_GAIN, mlp
from a2c_ppo_acktr.policy.normaliser import ObservationNormaliser
from a2c_ppo_acktr.policy.recurrent import RecurrentCore

_LOGIT_GAIN = 0.01  # so that every option starts about equally likely


class Step(NamedTuple):
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    memory: Tensor


class Evaluation(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    values: Tensor


class ActorCritic(nn.Module):
    """On a plain vector the encoder has no weights, which leaves two separate MLPs."""

    def __init__(self, spec: GroupSpec, config: PolicyConfig) -> None:
        super().__init__()
        self.spec, self.layout, self.frame_stack = spec, spec.actions, config.frame_stack
        self._bf16 = config.precision == "bf16"
        self.scaler = ObservationNormaliser(spec.parts, config.frame_stack, config.normalize_obs)
        self._shared, self._private = (
            {part.name: self.scaler.shape(part) for part in spec.parts if part.critic_only == flag}
            for flag in (False, True)
        )
        self.encoder, width = build_encoder(self._shared, config.cnn, config.encoder)
        self.memory: RecurrentCore | None = None
        if config.recurrent_policy:
            self.memory = RecurrentCore(
                config.recurrent_cell, width, resolved(config.recurrent_size)
            )
            width = self.memory.width
        self.critic_encoder: nn.Module | None = None
        private_width = 0
        if self._private:
            self.critic_encoder, private_width = build_encoder(self._private, config.cnn)
        hidden = resolved(config.hidden_sizes)
        self.actor = mlp(width, hidden, self.layout.outputs, config.activation)
        value_gain = HIDDEN_GAIN if hidden else 1  # upstream's MLP and its CNN differ in this
        self.critic = mlp(width + private_width, hidden, 1, config.activation, value_gain)
        self.log_std = nn.Parameter(torch.full((self.layout.continuous,), config.log_std_init))
        last_layer = self.actor.get_parameter(f"{len(self.actor) - 1}.weight").detach()
        if config.actor_gain is None:
            last_layer[: self.layout.logits] *= _LOGIT_GAIN
        else:
            last_layer *= config.actor_gain
        # Dropout or batch statistics in a user's encoder would make the first ratio differ from 1.
        self.eval()

    @property
    def memory_size(self) -> int:
        return self.memory.state_size if self.memory else 0

    def forward(self, inputs: PolicyInput) -> tuple[ActionDistribution, Tensor, Tensor]:
        """Return the action distribution, the values, and the memory after the last step."""
        features, critic_features, memory = self._features(inputs)
        distribution = ActionDistribution(
            self.layout, self._run(self.actor, features), self.log_std, inputs.action_mask
        )
        return distribution, self._run(self.critic, critic_features)[:, 0], memory

    def act(self, inputs: PolicyInput, noise: Tensor) -> Step:
        distribution, values, memory = self(inputs)
        actions = distribution.sample(noise)
        return Step(actions, distribution.log_prob(actions), values, memory)

    def value(self, inputs: PolicyInput) -> Tensor:
        return self._run(self.critic, self._features(inputs)[1])[:, 0]

    def evaluate(self, inputs: PolicyInput, actions: Tensor) -> Evaluation:
        distribution, values, _ = self(inputs)
        return Evaluation(distribution.log_prob(actions), distribution.entropy(), values)

    def _features(self, inputs: PolicyInput) -> tuple[Tensor, Tensor, Tensor]:
        scaled = self.scaler(inputs.obs)
        features = self._run(self.encoder, {name: scaled[name] for name in self._shared})
        memory = inputs.memory
        if self.memory is not None:
            features, memory = self.memory(features, inputs.first, memory)
        if self.critic_encoder is None:
            return features, features, memory
        return features, torch.cat([features, self._run(self.critic_encoder, scaled)], 1), memory

    def _run(self, network: nn.Module, inputs: Tensor | dict[str, Tensor]) -> Tensor:
        """Only the networks work in bfloat16: the memory and the losses need every digit."""
        if not self._bf16:
            return network(inputs)
        # A cached cast would go stale inside a CUDA graph.
        with torch.autocast(self.log_std.device.type, torch.bfloat16, cache_enabled=False):
            return network(inputs).float()


def build_policy(config: PolicyConfig, spec: GroupSpec) -> ActorCritic:
    with initialising(derive_seed(config.seed, Stream.WEIGHTS)):
        return ActorCritic(spec, config)


@contextmanager
def initialising(seed: int) -> Iterator[None]:
    """On one CPU thread, so that a seed gives the same weights on every device."""
    with torch.random.fork_rng(devices=[]), torch_threads(1):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
