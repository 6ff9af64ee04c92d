"""Relative Entropy Pathwise Policy Optimization (Voelcker et al. 2025), for continuous actions.

A critic learns Q(s, a) from TD(lambda) targets, and the actor follows its gradient through a drawn
action. With s' the next state, and a' and b drawn from the policy at s' and s:

    G[t]   = r[t] + gamma * ((1 - lambda) * Q(s', a') + lambda * G[t+1])
    critic = cross-entropy(histogram(G), Q's histogram) + |predict(z(s, a)) - z(s', a')|²
    actor  = -Q(s, b) - alpha * entropy    in a state where KL(old || new) < the bound
             beta * KL(old || new)         in any other

z are the critic's features. alpha and beta are learned, so that the entropy and the mean KL meet
their targets. Four things differ from the paper:

- It learns from the last few rollouts and not from one, so it is not strictly on-policy.
- G has no entropy bonus. That bonus is negative for a narrow policy, and when alpha rises it
  outweighs the reward, so that the policy learns to end its episodes.
- The bound falls with the square of the learning rate. The actor moves as far as the bound allows
  at any rate, and would otherwise go on climbing a critic that has stopped learning.
- The entropy's target falls too. A wide policy finds better gaits, but keeps falling over.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.algo.base import Algorithm, Loss
from a2c_ppo_acktr.config.algorithms import REPPOTraits
from a2c_ppo_acktr.config.fields import resolved
from a2c_ppo_acktr.config.views import PolicyConfig
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import GroupSpec, PolicyInput
from a2c_ppo_acktr.maths.continuous import Normal, SquashedNormal
from a2c_ppo_acktr.maths.returns import linear_scan
from a2c_ppo_acktr.policy.action_scale import distribution_bounds
from a2c_ppo_acktr.policy.actor_critic import ActorCritic, Prediction
from a2c_ppo_acktr.policy.layers import mlp
from a2c_ppo_acktr.rollout.storage import Minibatch

_BINS = 64
_REACH = 1.25  # of the histogram, in units of the largest discounted sum of recent rewards
_BIN_WIDTH = 2 * _REACH / _BINS
_ENTROPY_FALL = 1.0  # of the target for each value of an action, over the run
_FIRST_MULTIPLIERS = 3e-4, 3e-3  # alpha and beta, near where they settle


class Critic(nn.Module):
    """Predicts Q(s, a) as a histogram (HL-Gauss; Farebrother et al. 2024)."""

    edges: Tensor

    def __init__(self, inputs: int, config: PolicyConfig) -> None:
        super().__init__()
        hidden = config.critic_hidden_sizes or resolved(config.hidden_sizes)
        self.width = (inputs, *hidden)[-1]
        self.body = mlp(inputs, hidden, 1, config.activation, 1, config.layer_norm)[:-1]
        self.head = mlp(self.width, [self.width], _BINS, config.activation, 0.1, config.layer_norm)
        self.register_buffer("edges", torch.arange(_BINS + 1) * _BIN_WIDTH - _REACH, False)

    def forward(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return ``[B]`` values, ``[B, bins]`` log-probabilities and ``[B, width]`` features."""
        features = self.body(torch.cat([states, actions], 1))
        log_probs = self.head(features).log_softmax(1)
        return (log_probs.exp() * (self.edges[1:] - _BIN_WIDTH / 2)).sum(1), log_probs, features

    def histogram(self, returns: Tensor) -> Tensor:
        """Spread each of ``[B]`` returns over the bins, as a normal distribution: ``[B, bins]``."""
        scores = (self.edges - returns.clamp(-_REACH, _REACH)[:, None]) / (0.75 * _BIN_WIDTH)
        below = (scores / math.sqrt(2)).erf()
        return (below[:, 1:] - below[:, :-1]) / (below[:, -1:] - below[:, :1])


