"""The rollout: T steps of N slots, with their values, returns and advantages."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.types import GroupSpec, PolicyInput, State
from a2c_ppo_acktr.engines.jit import Engine
from a2c_ppo_acktr.maths.returns import advantages
from a2c_ppo_acktr.rollout.columns import Columns, require_rows
from a2c_ppo_acktr.rollout.frames import push_frame, stack_frames
from a2c_ppo_acktr.rollout.samplers import minibatch_stacks
from a2c_ppo_acktr.rollout.step_infos import StepInfos
from a2c_ppo_acktr.transport.device import TensorLayout
from a2c_ppo_acktr.transport.packet import RecordLayout, observation_views

ROWS_AT_ONCE = 1024  # through a network outside a minibatch; bounds the memory that images take
_ROWS_AT_ONCE_ON_A_GPU = 32_768

RowFunction = Callable[[PolicyInput], Tensor]  # from B rows of inputs to [B, ...]


class Minibatch(NamedTuple):
    """B rows of the rollout. A tensor is ``[B]``, unless its comment says otherwise."""

    inputs: PolicyInput
    actions: Tensor  # [B, width]
    log_probs: Tensor
    values: Tensor
    returns: Tensor
    advantages: Tensor
    weights: Tensor  # 0 for a row that is not live, or is padding
    columns: Mapping[str, Tensor] = {}  # [B, ...] each

    def means(self, **per_row: Tensor) -> dict[str, Tensor]:
        """Return the mean of each ``[B]`` tensor, ignoring the rows whose weight is 0."""
        # Every rank divides by the same count, so their mean gradient is that of all the rows.
        total = distributed.all_reduce_sum(self.weights.sum())
        count = total.clamp(min=1) / distributed.world_size()
        return {name: (rows * self.weights).sum() / count for name, rows in per_row.items()}


class RolloutStorage:
    """Holds one rollout, in tensors that are allocated once on the training device.

    ``records`` has the packets as they came, after ``frame_stack - 1`` rows of history. Most
    fields are views of it. Step t of slot n has the row number ``t * N + n``.

    ``obs``, ``first``, ``live``, ``action_mask``, ``memory``, ``values`` and ``returns`` are
    ``[T+1, N, ...]``: their last row belongs to the step that opens the next rollout. ``actions``,
    ``log_probs``, ``rewards``, ``terminated``, ``truncated``, ``advantages``, the ``infos`` and the
    ``columns`` are ``[T, N, ...]``.
    """

    def __init__(
        self,
        spec: GroupSpec,
        steps: int,
        device: torch.device,
        frame_stack: int = 1,
        memory_size: int = 0,
        engine: Engine | None = None,
    ) -> None:
        self.engine = engine or Engine(device)  # runs all the code that works on this storage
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
        self.columns = Columns(steps, self.slots, device)

        fields = self._tensors.views(self.records)
        inputs = {name: view[self.history :] for name, view in fields.items()}
        self.obs: dict[str, Tensor] = observation_views(inputs)
        self.first, self.live = inputs["first"], inputs["live"]
        self.action_mask = inputs["action_mask"]
        self.scores, self.lengths = inputs["score"], inputs["length"]  # of the game so far
        self.rewards = inputs["reward"][1:]
        self.terminated, self.truncated = inputs["terminated"][1:], inputs["truncated"][1:]
        self.game_over = inputs["game_over"][1:]
        self.infos = StepInfos(spec.step_info, inputs["step_info"][1:])
        self._flat = self._tensors.views(self.records.flatten(0, 1))
        self._frames: dict[str, Tensor] = observation_views(self._flat)
        self.row_numbers = torch.arange((steps + 1) * self.slots, device=device).view(
            -1, self.slots
        )
        self._finals: list[tuple[np.ndarray, np.ndarray]] = []
        self._padded_finals: tuple[Tensor, Tensor] | None = None
        self._padded_by_size: dict[int, tuple[Tensor, Tensor]] = {}

    @staticmethod
    def bytes_needed(spec: GroupSpec, steps: int, frame_stack: int, memory_size: int) -> int:
        """Return the bytes that a storage of this size would take."""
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
        """Return the ``[history + T + 1, N, ...]`` frames, and flags on the first or dead ones."""
        fields = self._tensors.views(self.records)
        return observation_views(fields), fields["first"] | ~fields["live"]

    def add_finals(self, step: int | np.ndarray, slots: np.ndarray, records: np.ndarray) -> None:
        """Keep the final observations of slots that this step truncated, on the host for now."""
        self._finals.append((step * self.slots + slots, records))

    def pad_finals(self) -> int:
        """Give ``final_inputs`` a fixed shape and place for this rollout, and return their count.

        The last is repeated up to 8, 32, 128 and so on, so that an engine meets only a few shapes.
        """
        if not self._finals:
            return 0
        count = sum(len(rows) for rows, _ in self._finals)
        size = max(1 << ((count - 1).bit_length() | 1), 8)
        padded = self._upload_finals(np.minimum(np.arange(size), count - 1))
        self._padded_finals = self._padded_by_size.setdefault(size, padded)
        for kept, new in zip(self._padded_finals, padded, strict=True):
            kept.copy_(new)
        return size

    def _upload_finals(self, chosen: np.ndarray | slice = slice(None)) -> tuple[Tensor, Tensor]:
        rows, records = (
            torch.from_numpy(np.concatenate(pieces)[chosen]).to(self.device, non_blocking=True)
            for pieces in zip(*self._finals, strict=True)
        )
        return rows, records

    def final_inputs(self) -> tuple[Tensor, PolicyInput] | None:
        """Return the truncated rows, and what the policy would have seen after each."""
        if not self._finals:
            return None
        rows, records = self._padded_finals or self._upload_finals()
        frames, before = observation_views(self._tensors.views(records)), self.inputs(rows)
        return rows, before._replace(
            obs={name: push_frame(before.obs[name], frames[name]) for name in frames},
            first=torch.zeros_like(before.first),
            memory=self.memory.flatten(0, 1)[rows + self.slots],
        )

    def map_steps(self, function: RowFunction, steps: slice) -> Tensor:
        """Return ``function(inputs)`` as ``[steps, N, ...]``, with zeros for rows that are dead."""
        rows, live = self.row_numbers[steps].flatten(), self.live[steps]
        if self.spec.sparse_live:  # the first row is always taken, since a result tells the shape
            rows = rows[live.flatten() | (rows == rows[0])]
        chunks = rows.split(self.rows_at_once)
        results = torch.cat([_checked(function, self.inputs(chunk)) for chunk in chunks])
        if self.spec.sparse_live:
            blank = results.new_zeros(live.numel(), *results.shape[1:])
            results = blank.index_put_((rows - rows[0],), results)
        return _zero_where(~live, results.unflatten(0, live.shape))

    def map_finals(self, function: RowFunction, results: Tensor) -> Tensor:
        """Write ``function(final inputs)`` into the truncated rows of ``[T, N, ...]`` results."""
        if finals := self.final_inputs():
            rows, inputs = finals
            results[rows // self.slots, rows % self.slots] = _checked(function, inputs)
        return results

    def map_following(self, function: RowFunction) -> Tensor:
        """Return ``function`` of what came after each step, as ``[T, N, ...]``.

        After a time limit that is the final observation. After a termination the result is zero.
        """
        results = self.map_steps(function, slice(1, None))
        return self.map_finals(function, _zero_where(self._ended(), results))

    def gae(
        self, rewards: Tensor, values: Tensor, final_values: Tensor, gamma: float, gae_lambda: float
    ) -> Tensor:
        """Return ``[T, N, ...]`` advantages. Of the arguments, ``values`` has T+1 rows."""
        ended, live = _aligned(self._ended(), rewards), _aligned(self.live[:-1], rewards)
        return advantages(rewards, values, final_values, ended, gamma, gae_lambda) * live

    def compute_returns(self, gamma: float, gae_lambda: float) -> None:
        """Fill ``advantages`` and ``returns`` from ``rewards``, ``values`` and ``final_values``."""
        estimate = self.gae(self.rewards, self.values, self.final_values, gamma, gae_lambda)
        self.advantages.copy_(estimate)
        self.returns.copy_(self.values)[:-1] += self.advantages

    def _ended(self) -> Tensor:
        """Return ``[T, N]`` flags of the steps that the next row does not continue."""
        return self.terminated | self.truncated | ~self.live[:-1]

    def rows_to_value(self, every_step: bool) -> tuple[Tensor, ...]:
        """Return the row numbers of the last step, or of every step, in chunks that fit memory."""
        steps = slice(0 if every_step else -1, None)
        rows = self.row_numbers[steps]
        rows = rows[self.live[steps]] if self.spec.sparse_live else rows.flatten()
        return rows.split(self.rows_at_once) if len(rows) else ()

    def minibatches(
        self, count: int, generator: torch.Generator | None, chunk_length: int = 1
    ) -> Iterator[Minibatch]:
        """Yield exactly ``count`` shuffled minibatches that together hold every row once."""
        for stack in self.minibatch_stacks(count, generator, chunk_length):
            yield from map(self.minibatch, *stack)

    def minibatch_stacks(
        self, count: int, generator: torch.Generator | None, chunk_length: int
    ) -> list[tuple[Tensor, Tensor]]:
        """Return stacks of the arguments of ``minibatch``. Among agents, the dead are left out."""
        wanted = self.live[:-1] if self.spec.sparse_live else None
        return minibatch_stacks(
            self.steps, self.slots, chunk_length, count, generator, self.device, wanted
        )

    def minibatch(self, sequences: Tensor, real: Tensor) -> Minibatch:
        """Gather ``[L, B]`` row numbers into ``L * B`` rows. ``real`` is false for padding."""
        rows = sequences.flatten()
        fields = (self.actions, self.log_probs, self.values, self.returns, self.advantages)
        actions, log_probs, values, returns, estimates = (
            field.flatten(0, 1).index_select(0, rows) for field in fields
        )
        weights = (self._flat["live"][rows + self.history * self.slots] & real.flatten()).float()
        columns = {name: own.flatten(0, 1)[rows] for name, own in self.columns.data.items()}
        return Minibatch(
            self.inputs(sequences), actions, log_probs, values, returns, estimates, weights, columns
        )

    def make_room(self, columns: slice) -> None:
        """Age these slots by a step, so that their next packet can be written as step 0."""
        for row in range(self.history):  # a slot that is waiting keeps the frames that it has
            older, newer = self.records[row : row + 2, columns]
            older.copy_(torch.where(self.live[0, columns, None], newer, older))
        self.memory[0, columns] = self.memory[1, columns]

    def after_update(self) -> None:
        """Make the last row, and the frames before it, the start of the next rollout."""
        kept = self.records[self.steps :]
        self.records[: self.frame_stack] = kept.clone() if self.steps < self.frame_stack else kept
        if self.memory.numel():
            self.memory[0] = self.memory[-1]
        if self._finals:
            self._finals.clear()
            self._padded_finals = None
            self.final_values.zero_()

    def clear(self) -> None:
        """Forget the frames and the memory of the episodes under way."""
        self.after_update()
        self.records.zero_()
        self.memory.zero_()

    def state_dict(self) -> State:
        """Return what the next rollout starts from, and the columns if there are any."""
        return {
            "records": self.records[: self.frame_stack].clone(),
            "memory": self.memory[0].clone(),
        } | ({"columns": dict(self.columns)} if self.columns else {})

    def load_state_dict(self, state: State) -> None:
        self.records[: self.frame_stack] = state["records"]
        self.memory[0] = state["memory"]
        self.columns.update(state.get("columns", {}))
        self.infos.unseen.clear()  # a rare key may have come before the checkpoint


def _checked(function: RowFunction, inputs: PolicyInput) -> Tensor:
    results = function(inputs)
    name = getattr(function, "__name__", type(function).__name__)
    require_rows(f"The result of {name}", results, (len(inputs.first),))
    return results


def _aligned(flags: Tensor, values: Tensor) -> Tensor:
    """Give ``[T, N]`` flags as many axes as the ``[T, N, ...]`` values have."""
    return flags.reshape(*flags.shape, *[1] * (values.dim() - 2))


def _zero_where(flags: Tensor, values: Tensor) -> Tensor:
    return values.masked_fill(_aligned(flags, values), 0)
