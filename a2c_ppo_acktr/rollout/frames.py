"""A ring of single frames, from which steps are drawn with their stacks rebuilt."""

from collections.abc import Sequence

import torch
from torch import Tensor

from a2c_ppo_acktr.core.types import ObservationPart, State, Trajectory


def stack_frames(frames: Tensor, first: Tensor, rows: Tensor, stride: int, depth: int) -> Tensor:
    """Return the ``[B, depth, ...]`` stacks that end at ``rows``, oldest frame first.

    ``frames`` is ``[R, ...]`` and ``first`` is ``[R]``; a slot's previous frame lies ``stride``
    rows earlier, around the end if need be.
    Frames from before the start of the episode come back as zeros.
    """
    if depth == 1:
        return frames.index_select(0, rows)[:, None]
    ages = torch.arange(depth - 1, -1, -1, device=rows.device)
    sources = (rows[:, None] - stride * ages) % len(frames)
    starts = first[sources].long()
    # A frame belongs to this episode if no later frame of the stack starts one.
    keep = starts.cumsum(1) == starts.sum(1, keepdim=True)
    stacks = frames.index_select(0, sources.flatten()).unflatten(0, (-1, depth))
    return stacks.mul_(keep.view(*keep.shape, *[1] * (frames.dim() - 1)))


def push_frame(stacks: Tensor, frame: Tensor) -> Tensor:
    """Return ``[B, depth, ...]`` stacks one step later."""
    return torch.cat([stacks[:, 1:], frame[:, None]], 1)


class FrameRing:
    """Keeps the latest ``steps`` steps of each slot. A row is ``position * slots + slot``."""

    def __init__(
        self,
        parts: Sequence[ObservationPart],
        action_width: int,
        steps: int,
        slots: int,
        frame_stack: int,
        device: torch.device,
    ) -> None:
        self._slots, self._frame_stack = slots, frame_stack
        # Beside the steps: the frames before the oldest, and the one after the newest.
        self._length = steps + frame_stack

        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(self._length * slots, *shape, dtype=dtype, device=device)

        self._frames = {p.name: zeros(*p.shape, dtype=getattr(torch, p.dtype)) for p in parts}
        self._first, self._usable = zeros(dtype=torch.bool), zeros(dtype=torch.bool)
        self.actions = zeros(action_width, dtype=torch.float32)
        self.head = 0

    @classmethod
    def holding(
        cls,
        trajectories: Sequence[Trajectory],
        usable: Tensor,
        parts: Sequence[ObservationPart],
        frame_stack: int,
        device: torch.device,
    ) -> "FrameRing":
        """Return a ring of one slot that holds these episodes, one after another."""

        def padded(pieces: list[Tensor]) -> Tensor:
            blank = torch.ones_like(pieces[0][:1])  # as ``first``, it ends the last episode
            return torch.cat([*[blank] * (frame_stack - 1), *pieces, blank])[:, None].to(device)

        actions = torch.cat([each.actions for each in trajectories])[:, None].to(device)
        ring = cls(parts, actions.shape[2], len(actions), 1, frame_stack, device)
        frames = {p.name: padded([each.frames[p.name] for each in trajectories]) for p in parts}
        ring.add(
            frames,
            padded([each.first for each in trajectories]),
            actions,
            usable[:, None].to(device),
        )
        return ring

    def add(
        self, frames: dict[str, Tensor], first: Tensor, actions: Tensor, usable: Tensor
    ) -> Tensor:
        """Append ``[T, N]`` steps, and return their rows.

        ``frames`` and ``first`` are longer: they have ``frame_stack - 1`` earlier rows, and the
        next observation.
        """
        steps, history = len(actions), self._frame_stack - 1
        framed, rows = self._rows(-history, steps + 1), self._rows(0, steps)
        earlier = framed[: history * self._slots]
        for name, stored in self._frames.items():
            # The earlier frames are those already here, unless the episodes were started again.
            unchanged = stored[earlier] == frames[name][:history].flatten(0, 1)
            self._usable[earlier] &= unchanged.flatten(1).all(1)
            stored[framed] = frames[name].flatten(0, 1)
        self._first[framed] = first.flatten()
        self.actions[rows] = actions.flatten(0, 1)
        self._usable[rows] = usable.flatten()
        # The next observation has no action yet, and the stacks after it reach back over the head.
        self._usable.index_fill_(0, self._rows(steps, steps + self._frame_stack), False)
        self.head = (self.head + steps) % self._length
        return rows

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw rows uniformly from the usable ones, with replacement."""
        ranks = self._usable.cumsum(0)
        draws = torch.randint(2**62, (count,), generator=generator, device=ranks.device)
        found = torch.searchsorted(ranks, draws % ranks[-1].clamp(min=1), right=True)
        return found.clamp(max=len(ranks) - 1)

    def stacks(self, rows: Tensor) -> dict[str, Tensor]:
        """Return each part's ``[B, frames, ...]`` stacks at ``[B]`` rows."""
        return {
            name: stack_frames(frames, self._first, rows, self._slots, self._frame_stack)
            for name, frames in self._frames.items()
        }

    def next_stacks(self, rows: Tensor) -> dict[str, Tensor]:
        """Return the stacks one step after these rows, or zeros where the episode ended."""
        after = (rows + self._slots) % len(self._first)
        goes_on = ~self._first[after]
        return {
            name: stacks.mul_(goes_on.view(-1, *[1] * (stacks.dim() - 1)))
            for name, stacks in self.stacks(after).items()
        }

    def first(self, rows: Tensor) -> Tensor:
        return self._first[rows]

    def state_dict(self) -> State:
        return {"head": self.head, "tensors": self._tensors()}

    def load_state_dict(self, state: State) -> None:
        self.head = state["head"]
        for tensor, saved in zip(self._tensors(), state["tensors"], strict=True):
            tensor.copy_(saved)

    def _tensors(self) -> list[Tensor]:
        return [self._first, self._usable, self.actions, *self._frames.values()]

    def _rows(self, start: int, stop: int) -> Tensor:
        """Return every slot's rows between two positions, which are counted from the head."""
        start, stop = ((self.head + offset) * self._slots for offset in (start, stop))
        return torch.arange(start, stop, device=self._first.device) % len(self._first)
