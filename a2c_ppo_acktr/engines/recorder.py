"""Runs a function on its real tensors, writes down each of torch's operations, and undoes them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode

from a2c_ppo_acktr.engines.sources import Unrecordable, with_running_line
from a2c_ppo_acktr.engines.tape import Binding, Operation, RandomSource, Tape, View, find, replace

_aten: Any = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
RESEEDS = "it seeds or rewinds one of torch's generators"
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its own compiler at the first operation, which takes a second."""
        return False


class Undo(DispatchMode):
    """``undo`` puts back the tensors, gradients and generators that operations have changed."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[Tensor, Tensor | None] = {}  # each parameter, and its gradient before
        self._made: WeakSet[UntypedStorage] = WeakSet()
        self._saved: dict[Any, tuple[Tensor, Tensor]] = {}
        self._states: list[tuple[torch.Generator, Tensor]] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = [each for each in find(Tensor, (args, kwargs)) if each.layout == torch.strided]
        for tensor in given:
            if tensor.requires_grad and tensor.is_leaf:
                self.watch_gradient(tensor)
        for tensor in _written(function, args, kwargs):
            if tensor.layout == torch.strided and not self.has_made(tensor):
                place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
                if place not in self._saved:
                    self._saved[place] = tensor.detach(), tensor.clone()
        if generator := _generator_of(function, args, kwargs):
            self._states.append((generator, generator.get_state()))
        result = function(*args, **kwargs)
        if not (is_view(function) or function is _aten.lift_fresh.default):
            results = (each for each in find(Tensor, result) if each.layout == torch.strided)
            self._made |= {*map(_storage, results)} - {*map(_storage, given)}
        return result

    def has_made(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._made

    def watch_gradient(self, leaf: Tensor) -> None:
        if leaf not in self.leaves and not self.has_made(leaf):
            self.leaves[leaf] = leaf.grad

    @torch.no_grad()
    def undo(self) -> None:
        for tensor, before in reversed(self._saved.values()):
            tensor.copy_(before)
        for generator, state in reversed(self._states):
            generator.set_state(state)
        for leaf, gradient in self.leaves.items():
            leaf.grad = gradient


class Recorder(Undo):
    """Every tensor that the function uses and did not make is held, whoever owns it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.refusal: str | None = None
        self.drawn: dict[int, tuple[torch.Generator, Tensor]] = {}  # each state after its last draw
        self._device = device
        self._operations: list[Operation] = []
        self._buffers: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._sizes: dict[int, int] = {}
        self._held: dict[int, UntypedStorage] = {}
        self._generators: dict[int, torch.Generator] = {}

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function.namespace == "profiler":
            return function(*args, **kwargs)
        if is_composite(function) and (is_view(function) or torch.is_inference_mode_enabled()):
            with self:  # without autograd these come whole, and one such as reshape may copy
                return function._op_dk(COMPOSITE, *args, **kwargs)
        if function is _aten._efficientzerotensor.default:  # zeros that would have no memory
            function = _aten.zeros.default
        elif function is _aten.lift_fresh.default and args[0].untyped_storage().resizable():
            function = _aten.clone.default  # torch.tensor(...): each call needs a copy of its own
        self._require_recordable(function, args)
        if generator := _generator_of(function, args, kwargs):
            self._require_undisturbed(generator)
        result = super().__torch_dispatch__(function, types, args, kwargs)
        if generator:
            self.drawn[generator._cdata] = generator, generator.get_state()  # type: ignore[attr-defined]
        if not all(map(self._is_plain, find(Tensor, (args, kwargs, result)))):
            self.refuse(f"it uses a tensor that is not a plain one on {self._device}")
        if not (is_view(function) or "empty" in function.__name__):
            results = result if isinstance(result, list | tuple) else [result]
            operation = Operation(
                function,
                replace(args, self._symbol),
                replace(kwargs, self._symbol),
                tuple(self._view(each) if isinstance(each, Tensor) else None for each in results),
                tuple(map(self._view, _written(function, args, kwargs))),
            )
            self._operations.append(operation)
        return result

    def refuse(self, cause: str) -> NoReturn:
        self.refusal = self.refusal or with_running_line(cause)
        raise Unrecordable(self.refusal)

    def holds(self, tensor: Tensor) -> bool:
        return self._buffers.get(_storage(tensor)) in self._held

    def finish(self, *tensors: Sequence[Tensor]) -> tuple[Tape, Binding]:
        """Return the tape, given the function's arguments, its results and its gradients."""
        for generator, _ in self.drawn.values():
            self._require_undisturbed(generator)
        inputs, outputs, gradients = (tuple(map(self._view, each)) for each in tensors)
        written = {view.buffer for each in self._operations for view in each.written}
        # Two storages can overlap only where one of them is borrowed, as from numpy.
        shared = self._held.items() if not all(x.resizable() for x in self._held.values()) else ()
        spans = sorted((x.data_ptr(), x.nbytes(), n) for n, x in shared if x.nbytes())
        for (start, size, one), (later, _, other) in itertools.combinations(spans, 2):
            if 0 < later < start + size and written & {one, other}:
                raise Unrecordable("it writes to an array that it also reads as another tensor")
        sizes, held = tuple(self._sizes.values()), tuple(self._held)
        tape = Tape(sizes, held, tuple(self._operations), inputs, outputs, gradients)
        return tape, Binding(self._held, list(self._generators.values()), self._device)

    def _require_undisturbed(self, generator: torch.Generator) -> None:
        drawn = self.drawn.get(generator._cdata)  # type: ignore[attr-defined]
        if drawn and not drawn[1].equal(generator.get_state()):
            self.refuse(RESEEDS)

    def _require_recordable(self, function: Any, args: Any) -> None:
        if function.namespace == "c10d":  # the other ranks may not be recording
            self.refuse("it calls torch.distributed")
        if torch.Tag.data_dependent_output in function.tags:
            self.refuse("it reads a tensor's value in Python")
        if function is _aten.index.Tensor:
            varies = any(each.dtype in (torch.bool, torch.uint8) for each in find(Tensor, args[1]))
        else:
            varies = torch.Tag.dynamic_output_shape in function.tags
        if varies:
            self.refuse("the shape of a tensor depends on the values of another")
        if torch.Tag.inplace_view in function.tags and not self.has_made(args[0]):
            self.refuse("it changes the shape of a tensor that outlasts it")

    def _is_plain(self, tensor: Tensor) -> bool:
        return (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.layout == torch.strided
            and tensor.device.type == self._device.type
            and not (tensor.is_complex() or tensor.is_neg() or tensor._is_zerotensor())
        )

    def _symbol(self, argument: Any) -> Any:
        if isinstance(argument, torch.Generator):
            self._generators.setdefault(argument._cdata, argument)  # type: ignore[attr-defined]
            return RandomSource(list(self._generators).index(argument._cdata))  # type: ignore[attr-defined]
        return self._view(argument) if isinstance(argument, Tensor) else argument

    def _view(self, tensor: Tensor) -> View:
        buffer = self._buffers.setdefault(_storage(tensor), len(self._sizes))
        self._sizes[buffer] = tensor.untyped_storage().nbytes()
        if not self.has_made(tensor):
            self._held[buffer] = tensor.untyped_storage()
        offset = int(tensor.storage_offset())
        return View(buffer, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)


