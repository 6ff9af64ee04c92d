"""Players for groups of agents: the dead cost nothing, and a large crowd is never stored whole."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import GroupSpec, RolloutStats, State
from a2c_ppo_acktr.engines.jit import with_last_repeated
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.rollout.player import RolloutPlayer, TorchActor
from a2c_ppo_acktr.rollout.storage import ROWS_AT_ONCE
from a2c_ppo_acktr.transport.packet import Packet


class MaskedActor(TorchActor):
    """Runs the policy on live slots only, a chunk at a time."""

    skipped: Tensor | None = None  # ``[N]`` flags of the slots that another actor plays

    def act(self, step: int, columns: slice) -> np.ndarray:
        storage = self._storage
        for column in (storage.actions, storage.log_probs, storage.values):
            column[step, columns] = 0
        storage.memory[step + 1, columns] = storage.memory[step, columns]  # of those that wait
        live = storage.live[step, columns]
        live = live if self.skipped is None else live & ~self.skipped[columns]
        self.act_at(storage.row_numbers[step, columns][live])
        # A copy, since groups that share a policy share its download buffer too.
        return np.array(self._download(self.scale.to_env(storage.actions[step, columns])))

    def act_at(self, rows: Tensor) -> None:
        """Choose and store the actions at ``[B]`` row numbers."""
        for chunk in rows.split(self._storage.rows_at_once) if len(rows) else ():
            self.choose(chunk)

    @staticmethod
    def _pad(rows: Tensor) -> list[Tensor]:
        """Pad ``[B]`` rows by repeating the last, whose action is then simply stored twice."""
        return [with_last_repeated(rows)]

    def _add_observations(self, _: object) -> None:
        storage = self._storage
        steps = max(1, 16 * ROWS_AT_ONCE // storage.slots)  # the sums are made in float64
        for start in range(1, storage.steps + 1, steps):
            rows = slice(start, start + steps)
            frames = {name: part[rows] for name, part in storage.obs.items()}
            self._policy.scaler.observe(frames, storage.live[rows])


class InferencePlayer(RolloutPlayer):
    """Acts for every slot, from a storage of one step that each packet overwrites."""

    actor: MaskedActor

    def begin(self) -> None:
        """Do nothing, since ``act`` draws the noise step by step."""

    def record(self, packet: Packet, row: int, columns: slice) -> None:
        self.storage.make_room(columns)
        self.link.upload(packet, self.storage.history, columns)

    def act(self, step: int, columns: slice) -> Any:
        if self.noise is not None:
            is_held = step % self.storage.spec.actions.hold > 0
            self.actor.draw_noise(self.noise, columns.start, columns.stop, is_held)
        return self.actor.act(0, columns)

    def recount(self, columns: slice) -> None:
        """Do nothing, since nobody learns from its steps."""


class SubsetPlayer(RolloutPlayer):
    """Learns from only the ``chosen`` slots, which ``own`` plays. ``everyone`` plays the others."""

    def __init__(self, own: RolloutPlayer, everyone: InferencePlayer, chosen: np.ndarray) -> None:
        super().__init__(own.storage, own.link, own.actor, own.noise)
        self.own, self.everyone, self.chosen = own, everyone, chosen
        self._packets: dict[int, Packet] = {}  # of the chosen, by a lane's first column
        everyone.actor.skipped = torch.from_numpy(
            np.isin(np.arange(everyone.storage.slots), chosen)
        ).to(self.device)

    def begin(self) -> None:
        self.own.begin()
        self.everyone.begin()

    def record(self, packet: Packet, row: int, columns: slice) -> None:
        self.everyone.record(packet, row, columns)
        self._count(packet, columns)
        kept, slots = self._kept(columns)
        if not len(slots):
            return
        if columns.start not in self._packets:
            self._packets[columns.start] = Packet.over(self.storage.spec, len(slots))
        own = self._packets[columns.start]
        own.records[:] = packet.records[slots]
        own.final_records[own.truncated] = packet.final_records[slots[own.truncated]]
        self.own.record(own, row, kept)

    def act(self, step: int, columns: slice) -> Any:
        actions = self.everyone.act(step, columns)
        kept, slots = self._kept(columns)
        if len(slots):
            actions[slots] = self.own.act(step, kept)
        return actions

    def pop_stats(self) -> RolloutStats:
        self.own.pop_stats()  # every slot's steps are counted here
        return super().pop_stats()

    def clear(self) -> None:
        self.everyone.clear()
        self.own.clear()
        self._live.clear()

    def recount(self, columns: slice) -> None:
        self._live[columns.start] = int(self.everyone.storage.live[0, columns].sum())

    def state_dict(self) -> State:
        return self.own.state_dict() | {"everyone": self.everyone.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.own.load_state_dict(state)
        self.everyone.load_state_dict(state["everyone"])

    def close(self) -> None:
        self.everyone.close()
        self.own.close()

    def _kept(self, columns: slice) -> tuple[slice, np.ndarray]:
        """Return the storage's columns for the chosen among these slots, and their packet rows."""
        kept = slice(*np.searchsorted(self.chosen, [columns.start, columns.stop]).tolist())
        return kept, self.chosen[kept] - columns.start


