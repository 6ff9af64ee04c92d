"""Players for groups of agents: the dead cost nothing, and a large crowd is never stored whole."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from a2c_ppo_acktr.contracts import State
from a2c_ppo_acktr.maths.distributions import draw_noise
from a2c_ppo_acktr.players.rollout import Player, TorchActor
from a2c_ppo_acktr.storage.rollout import ROWS_AT_ONCE
from a2c_ppo_acktr.transport.packet import Packet


class LivingActor(TorchActor):
    """Runs the policy on live slots only, a chunk at a time."""

    def act(self, step: int, columns: slice) -> np.ndarray:
        storage = self._storage
        for column in (storage.actions, storage.log_probs, storage.values, storage.memory[1:]):
            column[step, columns] = 0
        rows = storage.row_numbers[step, columns][storage.live[step, columns]]
        for chunk in rows.split(storage.rows_at_once) if len(rows) else ():
            self.choose(chunk)
        # A copy, since groups that share a policy share its download buffer too.
        return np.array(self._download(storage.actions[step, columns]))

    def refresh_statistics(self) -> None:
        storage = self._storage
        steps = max(1, 16 * ROWS_AT_ONCE // storage.slots)  # the sums are made in float64
        for start in range(1, storage.steps + 1, steps):
            rows = slice(start, start + steps)
            frames = {name: part[rows] for name, part in storage.obs.items()}
            self._policy.scaler.observe(frames, storage.live[rows])


class ForgetfulPlayer(Player):
    """Acts for every slot, from a storage of one step that each packet overwrites."""

    def begin(self) -> None:
        """Noise is drawn step by step."""

    def record(self, packet: Packet, row: int, columns: slice) -> None:
        self.storage.make_room(columns)
        self.link.upload(packet, self.storage.history, columns)

    def act(self, step: int, columns: slice) -> Any:
        if self.noise is not None:
            draw_noise(self.storage.noise[0, columns], self.storage.spec.actions, self.noise)
        return self.actor.act(0, columns)

    def recount(self, columns: slice) -> None:
        """Its steps teach nobody, so they are not counted."""


@dataclass(eq=False)
class SubsetPlayer(Player):
    """``everyone`` acts, and the storage keeps the steps of the ``chosen`` slots, in order."""

    everyone: ForgetfulPlayer
    chosen: np.ndarray

    def __post_init__(self) -> None:
        self._chosen_on_device = torch.from_numpy(self.chosen).to(self.device)

    def begin(self) -> None:
        """``everyone`` draws the noise."""

    def record(self, packet: Packet, row: int, columns: slice) -> None:
        self.everyone.record(packet, row, columns)
        self._count(packet, columns)
        kept, storage = self._kept(columns), self.storage
        latest = self.everyone.storage.records[storage.history]
        storage.records[storage.history + row, kept] = latest[self._chosen_on_device[kept]]
        slots = self.chosen[kept] - columns.start
        if len(cut := packet.truncated[slots].nonzero()[0]):
            storage.add_finals(row - 1, kept.start + cut, packet.final_records[slots[cut]])

    def act(self, step: int, columns: slice) -> Any:
        actions = self.everyone.act(step, columns)
        kept, ours, theirs = self._kept(columns), self.storage, self.everyone.storage
        slots = self._chosen_on_device[kept]
        ours.actions[step, kept] = theirs.actions[0, slots]
        ours.log_probs[step, kept] = theirs.log_probs[0, slots]
        ours.values[step, kept] = theirs.values[0, slots]
        ours.memory[step + 1, kept] = theirs.memory[1, slots]
        return actions

    def clear(self) -> None:
        self.everyone.clear()
        super().clear()

    def recount(self, columns: slice) -> None:
        self._live[columns.start] = int(self.everyone.storage.live[0, columns].sum())

    def state_dict(self) -> State:
        return super().state_dict() | {"everyone": self.everyone.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.everyone.load_state_dict(state["everyone"])

    def _kept(self, columns: slice) -> slice:
        """The storage's columns for the chosen among these slots."""
        return slice(*np.searchsorted(self.chosen, [columns.start, columns.stop]).tolist())
