"""The loops over time of a GRU and an LSTM, with the gates in torch's order.

An LSTM's state is ``[h, c]``, and its gates are ``[i, f, g, o]``. A GRU's state is ``h``, and what
is kept of its gates is ``[r, z, n, W_hn h + b_hn]``.
"""

import numpy as np

from a2c_ppo_acktr.engines.fused.jit import kernel
from a2c_ppo_acktr.engines.fused.mlp import tanh_in_place

_HALF, _ONE = np.float32(0.5), np.float32(1)
_FEW_ROWS = 4
_Array = np.ndarray


@kernel
def _multiply(rows: _Array, matrix: _Array, results: _Array) -> None:
    """For a few rows, BLAS would spend longer than this on packing the matrix."""
    if len(rows) > _FEW_ROWS:
        np.dot(rows, matrix, results)
        return
    for row in range(len(rows)):
        result = results[row]
        for column in range(len(result)):
            result[column] = 0
        for inner in range(len(matrix)):
            factor, line = rows[row, inner], matrix[inner]
            for column in range(len(result)):
                result[column] += factor * line[column]


@kernel
def _sigmoid_in_place(values: _Array) -> None:
    for index in range(len(values)):
        values[index] *= _HALF
    tanh_in_place(values)
    for index in range(len(values)):
        values[index] = _HALF + _HALF * values[index]


@kernel
def _lstm(inputs: _Array, hidden: _Array, before: _Array, state: _Array, gates: _Array) -> None:
    width = len(gates) // 4
    for index in range(len(gates)):
        gates[index] = inputs[index] + hidden[index]
    _sigmoid_in_place(gates[: 2 * width])
    tanh_in_place(gates[2 * width : 3 * width])
    _sigmoid_in_place(gates[3 * width :])
    gate, h, c, old = gates.reshape(4, width), state[:width], state[width:], before[width:]
    for unit in range(width):
        h[unit] = c[unit] = gate[1, unit] * old[unit] + gate[0, unit] * gate[2, unit]
    tanh_in_place(h)
    for unit in range(width):
        h[unit] *= gate[3, unit]


@kernel
def _gru(inputs: _Array, hidden: _Array, before: _Array, state: _Array, gates: _Array) -> None:
    width = len(state)
    for index in range(2 * width):
        gates[index] = inputs[index] + hidden[index]
    _sigmoid_in_place(gates[: 2 * width])
    gate, of_input, of_hidden = gates.reshape(4, width), inputs[2 * width :], hidden[2 * width :]
    for unit in range(width):
        gate[3, unit] = of_hidden[unit]
        gate[2, unit] = of_input[unit] + gate[0, unit] * of_hidden[unit]
    tanh_in_place(gate[2])
    for unit in range(width):
        state[unit] = gate[2, unit] + gate[1, unit] * (before[unit] - gate[2, unit])


@kernel
def forward(
    projected: _Array,
    first: _Array,
    start: _Array,
    transposed: _Array,
    bias: _Array,
    states: _Array,
    gates: _Array,
) -> None:
    (sequences, size), width = start.shape, len(transposed)
    before, outputs = np.empty_like(start), np.empty((sequences, width), np.float32)
    hidden = np.empty((sequences, len(bias)), np.float32)
    for step in range(len(projected)):
        latest = states[step - 1] if step else start
        for row in range(sequences):
            for unit in range(size):
                before[row, unit] = 0 if first[step, row] else latest[row, unit]
            for unit in range(width):
                outputs[row, unit] = before[row, unit]
        _multiply(outputs, transposed, hidden)
        for row in range(sequences):
            for index in range(len(bias)):
                hidden[row, index] += bias[index]
            own = (
                projected[step, row],
                hidden[row],
                before[row],
                states[step, row],
                gates[step, row],
            )
            _gru(*own) if size == width else _lstm(*own)


@kernel
def _lstm_backward(
    slope: _Array,
    before: _Array,
    state: _Array,
    gates: _Array,
    of_inputs: _Array,
    of_hidden: _Array,
) -> None:
    """Leaves in ``slope`` what reaches the state before, but for what goes through the weights."""
    width = len(gates) // 4
    gate, result = gates.reshape(4, width), of_inputs.reshape(4, width)
    of_h, of_c, old, c, squashed = (
        slope[:width],
        slope[width:],
        before[width:],
        state[width:],
        result[3],
    )
    for unit in range(width):
        squashed[unit] = c[unit]
    tanh_in_place(squashed)
    for unit in range(width):
        o = gate[3, unit]
        of_c[unit] += of_h[unit] * o * (_ONE - squashed[unit] * squashed[unit])
        squashed[unit] *= of_h[unit] * o * (_ONE - o)
    for unit in range(width):
        i, g = gate[0, unit], gate[2, unit]
        result[0, unit] = of_c[unit] * g * i * (_ONE - i)
        result[2, unit] = of_c[unit] * i * (_ONE - g * g)
    for unit in range(width):
        f = gate[1, unit]
        result[1, unit] = of_c[unit] * old[unit] * f * (_ONE - f)
        of_c[unit] *= f
    for unit in range(width):
        of_h[unit] = 0
    for index in range(len(gates)):
        of_hidden[index] = of_inputs[index]


@kernel
def _gru_backward(
    slope: _Array,
    before: _Array,
    state: _Array,
    gates: _Array,
    of_inputs: _Array,
    of_hidden: _Array,
) -> None:
    width = len(slope)
    gate, result, of_new = (
        gates.reshape(4, width),
        of_inputs.reshape(3, width),
        of_hidden[2 * width :],
    )
    for unit in range(width):
        z, n = gate[1, unit], gate[2, unit]
        result[1, unit] = slope[unit] * (before[unit] - n) * z * (_ONE - z)
        result[2, unit] = slope[unit] * (_ONE - z) * (_ONE - n * n)
    for unit in range(width):
        r = gate[0, unit]
        result[0, unit] = result[2, unit] * gate[3, unit] * r * (_ONE - r)
        of_new[unit] = result[2, unit] * r
    for unit in range(width):
        slope[unit] *= gate[1, unit]
    for index in range(2 * width):
        of_hidden[index] = of_inputs[index]


@kernel
def backward(
    slopes: _Array,
    first: _Array,
    before: _Array,
    states: _Array,
    gates: _Array,
    weight: _Array,
    of_inputs: _Array,
    of_hidden: _Array,
    carried: _Array,
) -> None:
    (sequences, size), width = carried.shape, weight.shape[1]
    through = np.empty((sequences, width), np.float32)
    carried.fill(0)
    for step in range(len(slopes) - 1, -1, -1):
        for row in range(sequences):
            for unit in range(size):
                carried[row, unit] += slopes[step, row, unit]
            own = (carried[row], before[step, row], states[step, row], gates[step, row])
            results = of_inputs[step, row], of_hidden[step, row]
            _gru_backward(*(own + results)) if size == width else _lstm_backward(*(own + results))
        _multiply(of_hidden[step], weight, through)
        for row in range(sequences):
            for unit in range(width):
                carried[row, unit] += through[row, unit]
            if first[step, row]:
                carried[row].fill(0)
