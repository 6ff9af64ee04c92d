"""Generative adversarial imitation (Ho and Ermon 2016), as a transform of the rewards."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from a2c_ppo_acktr.algo.optimiser import TorchOptimiser
from a2c_ppo_acktr.config.views import GailConfig
from a2c_ppo_acktr.core.types import GroupSpec, Metrics, State, Trajectory
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.maths.moments import weighted_mean
from a2c_ppo_acktr.policy.action_scale import ActionScale
from a2c_ppo_acktr.policy.encoders import build_encoder
from a2c_ppo_acktr.policy.layers import mlp
from a2c_ppo_acktr.policy.normaliser import ObservationNormaliser
from a2c_ppo_acktr.rollout.frames import FrameRing
from a2c_ppo_acktr.rollout.storage import ROWS_AT_ONCE, RolloutStorage

_ACTION, _NEXT = "action", "next/"
_WARM_UP_UPDATES = 10
_LENGTH_MEMORY = 0.8  # the share of its past that the policy's episode length keeps in an update
_LENGTH_WEIGHT = 2.0


class Discriminator(nn.Module):
    """Gives ``[B]`` logits that are high for the expert's steps. It sees what the actor sees."""

    bounds: Tensor

    def __init__(
        self, spec: GroupSpec, scaler: ObservationNormaliser, config: GailConfig, scale: ActionScale
    ) -> None:
        super().__init__()
        self._scale = scaler.forward  # not a submodule: the statistics are the policy's
        self._choices, self._sees_actions = spec.actions.choices, config.gail_input == "action"
        self.parts = [part for part in spec.parts if not part.critic_only]
        shapes = {part.name: scaler.shape(part) for part in self.parts}
        if self._sees_actions:
            shapes[_ACTION] = (spec.actions.outputs,)
        else:
            shapes |= {_NEXT + name: shape for name, shape in shapes.items()}
        self.encoder, width = build_encoder(shapes, config.cnn)
        self.head = mlp(width, config.gail_hidden_sizes, 1, "tanh")
        bounds = torch.from_numpy(ActionCodec(spec.action_space).continuous_bounds())
        rows = scale.to_policy(pad(bounds, (len(self._choices), 0)))
        self.register_buffer("bounds", rows[:, len(self._choices) :], persistent=False)

    def inputs(self, ring: FrameRing, rows: Tensor) -> dict[str, Tensor]:
        """Return the scaled observations at ``[B]`` rows, with their actions or what came next."""
        inputs = self._scale(ring.stacks(rows))
        if not self._sees_actions:
            later = self._scale(ring.next_stacks(rows))
            return inputs | {_NEXT + name: each for name, each in later.items()}
        actions = ring.actions[rows]
        columns = [
            (actions[:, column, None] == torch.arange(options, device=rows.device)).float()
            for column, options in enumerate(self._choices)
        ]
        # As the environment got them: an action beyond its bounds would give the policy away.
        columns.append(actions[:, len(columns) :].clamp(self.bounds[0], self.bounds[1]))
        return inputs | {_ACTION: torch.cat(columns, 1)}

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.head(self.encoder(inputs))[:, 0]


def imitation_reward(logits: Tensor, kind: str) -> Tensor:
    """Return ``-log(1 - D)`` for ``positive``, else ``log D - log(1 - D)``. D is sigmoid(logit)."""
    return softplus(logits) if kind == "positive" else logits


class LengthBalance:
    """Shifts rewards so that ending an episode is as attractive as it was for the expert.

    A positive reward pays for staying alive, and a negative one for ending, whatever was shown
    (Kostrikov et al. 2019). So a step's mean reward is set by how the episodes' lengths compare:

        2 log(the expert's mean length / the policy's)
    """

    def __init__(self, demonstrations: list[Trajectory], device: torch.device) -> None:
        first = torch.cat([each.first for each in demonstrations])
        self._expert_length = len(first) / max(int(first.sum()), 1)
        self.counts = torch.zeros(2, device=device)  # of the policy's recent steps, and their ends

    def shifted(self, rewards: Tensor, ended: Tensor, live: Tensor) -> Tensor:
        """Count a rollout, and return its shifted rewards. All three are ``[T, N]``."""
        self.counts.mul_(_LENGTH_MEMORY).add_(torch.stack([live.sum(), (ended & live).sum()]))
        steps, ends = self.counts.unbind()
        # With one episode of the expert's length counted in, so that it is always finite.
        ratio = (ends + 1) / (steps / self._expert_length + 1)
        return rewards - weighted_mean(rewards, live.float()) + _LENGTH_WEIGHT * ratio.log()


