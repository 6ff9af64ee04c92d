"""The player for games in which an agent may wait for its next turn, or for its last reward."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.core.types import RolloutStats, State
from a2c_ppo_acktr.rollout.multi_agent import MaskedActor
from a2c_ppo_acktr.rollout.player import RolloutPlayer
from a2c_ppo_acktr.transport.packet import Packet


@dataclass(eq=False)
class TurnPlayer(RolloutPlayer):
    """Stores each slot's own steps one after another, and nothing while the slot waits.

    So frames, memories and returns work as they do for one agent. A slot that has waited fills
    fewer rows. After the rollout its column is shifted to end at the last row, and the rows before
    its first step are not live. If the action of that last row has been taken already, the step
    is finished, and learned from, in a later rollout.
    """

    actor: MaskedActor

    def __post_init__(self) -> None:
        storage = self.storage
        self._decisions = storage.actions, storage.log_probs, storage.values, storage.memory[1:]
        self._finals: list[tuple[np.ndarray, ...]] = []  # slots, their steps and their records
        self._row = 0  # where a slot that never waited would be
        self._latest = np.zeros(storage.slots, np.int64)  # the row of each slot's latest record
        self._to_move = np.zeros(storage.slots, bool)
        self._unfinished = [torch.zeros_like(each[0]) for each in self._decisions]

    def begin(self) -> None:
        super().begin()
        self._latest[:] = 0
        for column, unfinished in zip(self._decisions, self._unfinished, strict=True):
            column.zero_()[0] = unfinished

    def record(self, packet: Packet, row: int, columns: slice) -> None:
        self._count(packet, columns)
        self._row, self._to_move[columns] = row, packet.live
        news = (packet.live | packet.terminated | packet.truncated).nonzero()[0]
        self._latest[columns.start + news] += row > 0
        records = self.storage.records[self.storage.history :].flatten(0, 1)
        records[self._rows(columns.start + news)] = self._upload(packet.records[news])
        if len(cut := packet.truncated.nonzero()[0]):
            slots = columns.start + cut
            self._finals.append((slots, self._latest[slots] - 1, packet.final_records[cut]))

    def act(self, step: int, columns: slice) -> np.ndarray:
        slots = np.arange(columns.start, columns.stop)
        self.actor.act_at(self._rows(slots[self._to_move[columns]]))
        actions = self.storage.actions.flatten(0, 1)[self._rows(slots)]
        return np.array(self.link.download(self.actor.scale.to_env(actions)))

    def pop_stats(self) -> RolloutStats:
        self._align()
        return super().pop_stats()

    def clear(self) -> None:
        super().clear()
        self.__post_init__()
        self.storage.action_mask.fill_(True)  # so that a softmax stays finite in empty slots

    def recount(self, columns: slice) -> None:
        self._live[columns.start] = int(self._to_move[columns].sum())

    def state_dict(self) -> State:
        waits = self.storage.live[0].cpu() & ~torch.from_numpy(self._to_move)
        unfinished = {"waits": waits, "unfinished": self._unfinished} if waits.any() else {}
        return super().state_dict() | unfinished

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._to_move[:] = self.storage.live[0].cpu().numpy()
        if "waits" in state:
            self._to_move[state["waits"].numpy()] = False
            self._unfinished = [each.to(self.device) for each in state["unfinished"]]

    def _align(self) -> None:
        """Shift each column so that its latest record lies in the last row that was played."""
        storage, delays = self.storage, self._row - self._latest
        for cut, steps, records in self._finals:
            storage.add_finals(steps + delays[cut], cut, records)
        self._finals.clear()
        slots, latest, delay = map(self._upload, (np.arange(storage.slots), self._latest, delays))
        delayed = self._upload(delays.nonzero()[0])
        for column, unfinished in zip(self._decisions, self._unfinished, strict=True):
            unfinished.zero_()[delayed] = column[latest[delayed], delayed]
        if not len(delayed):
            return
        times = torch.arange(len(storage.records), device=self.device)[:, None] - delay
        for column in (storage.records, storage.memory, *self._decisions[:3]):
            column.copy_(column[times[: len(column)].clamp(min=0), slots])
        is_early = times[: storage.steps] < 0
        for column in (storage.live[:-1], storage.rewards, storage.terminated, storage.truncated):
            column.masked_fill_(is_early, 0)

    def _rows(self, slots: np.ndarray) -> Tensor:
        """Return the row numbers of these slots' latest records."""
        return self._upload(self._latest[slots] * self.storage.slots + slots)

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
