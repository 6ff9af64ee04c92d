"""Replays acting and the minibatch step as CUDA graphs: one launch in place of hundreds."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.optimiser import TorchOptimiser
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.rollout.player import RolloutPlayer, TorchActor

_WARM_UP_CALLS = 3  # cuDNN picks its kernels, and autograd sets itself up, before the capture
_TOLERANCE = 0.01  # of the size of what the eager call did
_ROUNDING = 1e-6

_Replay = Callable[[], None]


def use_graphs(player: RolloutPlayer, algorithm: Algorithm) -> None:
    """K-FAC decides things on the host, and ranks wait for each other, so those stay eager."""
    actor, storage = player.actor, player.storage
    assert isinstance(actor, TorchActor)
    written = [storage.actions, storage.log_probs, storage.values, storage.memory]
    actor.choose = Graphed("acting", actor.choose, lambda: written)
    if isinstance(algorithm.optimiser, TorchOptimiser) and distributed.world_size() == 1:
        vars(algorithm)["step"] = _GraphedStep(algorithm, algorithm.optimiser.prepare_for_capture)


class Graphed:
    """A function of tensors and floats, captured at its first call with each set of shapes.

    All else that it reads must stay at its address, and ``changed`` lists all that it writes.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], changed: Callable[[], Sequence[Tensor]]
    ) -> None:
        self._name, self._function, self._changed = name, function, changed
        self._graphs: dict[tuple[torch.Size, ...], tuple[list[Tensor], _Replay, Any]] = {}
        self.fell_back = False

    def __call__(self, *arguments: Tensor | float) -> Any:
        shapes = tuple(each.shape for each in arguments if isinstance(each, Tensor))
        if not self.fell_back and shapes not in self._graphs:
            try:
                self._graphs[shapes] = self._capture(arguments)
            except RuntimeError as error:
                self.fell_back = True
                reason = str(error).partition("\n")[0]
                warn(f"Not using a CUDA graph for {self._name}, so it is slower: {reason}")
        if self.fell_back:
            return self._function(*arguments)
        inputs, replay, outputs = self._graphs[shapes]
        for static, value in zip(inputs, arguments, strict=True):
            static.copy_(value) if isinstance(value, Tensor) else static.fill_(value)
        replay()
        return tree_map(Tensor.clone, outputs)

    def _capture(self, arguments: Sequence[Tensor | float]) -> tuple[list[Tensor], _Replay, Any]:
        """Check the graph against an eager call, and leave everything as it was found."""
        changed = self._changed()
        device = changed[0].device
        inputs = [torch.as_tensor(each, device=device).clone() for each in arguments]
        before = [each.clone() for each in changed]

        def outcome(outputs: Any) -> list[Tensor]:
            moved = [now - then for now, then in zip(changed, before, strict=True)]
            return moved + [each.clone() for each in tree_leaves(outputs)]

        def restore() -> None:
            for now, then in zip(changed, before, strict=True):
                now.copy_(then)

        try:
            with side_stream(device):
                for _ in range(_WARM_UP_CALLS):
                    restore()
                    expected = outcome(self._function(*inputs))
            replay, outputs = record(lambda: self._function(*inputs), device)
            restore()
            replay()
            for got, wanted in zip(outcome(outputs), expected, strict=True):
                if not (got - wanted).norm() <= _TOLERANCE * wanted.norm() + _ROUNDING:
                    raise RuntimeError("its result differs from the eager one.")
        finally:
            restore()
        return inputs, replay, outputs


class _GraphedStep(Graphed):
    """The coefficients are further arguments, or the graph would freeze them."""

    def __init__(self, algorithm: Algorithm, changed: Callable[[], Sequence[Tensor]]) -> None:
        self._algorithm, eager = algorithm, algorithm.step

        def step(sequences: Tensor, real: Tensor, *values: Tensor) -> Any:
            with algorithm.given(dict(zip(self._names, values, strict=True))):
                return eager(sequences, real)

        super().__init__("the minibatch step", step, changed)

    def __call__(self, *arguments: Tensor | float) -> Any:
        if not self._graphs:
            self._names = list(self._algorithm.coefficients())
        return super().__call__(*arguments, *(getattr(self._algorithm, n) for n in self._names))


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """A capture needs its warm-up to run off the default stream."""
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


def record(call: Callable[[], Any], device: torch.device) -> tuple[_Replay, Any]:
    """Return what replays the call's kernels, and the tensors that its result appears in."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    with ExitStack() as stack:
        if gc.isenabled():  # freeing an earlier run's graph in the middle would break this one
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(torch.cuda.stream(stream))  # put back even if the capture fails
        with torch.cuda.graph(graph, stream=stream):
            outputs = call()
    return graph.replay, outputs
