"""The back end for a GPU: captures the replay of a tape as a CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from a2c_ppo_acktr.engines.recorder import Undo
from a2c_ppo_acktr.engines.sources import Unrecordable
from a2c_ppo_acktr.engines.tape import Binding, Tape

_WARM_UP_RUNS = 2  # cuDNN picks its kernels, and cuBLAS takes its workspace, before the capture
_MOST_GRAPHS = 256


class CudaGraphs:
    """Captures the graphs of one engine, all on one stream.

    Graphs of one stream share a cuBLAS workspace. So they must not run side by side, which those of
    one engine never do; and freeing one would break the others, so all are kept.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, tape: Tape, binding: Binding) -> "Graph":
        if any(operation.function.namespace == "a2c_ppo_acktr" for operation in tape.operations):
            raise Unrecordable("it waits for the other ranks, which a CUDA graph cannot")
        if len(self._graphs) == _MOST_GRAPHS:
            raise Unrecordable(f"it has been captured {_MOST_GRAPHS} times")
        try:
            replay, results = self.capture(lambda: tape.replay(binding), binding.generators)
        except RuntimeError as error:
            raise Unrecordable(f"capturing it raised {str(error).splitlines()[0]}") from None
        return Graph(tape, binding, replay, results)

    def capture(
        self, call: Callable[[], list[Tensor]], generators: Sequence[torch.Generator]
    ) -> tuple[Callable[[], None], list[Tensor]]:
        """Return what replays the call's kernels, and the tensors in which its results appear."""
        stream = self._stream = self._stream or torch.cuda.Stream(self._device)
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # of torch's prototypes
            torch.cuda.synchronize(self._device)
            stack.callback(torch.cuda.synchronize, self._device)
            stack.enter_context(torch.cuda.stream(stream))
            _warm_up(call)
            for generator in generators:  # so that each replay draws new numbers
                graph.register_generator_state(generator)
            if gc.isenabled():  # freeing an earlier run's graph in the middle would break this one
                gc.disable()
                stack.callback(gc.enable)
            pool = self._graphs[0].pool() if self._graphs else None
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                results = call()
        self._graphs.append(graph)
        return graph.replay, results


def _warm_up(call: Callable[[], list[Tensor]]) -> None:
    """Raises if the call waits for the GPU. A capture would then fail, and break the generators."""
    before = torch.cuda.get_sync_debug_mode()
    for number in range(_WARM_UP_RUNS):
        changes = Undo()
        try:
            torch.cuda.set_sync_debug_mode("error" if number else before)
            with changes:
                call()
        finally:
            torch.cuda.set_sync_debug_mode(before)
            changes.undo()


class Graph:
    """A captured tape. It keeps the tape's memory alive."""

    is_portable = False

    def __init__(
        self, tape: Tape, binding: Binding, replay: Callable[[], None], results: list[Tensor]
    ) -> None:
        self._binding, self._replay = binding, replay
        self._inputs = [view.over(binding.storages[view.buffer]) for view in tape.inputs]
        self._outputs, self._gradients = results[: len(tape.outputs)], results[len(tape.outputs) :]

    @property
    def gradients(self) -> list[Tensor]:
        """They are copies, since another graph may use the same memory for its own work."""
        return [each.clone() for each in self._gradients]

    def run(self, arguments: Sequence[Tensor], runs: tuple[int, ...] = ()) -> list[Tensor]:
        """Run once, or ``runs[0]`` times. Then the arguments and the results have an axis more."""
        results = [each.new_empty(runs + tuple(each.shape)) for each in self._outputs]
        for index in range(runs[0]) if runs else [...]:
            for own, argument in zip(self._inputs, arguments, strict=True):
                own.copy_(argument[index])
            self._replay()
            for result, own in zip(results, self._outputs, strict=True):
                result[index].copy_(own)
        return results
