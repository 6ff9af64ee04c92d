"""Replays acting, the minibatch step and a tensor environment's step as CUDA graphs."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from a2c_ppo_acktr.algo.base import Algorithm
from a2c_ppo_acktr.algo.optimiser import TorchOptimiser
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.engines.graph_state import Held
from a2c_ppo_acktr.envs.base import EnvBatch
from a2c_ppo_acktr.envs.tensor.backend import TensorBatch
from a2c_ppo_acktr.rollout.executor import alone
from a2c_ppo_acktr.rollout.multi_agent import SubsetPlayer
from a2c_ppo_acktr.rollout.player import RolloutPlayer, TorchActor

_WARM_UP_CALLS = 3  # cuDNN picks its kernels, and autograd sets itself up, before the capture
_TOLERANCE = 0.01  # of the size of what the eager call did
_ROUNDING = 1e-6
_MOST_RECAPTURES = 20

_Replay = Callable[[], None]


def use_graphs(player: RolloutPlayer, algorithm: Algorithm) -> None:
    """K-FAC decides things on the host, and ranks wait for each other, so those stay eager."""
    acting = player.everyone if isinstance(player, SubsetPlayer) else player
    actor, storage = acting.actor, acting.storage
    assert isinstance(actor, TorchActor)
    written = [storage.actions, storage.log_probs, storage.values, storage.memory]
    kind = _PaddedActing if storage.spec.sparse_live else Graphed
    held = Held(more=lambda: [written, algorithm.policy])
    actor.choose = graphed = kind("acting", actor.choose, held, storage.device)
    graphed.review_before(player, "begin")
    if isinstance(algorithm.optimiser, TorchOptimiser) and distributed.world_size() == 1:
        vars(algorithm)["step"] = step = _GraphedStep(algorithm, algorithm.optimiser)
        step.review_before(algorithm, "epoch")


def use_env_graph(envs: EnvBatch) -> None:
    """For a tensor environment that says it is ``graphable``: decoding, its step and the packet."""
    if isinstance(envs, TensorBatch) and getattr(envs.env, "graphable", False):
        device = torch.device(envs.packets[0].records.device)
        name = "the environment's step"
        envs.advance = graphed = Graphed(name, envs.advance, Held(envs.holders), device)
        graphed.review_before(envs, "recv")


class Graphed:
    """A function of tensors and floats, captured once for each set of shapes.

    ``held`` has all that it writes, and all that it reads and that may be replaced.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], held: Held, device: torch.device
    ) -> None:
        self._name, self._function, self._held, self._device = name, function, held, device
        self._graphs: dict[tuple[torch.Size, ...], tuple[list[Tensor], _Replay, Any]] = {}
        self._captured_with: dict[str, Any] = {}
        self._is_first = True
        self.recaptures = 0
        self.fell_back = False

    def __call__(self, *arguments: Tensor | float) -> Any:
        if self._is_first:  # whatever it sets up at its first use is then there
            self._is_first = False
            return self._function(*arguments)
        shapes = tuple(each.shape for each in arguments if isinstance(each, Tensor))
        if not self.fell_back and shapes not in self._graphs:
            try:
                with alone():
                    self._graphs[shapes] = self._capture(arguments)
            except (RuntimeError, TypeError) as error:
                self._fall_back(str(error).partition("\n")[0])
        if self.fell_back:
            return self._function(*arguments)
        inputs, replay, outputs = self._graphs[shapes]
        for static, value in zip(inputs, arguments, strict=True):
            static.copy_(value) if isinstance(value, Tensor) else static.fill_(value)
        replay()
        return None if outputs is None else tree_map(Tensor.clone, outputs)

    def review_before(self, owner: object, method: str) -> None:
        """Before each call of that method, drop the graphs if what they froze has changed."""
        call = getattr(owner, method)

        def reviewed(*arguments: Any) -> Any:
            if self._graphs and (changed := self._held.changed_since(self._captured_with)):
                self._graphs.clear()
                self.recaptures += 1
                if self.recaptures > _MOST_RECAPTURES:
                    self._fall_back(f"{changed} keeps changing. Keep it in a tensor.")
            return call(*arguments)

        vars(owner)[method] = reviewed

    def _fall_back(self, reason: str) -> None:
        self.fell_back = True
        self._graphs.clear()
        warn(f"Not using a CUDA graph for {self._name}, so it is slower: {reason}")

    def _capture(self, arguments: Sequence[Tensor | float]) -> tuple[list[Tensor], _Replay, Any]:
        """Check the graph against an eager call, and leave everything as it was found."""
        held, device = self._held, self._device
        inputs = [torch.as_tensor(each, device=device).clone() for each in arguments]
        call = partial(held.in_place, self._function, *inputs)
        with held.rehearsal(device) as before:

            def outcome(outputs: Any) -> list[Tensor]:
                results = [] if outputs is None else tree_leaves(outputs)
                return before.moves() + [each.to(torch.float64, copy=True) for each in results]

            with side_stream(device):
                for index in range(_WARM_UP_CALLS):
                    before.restore()
                    # A capture that fails leaves torch's generator broken, so it must never start.
                    with refusing_waits() if index else ExitStack():
                        outputs = call()
                    if changed := held.changed_since(before.leaves):
                        raise RuntimeError(f"it changes {changed}, which a replay cannot.")
                expected = outcome(outputs)
            before.restore()
            replay, outputs = record(call, device, before.generators)
            before.restore()
            replay()
            for got, wanted in zip(outcome(outputs), expected, strict=True):
                got, wanted = got.nan_to_num(), wanted.nan_to_num()
                if (got - wanted).norm() > _TOLERANCE * wanted.norm() + _ROUNDING:
                    raise RuntimeError("its result differs from the eager one.")
        self._captured_with = before.leaves
        return inputs, replay, outputs