class Network(ActorCritic):
    """A tanh-Gaussian actor whose spread depends on the state, and a ``Critic``."""

    critic: Critic

    def __init__(self, spec: GroupSpec, config: PolicyConfig) -> None:
        needs = {
            "actions that are all continuous": spec.actions.choices,
            "finite bounds on every action": not spec.actions.choices and _is_unbounded(spec),
            "observations without images": spec.has_images,
            "a policy without a memory": config.recurrent_policy,
            "--distribution state-std": config.distribution != "state-std",
        }
        if unmet := [need for need, is_unmet in needs.items() if is_unmet]:
            raise UsageError(f"--algo reppo needs {' and '.join(unmet)}. Use --algo ppo.")
        super().__init__(spec, config)
        bounds = distribution_bounds(spec, "tanh", config.scale_actions)
        self.register_buffer("bounds", bounds, persistent=False)

    def build_critic(self, inputs: int) -> nn.Module:
        return Critic(inputs + self.layout.continuous, self.config)

    def continuous(self, outputs: Tensor, features: Tensor) -> SquashedNormal:
        mean, offsets = outputs.chunk(2, 1)
        log_std = (self.log_std + self.config.state_std_gain * offsets).clamp(-5, 1)
        return SquashedNormal(mean, log_std, self.bounds[0], self.bounds[1])

    def forward(self, inputs: PolicyInput) -> Prediction:
        """Run the actor, and value each state by the Q of its deterministic action."""
        for_actor, for_critic, memory = self.encode(inputs)
        distribution = self.distribution(self.actor(for_actor), for_actor, inputs.action_mask)
        values = self.critic(for_critic, distribution.mode())[0]
        return Prediction(distribution, values, memory, for_actor)


def _is_unbounded(spec: GroupSpec) -> bool:
    try:
        distribution_bounds(spec, "tanh", is_scaled=True)
    except UsageError:
        return True
    return False


