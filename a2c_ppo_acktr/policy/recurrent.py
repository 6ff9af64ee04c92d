"""A recurrent layer whose state is one row per slot, cleared where an episode starts."""

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.policy.layers import orthogonal_


class RecurrentCore(nn.Module):
    """A GRU, or an LSTM whose two states lie side by side."""

    def __init__(self, cell: str, inputs: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.state_size = width if cell == "gru" else 2 * width
        self.cell = (nn.GRUCell if cell == "gru" else nn.LSTMCell)(inputs, width)
        for name, parameter in self.cell.named_parameters():
            (nn.init.zeros_ if name.startswith("bias") else orthogonal_)(parameter)

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Run time-major ``[L * B, F]`` features on from ``[B, state_size]``."""
        sequences = state.shape[0]
        outputs = []
        for step, starts in zip(
            features.unflatten(0, (-1, sequences)), first.view(-1, sequences, 1), strict=True
        ):
            output, state = self.step(step, state.masked_fill(starts, 0))
            outputs.append(output)
        return torch.cat(outputs), state

    def step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and the state after one step of ``[B, F]`` features."""
        if isinstance(self.cell, nn.GRUCell):
            state = self.cell(features, state)
        else:
            state = torch.cat(self.cell(features, state.chunk(2, 1)), 1)
        return state[:, : self.width], state