def is_composite(function: Any) -> bool:
    """Say whether torch's C++ defines an operation by others. ``_op_dk`` then runs that code."""
    name = function.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, COMPOSITE
    )


def is_view(function: Any) -> bool:
    """Say whether an operation only gives another view of the same memory."""
    is_marked = function.is_view or torch.Tag.inplace_view in function.tags
    return is_marked or function.overloadpacket.__name__ in _UNMARKED_VIEWS


def _storage(tensor: Tensor) -> UntypedStorage:
    """Torch keeps this one Python object for as long as the memory lasts, so it can be a key."""
    return tensor.untyped_storage()


def _generator_of(function: Any, args: Any, kwargs: Any) -> torch.Generator | None:
    """Return the generator that an operation draws from, if it draws."""
    if torch.Tag.nondeterministic_seeded not in function.tags:
        return None
    if given := next(find(torch.Generator, (args, kwargs)), None):
        return given
    tensor = next(find(Tensor, args), None)
    device = torch.device(kwargs.get("device") or "cpu") if tensor is None else tensor.device
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return torch.default_generator


def _written(function: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    """Yield the arguments whose values an operation changes."""
    if function.overloadpacket in (_aten.native_batch_norm, _aten.cudnn_batch_norm) and args[5]:
        yield from find(Tensor, args[3:5])  # their schemas do not say so
    if function._schema.is_mutable and not is_view(function):
        for position, argument in enumerate(function._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = args[position] if position < len(args) else kwargs.get(argument.name)
                yield from find(Tensor, given)