class REPPO(Algorithm, REPPOTraits):
    """Keeps the last ``rollouts`` rollouts, and draws its minibatches from all of them.

    ``kl`` is the first bound on an update, and ``entropy`` the first target for each value of an
    action. Both then fall.
    """

    policy: Network
    never_saved = ("targets",)  # each update works them out anew

    def __init__(
        self, *args: Any, rollouts: int = 8, kl: float = 0.1, entropy: float = -0.25
    ) -> None:
        super().__init__(*args)
        if not isinstance(self.policy, Network):
            raise UsageError(f"--algo reppo needs a subclass of {__name__}:Network as --network.")
        if not (type(rollouts) is int and rollouts > 0 and kl > 0 and self.config.gamma < 1):
            raise UsageError("--algo reppo needs whole rollouts > 0, kl > 0 and --gamma below 1.")
        self.kl = self.bound = float(kl)
        self.first_entropy = self.entropy = float(entropy)
        width, count = self.policy.critic.width, self.policy.layout.continuous
        self.predict = nn.Linear(width, width)
        self.log_multipliers = nn.Parameter(torch.tensor(list(map(math.log, _FIRST_MULTIPLIERS))))
        # Each is [rollouts * T * N, ...], oldest first. A row is not live until it is filled.
        size, zeros = rollouts * self.storage.rewards.numel(), self.storage.values.new_zeros
        self.kept = {name: new.new_zeros(size, *new.shape[2:]) for name, new in self._rollout()}
        self.targets = {"returns": zeros(size), "features": zeros(size, width)}
        self.targets |= {"mean": zeros(size, count), "log_std": zeros(size, count)}

    def schedule(self, progress: float) -> None:
        super().schedule(progress)
        self.bound = self.kl * (self.lr / self.config.lr) ** 2 if self.lr else 0.0
        self.entropy = self.first_entropy - _ENTROPY_FALL * progress
        # New statistics move the policy past the bound, and later it could not move back.
        self.updates_statistics = progress < 0.5

    @torch.no_grad()
    def estimate_advantages(self, revalue: bool = False) -> None:
        """Keep the new rollout, and work out the critic's targets for all that are kept."""
        kept, config, slots = self.kept, self.config, self.storage.slots
        for name, new in self._rollout():
            kept[name].copy_(torch.cat([kept[name][len(new) * slots :], new.flatten(0, 1)]))
        size = self.storage.rewards.numel()  # a rollout at a time, which takes less memory
        pieces = (slice(start, start + size) for start in range(0, len(kept["live"]), size))
        values = torch.cat([self._look_ahead(rows) for rows in pieces])
        discounts = (kept["has_next"] * config.gamma).view(-1, slots)
        # A return takes in the next one only where that row is kept, and is of the same episode.
        traces = torch.zeros_like(discounts)
        traces[:-1] = (kept["goes_on"][:-slots] & kept["live"][slots:]).view(-1, slots)
        traces *= config.effective_gae_lambda
        rewards = self._scaled(kept["rewards"].view(-1, slots), discounts)
        bootstraps = discounts * (1 - traces) * values.view(-1, slots)
        returns = linear_scan(rewards + bootstraps, discounts * traces)
        self.storage.returns[:-1] = returns[-self.storage.steps :]
        self.targets["returns"].copy_(returns.flatten())

    def loss(self, batch: Minibatch) -> Loss:
        """Return the sum of the losses on as many kept rows, drawn at random, as the batch has."""
        count, critic, device = len(self.kept["live"]), self.policy.critic, self.storage.device
        rows = torch.randint(count, batch.weights.shape, generator=self.generator, device=device)
        kept = {name: each[rows] for name, each in (self.kept | self.targets).items()}
        policy, states = self._run(kept, "now")

        _, log_probs, features = critic(states, kept["actions"])
        misfit = (self.predict(features) - kept["features"]).square().mean(1) * kept["has_next"]

        # Only Q's slope along the action reaches the actor, so its loss cannot change the critic.
        actions = self._draw(policy)
        probe = actions.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(critic(states.detach(), probe)[0].sum(), probe)
        entropy, wanted = policy.entropy().sum(1), self.entropy * actions.shape[1]
        kl = Normal(kept["mean"], kept["log_std"]).kl(policy).sum(1)
        alpha, beta = self.log_multipliers.exp().unbind()
        gain = (slopes * actions).sum(1) + alpha.detach() * entropy

        metrics = batch._replace(weights=kept["live"].float()).means(
            value_loss=-(critic.histogram(kept["returns"]) * log_probs).sum(1),
            prediction_loss=misfit,
            policy_loss=torch.where(kl < self.bound, -gain, beta.detach() * kl),
            dual_loss=alpha * (entropy.detach() - wanted) + beta * (self.bound - kl.detach()),
            entropy=entropy,
            approx_kl=kl,
        )
        loss = metrics["value_loss"] + metrics["prediction_loss"] + metrics["policy_loss"]
        return loss + metrics.pop("dual_loss"), metrics | {"alpha": alpha, "beta": beta}

    def _rollout(self) -> Iterator[tuple[str, Tensor]]:
        """Yield what is kept of the storage's rollout, by name. Each is ``[T, N, ...]``."""
        storage, live = self.storage, self.storage.live[:-1]
        ended = storage.terminated | storage.truncated
        is_final = storage.terminated if self.config.use_proper_time_limits else ended
        yield from {"actions": storage.actions, "rewards": storage.rewards * live}.items()
        yield from {"live": live, "goes_on": live & ~ended, "has_next": ~is_final}.items()
        for part in storage.obs:
            read = partial(_stacks_of, part)
            yield f"now/{part}", self.over_rollout(read)
            yield f"next/{part}", self.over_rollout(read, following=True)

    def _look_ahead(self, rows: slice) -> Tensor:
        """Note the policy at B kept rows and their next features. Return their next ``[B]`` Q."""
        kept = {name: each[rows] for name, each in self.kept.items()}
        old, _ = self._run(kept, "now")
        following, states = self._run(kept, "next")
        values, _, features = self.policy.critic(states, self._draw(following))
        for name, new in {"features": features, "mean": old.mean, "log_std": old.log_std}.items():
            self.targets[name][rows] = new
        return cast(Tensor, values)

    def _run(self, kept: dict[str, Tensor], when: str) -> tuple[SquashedNormal, Tensor]:
        """Return the policy at B kept rows or at their next states, and the critic's inputs."""
        obs = {part: kept[f"{when}/{part}"] for part in self.storage.obs}
        nothing = kept["actions"][:, :0]  # there is no mask and no memory
        inputs = PolicyInput(obs, ~kept["live"], nothing, nothing)
        for_actor, for_critic, _ = self.policy.encode(inputs)
        return self.policy.continuous(self.policy.actor(for_actor), for_actor), for_critic

    def _draw(self, policy: SquashedNormal) -> Tensor:
        shape, device = policy.mean.shape, self.storage.device
        return policy.sample(torch.randn(shape, generator=self.generator, device=device))

    def _scaled(self, rewards: Tensor, discounts: Tensor) -> Tensor:
        """Scale ``[steps, N]`` rewards so that the largest return, continued for ever, is 1."""
        largest = linear_scan(rewards, discounts).abs().max().clamp(min=1e-30)
        shared = distributed.all_reduce_sum(largest) / distributed.world_size()
        return rewards / shared * (1 - self.config.gamma ** len(rewards))


def _stacks_of(part: str, inputs: PolicyInput) -> Tensor:
    return inputs.obs[part]