class _PaddedActing(Graphed):
    """A row that is repeated just stores its action twice."""

    def __call__(self, rows: Any) -> Any:  # type: ignore[override]
        return super().__call__(_padded(rows))[: len(rows)]


class _GraphedStep(Graphed):
    """The coefficients are further arguments, or the graph would freeze them."""

    def __init__(self, algorithm: Algorithm, optimiser: TorchOptimiser) -> None:
        self._algorithm, eager = algorithm, algorithm.step

        def step(sequences: Tensor, real: Tensor, *values: Any) -> Any:
            if not isinstance(values[0], Tensor):  # an eager call
                return eager(sequences, real)
            given = dict(zip(algorithm.coefficients(), values, strict=True))
            versions = [each._version for each in values]
            with algorithm.given(given):
                metrics = eager(sequences, real)
                for (name, value), version in zip(given.items(), versions, strict=True):
                    if getattr(algorithm, name) is not value or value._version != version:
                        raise RuntimeError(f"it changes {name}, which a replay cannot.")
            return metrics

        def more() -> list[Any]:
            return [optimiser.prepare_for_capture(), optimiser.max_norm, optimiser.weight_decay]

        held = Held([algorithm], more, algorithm.coefficients)
        super().__init__("the minibatch step", step, held, algorithm.storage.device)

    def __call__(self, sequences: Any, real: Any) -> Any:  # type: ignore[override]
        if self._algorithm.storage.spec.sparse_live and not self.fell_back:
            count, sequences, real = real.shape[1], _padded(sequences), _padded(real)
            real[:, count:] = False
        return super().__call__(sequences, real, *self._algorithm.coefficients().values())


def _padded(tensor: Tensor) -> Tensor:
    """Agents come and go. Repeat the last axis up to one of two sizes in each power of two."""
    count = tensor.shape[-1]
    unit = 1 << max(count.bit_length() - 2, 0)
    return torch.cat([tensor, tensor[..., : -count % unit]], -1)


@contextmanager
def refusing_waits() -> Iterator[None]:
    """Reading a value on the host raises, as it would in a capture."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """A capture needs its warm-up to run off the default stream."""
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


def record(
    call: Callable[[], Any], device: torch.device, generators: Sequence[torch.Generator]
) -> tuple[_Replay, Any]:
    """Return what replays the call's kernels, and the tensors that its result appears in."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    for generator in generators:
        if generator.device.type == "cuda":  # so that each replay draws new numbers
            graph.register_generator_state(generator)
    with ExitStack() as stack:
        if gc.isenabled():  # freeing an earlier run's graph in the middle would break this one
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(torch.cuda.stream(stream))  # put back even if the capture fails
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = call()
    return graph.replay, outputs