class Opponent:
    """Plays a group that does not learn.

    It acts at random with probability ``epsilon``. Otherwise it follows ``policy``, or without one
    it takes the action that does nothing.
    """

    def __init__(
        self,
        spec: GroupSpec,
        epsilon: float,
        seed: int,
        policy: InferencePlayer | None = None,
        weights_sha256: str | None = None,
    ) -> None:
        self._spec, self._epsilon, self._seed, self._policy = spec, epsilon, seed, policy
        self.weights_sha256 = weights_sha256
        self.device = policy.device if policy else torch.device("cpu")
        self._bounds = ActionCodec(spec.action_space).continuous_bounds()
        self._allowed = np.ones((spec.slots, spec.actions.logits * spec.actions.masked), bool)
        self._random = np.random.default_rng(seed)

    def begin(self) -> None:
        """Do nothing, since ``act`` draws the random numbers step by step."""

    def record(self, packet: Packet, row: int, columns: slice) -> None:
        self._allowed[columns] = packet.action_mask
        if self._policy:
            self._policy.record(packet, row, columns)

    def act(self, step: int, columns: slice) -> np.ndarray:
        if self._epsilon == 1:
            return self._random_actions(self._allowed[columns])
        if not self._policy:
            return np.tile(
                np.array(self._spec.still_action, "f4"), (len(self._allowed[columns]), 1)
            )
        actions: np.ndarray = self._policy.act(step, columns)
        if self._epsilon:
            stray = self._random.random(len(actions)) < self._epsilon
            actions[stray] = self._random_actions(self._allowed[columns][stray])
        return actions

    def pop_stats(self) -> RolloutStats:
        return RolloutStats()

    def clear(self) -> None:
        """Start the random numbers again too, so that every evaluation meets the same play."""
        self._random = np.random.default_rng(self._seed)
        if self._policy:
            self._policy.clear()
            if self._policy.noise:
                self._policy.noise.manual_seed(self._seed)

    def recount(self, columns: slice) -> None:
        """Do nothing, since nobody learns from its steps."""

    def state_dict(self) -> State:
        policy = self._policy
        return {
            "weights_sha256": self.weights_sha256,
            "random": self._random.bit_generator.state,
            "allowed": torch.tensor(self._allowed),
            "policy": policy and policy.state_dict(),
            "noise": {self.device.type: policy.noise.get_state()}
            if policy and policy.noise
            else {},
        }

    def load_state_dict(self, state: State) -> None:
        if state["weights_sha256"] != self.weights_sha256:
            raise UsageError("A --group-policy has changed since the run began. Put it back.")
        self._random.bit_generator.state = state["random"]
        self._allowed[...] = state["allowed"].numpy()
        if self._policy:
            self._policy.load_state_dict(state["policy"])
            if self._policy.noise and self.device.type in state["noise"]:
                self._policy.noise.set_state(state["noise"][self.device.type])

    def close(self) -> None:
        if self._policy:
            self._policy.close()

    def _random_actions(self, allowed: np.ndarray) -> np.ndarray:
        """Draw uniformly from the allowed options and within the bounds, or else from a normal."""
        layout, random, count = self._spec.actions, self._random, len(allowed)
        choices = len(layout.choices)
        actions = np.empty((count, layout.width), np.float32)
        if layout.masked:
            draws = np.where(allowed, random.random(allowed.shape), -1)
            for column, options in enumerate(np.split(draws, np.cumsum(layout.choices)[:-1], 1)):
                actions[:, column] = options.argmax(1)
        elif choices:
            actions[:, :choices] = random.integers(layout.choices, size=(count, choices))
        for column, (low, high) in enumerate(self._bounds.T, choices):
            is_bounded = np.isfinite([low, high]).all()
            actions[:, column] = (
                random.uniform(low, high, count) if is_bounded else random.normal(size=count)
            )
        return actions
