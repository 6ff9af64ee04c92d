"""The policy, built from a seed: a normaliser, an encoder, a memory, an actor and a critic."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from a2c_ppo_acktr.config.fields import resolved
from a2c_ppo_acktr.config.views import PolicyConfig
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import ActionLayout, GroupSpec, PolicyInput, State
from a2c_ppo_acktr.maths.continuous import Beta, Normal, SquashedNormal, StateDependentNoise
from a2c_ppo_acktr.maths.distributions import ActionDistribution, Continuous
from a2c_ppo_acktr.policy.action_scale import distribution_bounds
from a2c_ppo_acktr.policy.encoders import build_encoder
from a2c_ppo_acktr.policy.layers import HIDDEN_GAIN, mlp
from a2c_ppo_acktr.policy.normaliser import ObservationNormaliser
from a2c_ppo_acktr.policy.raw import Observations
from a2c_ppo_acktr.policy.recurrent import RecurrentCore

_QUIET_GAIN = 0.01  # so that all options start about equally likely, and all spreads equal
_LOG_STD_OFFSETS = (-5, 2)  # how far state-std may move a state's log spread from ``log_std``


class Prediction(NamedTuple):
    distribution: ActionDistribution
    values: Tensor  # [B]
    memory: Tensor  # after the last step
    features: Tensor  # [B, feature_size]: what the actor's last layer takes


class Step(NamedTuple):
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    memory: Tensor


class Evaluation(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    values: Tensor
    distribution: ActionDistribution
    features: Tensor


class ActorCritic(nn.Module):
    """The network, and the base of ``--network``. Every use of it goes through ``forward``.

    On a plain vector the encoder has no weights, which leaves two separate MLPs.
    """

    bounds: Tensor  # the centre and the radius of each continuous value, for tanh and beta
    wrapper_statistics: State | None = None  # of a normalising wrapper that it learned behind

    def __init__(self, spec: GroupSpec, config: PolicyConfig) -> None:
        super().__init__()
        self.spec, self.config = spec, config
        self.layout, self.frame_stack = spec.actions, config.frame_stack
        self._kind = kind = config.distribution if self.layout.continuous else "gaussian"
        if kind in ("tanh", "beta"):
            bounds = distribution_bounds(spec, kind, config.scale_actions)
            self.register_buffer("bounds", bounds, persistent=False)
        self.scaler = ObservationNormaliser(
            spec.parts, config.frame_stack, config.normalize_obs, config.robust_stats
        )
        self._shared, private = (
            {part.name: self.scaler.shape(part) for part in spec.parts if part.critic_only == flag}
            for flag in (False, True)
        )
        after_images = config.cnn_features, config.layer_norm
        self.encoder, width = build_encoder(
            self._shared, config.cnn, config.encoder, *after_images, spec.parts
        )
        self.memory: RecurrentCore | None = None
        if config.recurrent_policy:
            self.memory = RecurrentCore(
                config.recurrent_cell, width, resolved(config.recurrent_size)
            )
            width = self.memory.width
        self.encoded_size, private_width = width, 0
        self.critic_encoder: nn.Module | None = None
        if private:
            self.critic_encoder, private_width = build_encoder(
                private, config.cnn, None, *after_images
            )
        count = self.layout.continuous
        spreads = count if kind in ("state-std", "beta") else 0
        self.actor = self.build_actor(width, self.layout.outputs + spreads)
        self.critic = self.build_critic(width + private_width)
        shape = {"beta": (0,), "gsde": (self.feature_size, count)}.get(kind, (count,))
        self.log_std = nn.Parameter(torch.full(shape, config.log_std_init))
        # The standard normal numbers that sampling one action takes.
        self.normals = count * {"beta": Beta.NORMALS, "gsde": self.feature_size}.get(kind, 1)
        # Dropout or batch statistics in a user's layers would make the first ratio differ from 1.
        self.eval()

    def build_actor(self, inputs: int, outputs: int) -> nn.Module:
        """Build the map from ``[B, inputs]`` to the logits, then the continuous parameters."""
        config, hidden = self.config, resolved(self.config.hidden_sizes)
        actor = mlp(inputs, hidden, outputs, config.activation, 1, config.layer_norm)
        last_layer = actor.get_parameter(f"{len(actor) - 1}.weight").detach()
        if config.actor_gain is None:
            last_layer[: self.layout.logits] *= _QUIET_GAIN
        else:
            last_layer *= config.actor_gain
        if self._kind == "state-std":
            last_layer[self.layout.outputs :] *= _QUIET_GAIN
        return actor

    def build_critic(self, inputs: int) -> nn.Module:
        """Build the map from ``[B, inputs]`` to ``[B, 1]`` values."""
        config, hidden = self.config, self.config.critic_hidden_sizes
        hidden = resolved(config.hidden_sizes) if hidden is None else hidden
        gain = HIDDEN_GAIN if hidden else 1  # upstream's MLP and its CNN differ in this
        return mlp(inputs, hidden, 1, config.activation, gain, config.layer_norm)

    def __call__(self, inputs: PolicyInput) -> Any:
        obs = Observations(inputs.obs, self.spec.parts, inputs.obs)  # which gives ``inputs.raw``
        return super().__call__(inputs._replace(obs=obs))

    def forward(self, inputs: PolicyInput) -> Prediction:
        """Return the distribution, the ``[B]`` values, the next memory and the actor's features."""
        for_actor, for_critic, memory = self.encode(inputs)
        outputs, features = self._run_actor(for_actor)
        distribution = self.distribution(outputs, features, inputs.action_mask)
        values = self._run(self.critic, for_critic).squeeze(-1)
        return Prediction(distribution, values, memory, features)

    def encode(self, inputs: PolicyInput) -> tuple[Tensor, Tensor, Tensor]:
        """Return what the actor takes, what the critic takes, and the next memory."""
        scaled = self.scaler(inputs.obs)
        shared = {name: scaled[name] for name in self._shared}
        encoded = self._run(self.encoder, Observations(shared, self.spec.parts, inputs.obs))
        memory = inputs.memory
        if self.memory is not None:
            encoded, memory = self.memory(encoded, inputs.first, memory)
        if self.critic_encoder is None:
            return encoded, encoded, memory
        return encoded, torch.cat([encoded, self._run(self.critic_encoder, scaled)], 1), memory

    def distribution(self, outputs: Tensor, features: Tensor, mask: Tensor) -> ActionDistribution:
        """Return the distribution over whole actions, from the actor's outputs."""
        logits, rest = outputs[:, : self.layout.logits], outputs[:, self.layout.logits :]
        continuous = self.continuous(rest, features) if self.layout.continuous else None
        return ActionDistribution(self.noise_layout, logits, mask, continuous)

    def continuous(self, outputs: Tensor, features: Tensor) -> Continuous:
        """Return the distribution of the continuous values, from the outputs after the logits."""
        match self._kind:
            case "state-std":
                mean, offsets = outputs.chunk(2, 1)
                # Each of the layer's weights moves an offset as fast as log_std moves. Unscaled,
                # the spread would shrink before the policy has explored.
                offsets = (self.config.state_std_gain * offsets).clamp(*_LOG_STD_OFFSETS)
                return Normal(mean, self.log_std + offsets)
            case "tanh":
                return SquashedNormal(outputs, self.log_std, self.bounds[0], self.bounds[1])
            case "beta":
                alpha, beta = (1 + softplus(outputs)).chunk(2, 1)
                return Beta(alpha, beta, self.bounds[0], self.bounds[1])
            case "gsde":
                return StateDependentNoise(outputs, features, self.log_std)
        return Normal(outputs, self.log_std)

    def act(self, inputs: PolicyInput, noise: Tensor) -> Step:
        """Choose ``[B, width]`` actions, in the policy's own units. Zero noise gives the mode."""
        distribution, values, memory, _ = self(inputs)
        actions = distribution.sample(noise)
        return Step(actions, distribution.log_prob(actions), values, memory)

    def value(self, inputs: PolicyInput) -> Tensor:
        values: Tensor = self(inputs)[1]
        return values

    def evaluate(self, inputs: PolicyInput, actions: Tensor) -> Evaluation:
        """Return the ``[B]`` log-probabilities of ``[B, width]`` actions, and more for a loss."""
        distribution, values, _, features = self(inputs)
        log_probs = distribution.log_prob(actions)
        return Evaluation(log_probs, distribution.entropy(), values, distribution, features)

    @property
    def memory_size(self) -> int:
        return self.memory.state_size if self.memory else 0

    @property
    def feature_size(self) -> int:
        head = self._head()
        return self.encoded_size if head is None else head.in_features

    @property
    def noise_layout(self) -> ActionLayout:
        """The layout of the actions, with what sampling them asks of the noise."""
        hold = (self.config.sde_sample_freq or sys.maxsize) if self._kind == "gsde" else 1
        return dataclasses.replace(self.layout, normals=self.normals, hold=hold)

    @torch.no_grad()
    def reset_log_std(self) -> None:
        """Explore again as at the start of training."""
        self.log_std.fill_(self.config.log_std_init)
        if self._kind == "state-std" and (head := self._head()) is not None:
            for parameter in head.parameters():
                parameter[self.layout.outputs :] = 0
        elif self._kind == "state-std":
            warn("--reset-log-std leaves the part of the spread that your own actor computes.")

    def _head(self) -> nn.Linear | None:
        """Return the last layer, if the actor is a plain chain that ends in a linear one."""
        last = self.actor[-1] if type(self.actor) is nn.Sequential else None
        return last if isinstance(last, nn.Linear) else None

    def _run_actor(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actor's outputs, and what its last layer took."""
        if (head := self._head()) is None:
            return self._run(self.actor, encoded), encoded
        assert isinstance(self.actor, nn.Sequential)
        *body, _ = self.actor
        features = encoded
        for layer in body:
            features = self._run(layer, features)
        if self.actor._forward_hooks or self.actor._forward_pre_hooks:  # these need a whole pass
            return self._run(self.actor, encoded), features
        return self._run(head, features), features

    def _run(self, network: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        """Call a network, in bfloat16 if asked. The memory and the losses always use float32."""
        if self.config.precision != "bf16":
            return network(inputs)
        # A cached cast would go stale inside a CUDA graph.
        with torch.autocast(self.log_std.device.type, torch.bfloat16, cache_enabled=False):
            return network(inputs).float()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