class Gail:
    """Trains the discriminator on each rollout, then lets it set that rollout's rewards."""

    def __init__(
        self,
        discriminator: Discriminator,
        storage: RolloutStorage,
        demonstrations: list[Trajectory],
        config: GailConfig,
        generator: torch.Generator,
    ) -> None:
        self.discriminator, self._storage, self._config = discriminator, storage, config
        self._generator = generator
        self._optimiser = TorchOptimiser(discriminator, "adam", eps=1e-8)
        parts, stack, device = discriminator.parts, storage.frame_stack, storage.device
        # Every n-th step, from a different start in each episode.
        usable = torch.cat(
            [
                torch.arange(len(each.first)) % config.gail_subsample
                == (7 * index) % min(config.gail_subsample, len(each.first))
                for index, each in enumerate(demonstrations)
            ]
        )
        self._expert = FrameRing.holding(demonstrations, usable, parts, stack, device)
        steps = max(storage.steps, config.gail_replay // storage.slots)
        self._played = FrameRing(
            parts, storage.actions.shape[2], steps, storage.slots, stack, device
        )
        self._batches = max(
            1, min(int(usable.sum()), storage.rewards.numel()) // config.gail_batch_size
        )
        self._updates = 0
        is_balanced = config.gail_reward == "balanced"
        self._balance = LengthBalance(demonstrations, device) if is_balanced else None
        owners = self, self._played, self._expert
        self._learn = storage.engine.jit(
            lambda _: self.learn(), "the discriminator's step", *owners
        )

    def apply(self) -> Metrics:
        config, storage = self._config, self._storage
        live = storage.live[:-1]
        rows = self._played.add(*storage.frames_with_history(), storage.actions, live)
        warming_up = self._updates < _WARM_UP_UPDATES
        epochs = config.gail_warmup_epoch if warming_up else config.gail_epoch
        self._updates += 1
        loss, accuracy = self._learn.each(live.new_zeros(epochs * self._batches)).mean(0)
        with torch.no_grad():
            logits = [
                self.discriminator(self.discriminator.inputs(self._played, piece))
                for piece in rows.split(ROWS_AT_ONCE)
            ]
        verdicts = imitation_reward(torch.cat(logits), config.gail_reward).view_as(live)
        ended = storage.terminated | storage.truncated
        storage.rewards.copy_(
            self._balance.shifted(verdicts, ended, live) if self._balance else verdicts
        )
        return {
            "imitation_reward": weighted_mean(verdicts, live.float()),
            "discriminator_loss": loss,
            "discriminator_accuracy": accuracy,
        }

    def learn(self) -> Tensor:
        """Take one step on the cross-entropy and the penalty. Return the former and accuracy."""
        config, size = self._config, self._config.gail_batch_size
        expert, played = (
            self.discriminator.inputs(ring, ring.sample(size, self._generator))
            for ring in (self._expert, self._played)
        )
        logits = self.discriminator(
            {name: torch.cat([expert[name], played[name]]) for name in expert}
        )
        margins = torch.cat([logits[:size], -logits[size:]])
        loss = softplus(-margins).sum() / size
        penalty = self._slope_penalty(expert, played) if config.gail_gradient_penalty else 0
        self._optimiser.step(loss + config.gail_gradient_penalty * penalty, config.gail_lr)
        return torch.stack([loss.detach(), (margins > 0).float().mean()])

    def _slope_penalty(self, expert: dict[str, Tensor], played: dict[str, Tensor]) -> Tensor:
        """Return ``max(0, slope - 1)²`` between expert and policy steps (Petzka et al. 2018).

        Penalising gentle slopes too would lock in whichever direction the first weights chose,
        since turning round means passing through 0.
        """
        size = self._config.gail_batch_size
        shares = torch.rand(size, generator=self._generator, device=self._storage.device)
        between = {
            name: each.lerp(played[name], shares.view(-1, *[1] * (each.dim() - 1))).requires_grad_()
            for name, each in expert.items()
        }
        slopes = torch.autograd.grad(
            self.discriminator(between).sum(), list(between.values()), create_graph=True
        )
        return (
            (torch.cat([each.flatten(1) for each in slopes], 1).norm(dim=1) - 1)
            .relu()
            .square()
            .mean()
        )

    def state_dict(self) -> State:
        return {
            "updates": self._updates,
            "discriminator": dict(self.discriminator.state_dict()),
            "optimiser": self._optimiser.state_dict(),
            "replay": self._played.state_dict() if self._has_replay else self._played.head,
        } | ({"lengths": self._balance.counts} if self._balance else {})

    def load_state_dict(self, state: State) -> None:
        self._updates = state["updates"]
        self.discriminator.load_state_dict(state["discriminator"])
        self._optimiser.load_state_dict(state["optimiser"])
        if self._balance:
            self._balance.counts.copy_(state["lengths"])
        if self._has_replay:
            self._played.load_state_dict(state["replay"])
        else:  # the next rollout replaces all that it holds
            self._played.head = state["replay"]

    @property
    def _has_replay(self) -> bool:
        return self._config.gail_replay > self._storage.rewards.numel()
