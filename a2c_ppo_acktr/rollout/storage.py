"""The rollout: what the slots did for T steps, and what was made of it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.types import GroupSpec, PolicyInput, State
from a2c_ppo_acktr.maths.returns import advantages
from a2c_ppo_acktr.rollout.frames import push_frame, stack_frames
from a2c_ppo_acktr.rollout.samplers import sequence_minibatches
from a2c_ppo_acktr.transport.device import TensorLayout
from a2c_ppo_acktr.transport.packet import RecordLayout, observation_views

ROWS_AT_ONCE = 1024  # through a network outside a minibatch; bounds the memory that images take
_ROWS_AT_ONCE_ON_A_GPU = 32_768


class Minibatch(NamedTuple):
    inputs: PolicyInput
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    returns: Tensor
    advantages: Tensor
    weights: Tensor  # 0 for a row that is not live, or is padding

    def means(self, **per_row: Tensor) -> dict[str, Tensor]:
        """The mean of each ``[B]`` tensor over the rows that count."""
        # Over an average rank's rows, so that the ranks' mean gradient is that of all the rows.
        total = distributed.all_reduce_sum(self.weights.sum())
        count = total.clamp(min=1) / distributed.world_size()
        return {name: (rows * self.weights).sum() / count for name, rows in per_row.items()}


class RolloutStorage:
    """Allocated once, on the training device.

    ``records`` holds the packets as they came, after ``frame_stack - 1`` rows of history.
    ``obs``, ``first``, ``live``, ``action_mask`` and ``memory`` are ``[T+1, N]``: the inputs of
    each step, and of the step that opens the next rollout. The outcomes are ``[T, N]``.
    """

    def __init__(
        self,
        spec: GroupSpec,
        steps: int,
        device: torch.device,
        frame_stack: int = 1,
        memory_size: int = 0,
    ) -> None:
        self.spec, self.steps, self.slots, self.device = spec, steps, spec.slots, device
        self.frame_stack = frame_stack
        self.history = frame_stack - 1
        self.layout, self._tensors = RecordLayout(spec), TensorLayout(spec)
        is_roomy = device.type == "cuda" and not spec.has_screens
        self.rows_at_once = _ROWS_AT_ONCE_ON_A_GPU if is_roomy else ROWS_AT_ONCE

        def zeros(length: int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(length, self.slots, *shape, dtype=dtype, device=device)

        self.records = zeros(self.history + steps + 1, self.layout.size, dtype=torch.uint8)
        self.memory = zeros(steps + 1, memory_size)
        self.values = zeros(steps + 1)
        self.returns = zeros(steps + 1)
        self.advantages = zeros(steps)
        self.final_values = zeros(steps)  # apart from the rewards, which transforms may replace
        self.actions = zeros(steps, spec.actions.width)
        self.log_probs = zeros(steps)
        self.noise = zeros(steps, spec.actions.noise_width)

        fields = self._tensors.views(self.records)
        inputs = {name: view[self.history :] for name, view in fields.items()}
        self.obs: dict[str, Tensor] = observation_views(inputs)
        self.first, self.live = inputs["first"], inputs["live"]
        self.action_mask = inputs["action_mask"]
        self.scores, self.lengths = inputs["score"], inputs["length"]  # of the game so far
        self.rewards = inputs["reward"][1:]
        self.terminated, self.truncated = inputs["terminated"][1:], inputs["truncated"][1:]
        self._flat = self._tensors.views(self.records.flatten(0, 1))
        self._frames: dict[str, Tensor] = observation_views(self._flat)
        self.row_numbers = torch.arange((steps + 1) * self.slots, device=device).view(
            -1, self.slots
        )
        self._finals: list[tuple[np.ndarray, np.ndarray]] = []

    @staticmethod
    def bytes_needed(spec: GroupSpec, steps: int, frame_stack: int, memory_size: int) -> int:
        per_input = 4 * (memory_size + 2) + 8
        per_outcome = 4 * (3 + spec.actions.width + spec.actions.noise_width)
        records = (steps + frame_stack) * RecordLayout(spec).size
        return spec.slots * (records + (steps + 1) * per_input + steps * per_outcome)

    def inputs(self, rows: Tensor) -> PolicyInput:
        """Gather what the policy saw at ``[B]`` rows, or at ``[L, B]`` sequences of them."""
        stored = rows.flatten() + self.history * self.slots
        first = self._flat["first"]
        return PolicyInput(
            obs={
                name: stack_frames(frames, first, stored, self.slots, self.frame_stack)
                for name, frames in self._frames.items()
            },
            first=first[stored],
            action_mask=self._flat["action_mask"][stored],
            memory=self.memory.flatten(0, 1)[rows if rows.dim() == 1 else rows[0]],
        )

    def frames_with_history(self) -> tuple[dict[str, Tensor], Tensor]:
        """Return every stored frame, ``[history + T + 1, N]``, and which follow no live step."""
        fields = self._tensors.views(self.records)
        return observation_views(fields), fields["first"] | ~fields["live"]

    def add_finals(self, step: int, slots: np.ndarray, records: np.ndarray) -> None:
        """Keep the final observations of slots that this step truncated, on the host for now."""
        self._finals.append((step * self.slots + slots, records))

    def final_records(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The truncated rows, and the record that holds each one's final observation."""
        if not self._finals:
            return None
        rows, records = map(np.concatenate, zip(*self._finals, strict=True))
        return rows, records

    def final_inputs(self) -> tuple[Tensor, PolicyInput] | None:
        """Return the truncated rows, and what the policy would have seen after each."""
        if not (finals := self.final_records()):
            return None
        rows, records = (torch.from_numpy(x).to(self.device, non_blocking=True) for x in finals)
        frames, before = observation_views(self._tensors.views(records)), self.inputs(rows)
        return rows, before._replace(
            obs={name: push_frame(before.obs[name], frames[name]) for name in frames},
            first=torch.zeros_like(before.first),
            memory=self.memory.flatten(0, 1)[rows + self.slots],
        )

    def compute_returns(self, gamma: float, gae_lambda: float) -> None:
        """Fill ``advantages`` and ``returns`` from the rewards and both kinds of value."""
        ended = self.terminated | self.truncated | ~self.live[:-1]
        estimate = advantages(
            self.rewards, self.values, self.final_values, ended, gamma, gae_lambda
        )
        torch.mul(estimate, self.live[:-1], out=self.advantages)
        self.returns.copy_(self.values)[:-1] += self.advantages

    def rows_to_value(self, every_step: bool) -> tuple[Tensor, ...]:
        """Return chunks of the extra slot's rows, or of all."""
        steps = slice(0 if every_step else -1, None)
        rows = self.row_numbers[steps]
        rows = rows[self.live[steps]] if self.spec.sparse_live else rows.flatten()
        return rows.split(self.rows_at_once) if len(rows) else ()

    def minibatches(
        self, count: int, generator: torch.Generator | None, chunk_length: int = 1
    ) -> Iterator[Minibatch]:
        """Yield exactly ``count`` shuffled minibatches that together hold every row once."""
        return (
            self.minibatch(*each) for each in self.minibatch_indices(count, generator, chunk_length)
        )

    def minibatch_indices(
        self, count: int, generator: torch.Generator | None, chunk_length: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the arguments of each ``minibatch``. Among agents, the dead are left out."""
        wanted = self.live[:-1] if self.spec.sparse_live else None
        return sequence_minibatches(
            self.steps, self.slots, chunk_length, count, generator, self.device, wanted
        )

    def minibatch(self, sequences: Tensor, real: Tensor) -> Minibatch:
        rows = sequences.flatten()
        columns = (self.actions, self.log_probs, self.values, self.returns, self.advantages)
        actions, log_probs, values, returns, estimates = (
            column.flatten(0, 1).index_select(0, rows) for column in columns
        )
        weights = (self._flat["live"][rows + self.history * self.slots] & real.flatten()).float()
        return Minibatch(
            self.inputs(sequences), actions, log_probs, values, returns, estimates, weights
        )

    def make_room(self, columns: slice) -> None:
        """Age these slots by a step, so that their next packet can be written as step 0."""
        for row in range(self.history):
            self.records[row, columns] = self.records[row + 1, columns]
        self.memory[0, columns] = self.memory[1, columns]

    def after_update(self) -> None:
        """Make the extra slot, and the frames before it, the start of the next rollout."""
        kept = self.records[self.steps :]
        self.records[: self.frame_stack] = kept.clone() if self.steps < self.frame_stack else kept
        if self.memory.numel():
            self.memory[0] = self.memory[-1]
        if self._finals:
            self._finals.clear()
            self.final_values.zero_()

    def clear(self) -> None:
        self.after_update()
        self.records.zero_()
        self.memory.zero_()

    def state_dict(self) -> State:
        """All that outlasts ``after_update``."""
        return {
            "records": self.records[: self.frame_stack].clone(),
            "memory": self.memory[0].clone(),
        }

    def load_state_dict(self, state: State) -> None:
        self.records[: self.frame_stack] = state["records"]
        self.memory[0] = state["memory"]
