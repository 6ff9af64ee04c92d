"""A recurrence over many steps as one operation: unrolled, it would take an hour to compile."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from a2c_ppo_acktr.engines.compiled.recorder import Recorder
from a2c_ppo_acktr.engines.compiled.sources import Passing
from a2c_ppo_acktr.policy.recurrent import RecurrentCore


@torch.library.custom_op("a2c_ppo_acktr::scan", mutates_args=())
def _scan(
    projected: Tensor, first: Tensor, state: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """From ``[L, B, gates]`` projected inputs, each step's state and ``[L, B, 4 H]`` gates."""
    from a2c_ppo_acktr.engines.compiled import scan_kernels  # numba takes a while to import

    states, gates = _scan_results(projected, first, state, weight, bias)
    scan_kernels.forward(*_arrays(projected, first, state, weight.t(), bias, states, gates))
    return states, gates


@_scan.register_fake
def _scan_results(
    projected: Tensor, first: Tensor, state: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    rows = projected.shape[:2]
    return state.new_empty(*rows, state.shape[1]), state.new_empty(*rows, 4 * weight.shape[1])


@torch.library.custom_op("a2c_ppo_acktr::scan_backward", mutates_args=())
def _scan_backward(
    slopes: Tensor, first: Tensor, before: Tensor, states: Tensor, gates: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the projected inputs, of the projected states, and of the first state."""
    from a2c_ppo_acktr.engines.compiled import scan_kernels

    results = _backward_results(slopes, first, before, states, gates, weight)
    scan_kernels.backward(*_arrays(slopes, first, before, states, gates, weight, *results))
    return results


@_scan_backward.register_fake
def _backward_results(
    slopes: Tensor, first: Tensor, before: Tensor, states: Tensor, gates: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*states.shape[:2], len(weight))
    return states.new_empty(shape), states.new_empty(shape), states.new_empty(states.shape[1:])


def _arrays(*tensors: Tensor) -> list[Any]:
    return [each.detach().contiguous().numpy() for each in tensors]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        _, first, state, weight, _ = inputs
        states, gates = _scan(*inputs)
        ctx.save_for_backward(first, state, states, gates, weight)
        return states

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        first, state, states, gates, weight = ctx.saved_tensors
        before = torch.cat([state[None], states[:-1]]).masked_fill(first[..., None], 0)
        of_inputs, of_hidden, of_state = _scan_backward(
            slopes, first, before, states, gates, weight
        )
        rows, hidden = of_hidden.flatten(0, 1), before.flatten(0, 1)[:, : weight.shape[1]]
        return of_inputs, None, of_state, rows.t() @ hidden, rows.sum(0)


def scanned(core: Any, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """``RecurrentCore.forward``, with the inputs of all steps projected in one product."""
    cell, sequences = core.cell, len(state)
    if len(features) == sequences:
        return type(core).forward(core, features, first, state)
    projected = linear(features, cell.weight_ih, cell.bias_ih).unflatten(0, (-1, sequences))
    states = _Scan.apply(projected, first.view(-1, sequences), state, cell.weight_hh, cell.bias_hh)
    return states.flatten(0, 1)[:, : core.width], states[-1]


@contextmanager
def scanning(network: nn.Module) -> Iterator[None]:
    """Within the block, the scan stands in for each recurrence that does just what it does."""
    cores = [
        each
        for each in network.modules()
        if isinstance(each, RecurrentCore) and "forward" not in vars(each) and _is_stock(each)
    ]
    for core in cores:
        vars(core)["forward"] = Passing(scanned, core)
    try:
        yield
    finally:
        for core in cores:
            del vars(core)["forward"]


def _is_stock(core: RecurrentCore) -> bool:
    """Compares operations and not results, so that no edit is too small to count."""
    cell = core.cell
    if type(cell) not in (nn.GRUCell, nn.LSTMCell) or not cell.bias:
        return False
    inputs = (
        torch.zeros(6, cell.input_size),
        torch.zeros(6, dtype=torch.bool),
        torch.zeros(2, core.state_size),
    )
    found = []
    for function in (type(core).forward, _what_the_kernels_do):
        with Recorder(inputs, {}) as recorder:
            outputs = function(core, *inputs)
        recorder.undo()
        tape = recorder.finish(outputs, ())
        found.append(
            (tape, recorder.numbers, recorder.causes, [*map(id, recorder.inputs.values())])
        )
    return found[0] == found[1]


def _what_the_kernels_do(
    core: Any, features: Tensor, first: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    cell, outputs = core.cell, []
    weights = cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh
    steps = features.unflatten(0, (-1, len(state))), first.view(-1, len(state), 1)
    for step, starts in zip(*steps, strict=True):
        state = state.masked_fill(starts, 0)
        if isinstance(cell, nn.GRUCell):
            state = torch.gru_cell(step, state, *weights)
        else:
            state = torch.cat(torch.lstm_cell(step, state.chunk(2, 1), *weights), 1)
        outputs.append(state[:, : core.width])
    return torch.cat(outputs), state
