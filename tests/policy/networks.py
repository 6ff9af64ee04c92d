"""Networks as users write them, right and wrong."""

import torch
from torch import nn

from a2c_ppo_acktr.policy.actor_critic import ActorCritic


class Biased(ActorCritic):
    """Overrides ``forward`` alone: it always takes one option, and adds to every value."""

    def __init__(self, spec, config, option=1, bonus=100.0):
        super().__init__(spec, config)
        self.option, self.bonus = option, bonus

    def forward(self, inputs):
        allowed = torch.arange(self.layout.logits) == self.option
        result = super().forward(
            inputs._replace(action_mask=allowed.expand(inputs.first.shape[0], -1))
        )
        return result._replace(values=result.values + self.bonus)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.inner, self.last = nn.Linear(inputs, inputs), nn.Linear(inputs, outputs)
        self.dropout = nn.Dropout()

    def forward(self, rows):
        return self.last(rows + self.dropout(self.inner(rows).relu()))


class Laplace:
    def __init__(self, mean, log_scale):
        self.mean, self.log_scale = mean, log_scale

    def sample(self, noise):
        first, second, third, fourth = noise.chunk(4, 1)
        return self.mean + self.log_scale.exp() * (first * second + third * fourth)

    def log_prob(self, values):
        return -(values - self.mean).abs() / self.log_scale.exp() - self.log_scale - 0.693147

    def entropy(self):
        return (self.log_scale + 1.693147).expand_as(self.mean)


class Own(ActorCritic):
    """Its own actor, critic and distribution."""

    def __init__(self, spec, config):
        super().__init__(spec, config)
        self.normals = 4 * self.layout.continuous

    def build_actor(self, inputs, outputs):
        return Residual(inputs, outputs)

    def build_critic(self, inputs):
        return Residual(inputs, 1)

    def continuous(self, outputs, features):
        return Laplace(outputs, self.log_std)


class Raising(ActorCritic):
    def forward(self, inputs):
        raise ZeroDivisionError("the layer melted")


class Column(ActorCritic):
    def forward(self, inputs):
        result = super().forward(inputs)
        return result._replace(values=result.values[:, None])


class Noisy(ActorCritic):
    def encode(self, inputs):
        for_actor, *rest = super().encode(inputs)
        return for_actor + torch.randn_like(for_actor), *rest


class Peeking(ActorCritic):
    def encode(self, inputs):
        for_actor, for_critic, memory = super().encode(inputs)
        return for_actor + for_critic.sum(1, keepdim=True), for_critic, memory


class Remembering(ActorCritic):
    memory_size = 4
