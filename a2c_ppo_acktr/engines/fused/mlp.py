"""The forward and backward passes of one MLP, over a block of rows."""

import numpy as np

from a2c_ppo_acktr.engines.fused.arrays import Network
from a2c_ppo_acktr.engines.fused.jit import kernel, summing_kernel

# tanh(x) = x P(x²) / Q(x²), fitted for the least largest relative error on [0, 9] by reweighted
# least squares. Beyond 9, tanh is 1 in float32. Unlike libm's, this one vectorises.
_P1, _P2, _P3, _P4 = map(np.float32, (0.1338398056, 0.003498996418, 2.06612683e-5, 1.341983008e-8))
_Q1, _Q2, _Q3, _Q4 = map(np.float32, (0.4671730204, 0.02589020767, 3.291038936e-4, 7.804732671e-7))
_SATURATED = np.float32(9)
_FEW_ROWS, _NARROW = 2, 16
ZERO, _ONE = np.float32(0), np.float32(1)


@kernel
def tanh_in_place(values: np.ndarray) -> None:
    for index in range(len(values)):
        x = values[index]
        x = _SATURATED if x > _SATURATED else x  # written so that a NaN stays one
        x = -_SATURATED if x < -_SATURATED else x
        square = x * x
        above = _ONE + square * (_P1 + square * (_P2 + square * (_P3 + square * _P4)))
        below = _ONE + square * (_Q1 + square * (_Q2 + square * (_Q3 + square * _Q4)))
        values[index] = x * above / below


@kernel
def matrix(flat: np.ndarray, offset: int, rows: int, columns: int) -> np.ndarray:
    return flat[offset : offset + rows * columns].reshape(rows, columns)


@summing_kernel
def _multiply_few(inputs: np.ndarray, weights: np.ndarray, outputs: np.ndarray) -> None:
    """``inputs @ weights.T``. BLAS would first spend longer than this on packing the weights."""
    for row in range(inputs.shape[0]):
        for unit in range(weights.shape[0]):
            total = ZERO
            for column in range(weights.shape[1]):
                total += inputs[row, column] * weights[unit, column]
            outputs[row, unit] = total


@kernel
def forward(network: Network, tower: int, inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the outputs for these rows of ``inputs``, and keep the activations."""
    count, layers = len(rows), network.layers[tower]
    below = matrix(network.activations[0], 0, count, layers[0, 0])
    for index in range(count):
        row = rows[index]
        for column in range(below.shape[1]):
            below[index, column] = inputs[row, column]
    for layer in range(len(layers)):
        fan_in, fan_out, offset = layers[layer, 0], layers[layer, 1], layers[layer, 2]
        flat = network.activations[layer + 1, : count * fan_out]
        above = flat.reshape(count, fan_out)
        weights = matrix(network.parameters, offset, fan_out, fan_in)
        if count <= _FEW_ROWS:
            _multiply_few(below, weights, above)
        else:
            np.dot(below, weights.T, above)
        bias = network.parameters[offset + fan_in * fan_out :]
        for index in range(count):
            for column in range(fan_out):
                above[index, column] += bias[column]
        if layer + 1 < len(layers):
            if network.relu:
                for index in range(len(flat)):
                    flat[index] = ZERO if flat[index] < ZERO else flat[index]
            else:
                tanh_in_place(flat)
        below = above
    return below


@kernel
def _sum_rows(table: np.ndarray, sums: np.ndarray) -> None:
    """Both ways add in the same order. Only a wide row is worth vectorising."""
    count, width = table.shape
    if width < _NARROW:
        for column in range(width):
            total = ZERO
            for index in range(count):
                total += table[index, column]
            sums[column] = total
        return
    for column in range(width):
        sums[column] = ZERO
    for index in range(count):
        for column in range(width):
            sums[column] += table[index, column]


@kernel
def backward(
    network: Network, tower: int, count: int, deltas: np.ndarray, gradients: np.ndarray
) -> None:
    """Write the tower's gradients, from the loss's gradient at its outputs in ``deltas[0]``."""
    layers, side = network.layers[tower], 0
    for layer in range(len(layers) - 1, -1, -1):
        fan_in, fan_out, offset = layers[layer, 0], layers[layer, 1], layers[layer, 2]
        delta = matrix(deltas[side], 0, count, fan_out)
        below = network.activations[layer, : count * fan_in]
        np.dot(delta.T, below.reshape(count, fan_in), matrix(gradients, offset, fan_out, fan_in))
        bias = gradients[offset + fan_in * fan_out :]
        _sum_rows(delta, bias)
        if layer > 0:
            side = 1 - side
            flat = deltas[side, : count * fan_in]
            weights = matrix(network.parameters, offset, fan_out, fan_in)
            np.dot(delta, weights, flat.reshape(count, fan_in))
            if network.relu:
                for index in range(len(flat)):
                    flat[index] = flat[index] if below[index] > ZERO else ZERO
            else:
                for index in range(len(flat)):
                    flat[index] *= _ONE - below[index] * below[index]
