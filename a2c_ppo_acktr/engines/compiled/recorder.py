"""Runs a function on its real tensors, writes down each ATen operation, and undoes them all."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from a2c_ppo_acktr.engines.compiled.sources import blame_caller
from a2c_ppo_acktr.engines.compiled.tape import (
    Input,
    Number,
    Operation,
    Slot,
    Tape,
    find,
    needed,
    replace,
)

_aten: Any = torch.ops.aten
_MOST_OPERATIONS = 6000  # minutes of compiling
# Each of these has an overload that takes a tensor in place of a number.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "gt", "ge", "lt", "le", "lerp"}
_CLAMPS = {"clamp", "clamp_min", "clamp_max"}


class Undo(TorchDispatchMode):
    """``undo`` puts back the tensors, gradients and generators that operations changed."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[int, tuple[Tensor, Tensor | None]] = {}  # and their gradients before
        self._saved: dict[Any, tuple[Tensor, Tensor]] = {}
        self._generators: list[tuple[torch.Generator, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        for tensor in find(Tensor, args):
            if tensor.requires_grad and tensor.is_leaf:
                self.leaves.setdefault(id(tensor), (tensor, tensor.grad))
        for tensor in _written(func, args, kwargs):
            if tensor.layout == torch.strided and tensor.numel():
                self._saved.setdefault(_place(tensor), (tensor.detach(), tensor.clone()))
        if torch.Tag.nondeterministic_seeded in func.tags:
            generator = next(find(torch.Generator, (args, kwargs)), torch.default_generator)
            self._generators.append((generator, generator.get_state()))
        return func(*args, **kwargs)

    @torch.no_grad()
    def undo(self) -> None:
        for tensor, before in reversed(self._saved.values()):
            tensor.copy_(before)
        for generator, state in reversed(self._generators):
            generator.set_state(state)
        for leaf, gradient in self.leaves.values():
            leaf.grad = gradient


class Recorder(Undo):
    """Every tensor that the function did not make becomes an input, whoever holds it.

    It notes what it cannot record in ``causes`` and goes on, since the code may catch exceptions.
    """

    def __init__(self, arguments: Sequence[Tensor], coefficients: dict[str, Tensor]) -> None:
        super().__init__()
        self.causes: list[str] = []
        self.numbers: list[float] = []
        self.draws: list[Callable[[], Any]] = []  # each fills an input with random numbers
        self.read_coefficients: set[str] = set()  # whose values Python asked for
        self.inputs: dict[int, Tensor] = {}  # by slot
        self._operations: list[Operation] = []
        self._tensors: list[Tensor] = []  # by slot; alive, so that no id or address comes twice
        self._slots: dict[Any, int] = {}  # by id, and by place
        self._made: set[int] = set()  # the storages of results
        self._targets: list[Tensor] = []
        self._constants: set[int] = set()
        self._arguments = [self._slot(each) for each in arguments]
        self._coefficients = {self._slot(each): name for name, each in coefficients.items()}

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = super()._run(func, args, kwargs)
        if func.namespace == "profiler" or self.causes:
            return result
        tensors = list(find(Tensor, (args, kwargs, result)))
        if not all(map(_is_plain, tensors)):
            self.refuse("it uses a tensor that is not a dense one on the CPU")
        elif func.namespace not in ("aten", "prims", "a2c_ppo_acktr"):
            self.refuse(f"it calls {func}, which is not one of torch's operations")
        elif torch.Tag.data_dependent_output in func.tags:
            self.read(tensors)
        elif _has_varying_shape(func, args):
            self.refuse("the shape of a tensor depends on the values of another")
        elif torch.Tag.nondeterministic_seeded in func.tags and "attention" not in str(func):
            self._draw(func, args, kwargs, result)
        elif func is _aten.lift_fresh.default:  # torch.tensor(...) or torch.from_numpy(...)
            self._constants.add(slot := self._add_input(result.detach()))
            self._slots[id(result)] = slot
            self._tensors.append(result)
        else:
            self._record(func, args, kwargs, result)
        return result

    def refuse(self, cause: str) -> None:
        self.causes.append(blame_caller(cause))

    def read(self, tensors: Sequence[Tensor]) -> None:
        """Python has seen these values. That is harmless if they follow from Python's own."""
        if self.causes:
            return
        slots = {self._slot(each) for each in tensors}
        storages = {_storage(each) for each in tensors}
        for operation in reversed(self._operations):
            touched = operation.reads()
            is_written = operation.writes and any(
                _storage(self._tensors[each]) in storages for each in touched
            )
            if is_written or not slots.isdisjoint(operation.results):
                slots |= touched
                storages |= {_storage(self._tensors[each]) for each in touched}
        origins = (slots & self.inputs.keys()) - self._constants
        self.read_coefficients |= {self._coefficients[s] for s in origins & {*self._coefficients}}
        if origins - self._coefficients.keys():
            self.refuse("it reads a tensor's value in Python")

    def made(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._made

    def follows_the_call(self, tensor: Tensor) -> bool:
        return self.made(tensor) or self._slots.get(id(tensor)) in self._coefficients

    def finish(self, outputs: Sequence[Tensor], apart: Collection[Tensor]) -> Tape:
        """Leaves in ``inputs`` those that count. Views of ``apart`` are known not to collide."""
        slots = tuple(self._slot(each) for each in outputs)
        operations, wanted = needed(self._operations, slots)
        wanted |= set(self._arguments)
        self.inputs = {slot: each for slot, each in self.inputs.items() if slot in wanted}
        written = {_storage(each) for each in self._targets} - {_storage(each) for each in apart}
        if any(_storage(self._tensors[slot]) in written for slot in self._coefficients):
            self.read_coefficients |= set(self._coefficients.values())
        shared = [each for each in self.inputs.values() if _storage(each) in written]
        for target in self._targets:
            if _storage(target) in written and sum(_overlap(target, x) for x in shared) > 1:
                self.causes.append("it writes to a tensor that it also holds another view of")
        if len(operations) > _MOST_OPERATIONS:
            self.causes.append(f"it runs {len(operations):,} operations, too many to compile")
        inputs = tuple(
            Input(slot, tuple(x.shape), None if x.is_contiguous() else x.stride(), x.dtype)
            for slot, x in self.inputs.items()
        )
        return Tape(inputs, len(self.numbers), tuple(operations), slots).renumbered()

    def _record(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        targets = list(_written(func, args, kwargs))
        if targets and not any(each.numel() for each in targets):
            return
        self._targets += [each for each in targets if not self.made(each)]
        if func is _aten.index_copy_.default and not self.made(args[0]):
            # Inductor writes in place only to an input. Behind a view it would copy all of it.
            self._add_input(args[0])
        name, args = self._with_numbers_as_inputs(func, args)
        args, kwargs = replace((args, kwargs), self._symbol)
        results = list(find(Tensor, result))
        if not (func.is_view or targets):
            known = {_storage(self._tensors[each.index]) for each in find(Slot, (args, kwargs))}
            self._made |= {_storage(each) for each in results} - known
        slots = tuple(map(self._add, results))
        self._operations.append(Operation(name, args, kwargs, slots, bool(targets)))

    def _with_numbers_as_inputs(self, func: Any, args: Any) -> tuple[str, Any]:
        packet, _, overload = str(func).rpartition(".")
        name = packet.removeprefix("aten.").rstrip("_")
        takes_tensors = name in _CLAMPS or (
            name in _ARITHMETIC and len(args) == 2 + (name == "lerp")
        )
        if not (takes_tensors and overload in ("Tensor", "Scalar", "default")):
            return str(func), args
        if getattr(args[0], "dtype", None) not in (torch.float32, torch.float64):
            return str(func), args
        lifted = list(args)
        for position, value in enumerate(args):
            if type(value) in (int, float):
                lifted[position] = Number(len(self.numbers), args[0].dtype)
                self.numbers.append(value)
        return f"{packet}.Tensor", tuple(lifted)

    def _draw(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Torch draws before each call, in the same order, so the numbers are the eager ones."""
        fills, tensors = func._schema.is_mutable, list(find(Tensor, (args, kwargs)))
        is_blind = fills or func.overloadpacket.__name__.endswith("_like")
        if len(tensors) > is_blind or not isinstance(result, Tensor):
            self.refuse("it draws random numbers from a distribution that tensors describe")
            return
        drawn = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype)
        if fills:
            self.draws.append(partial(func, drawn, *args[1:], **kwargs))
            self._record(_aten.copy_.default, (args[0], drawn), {}, result)
        else:
            plain = [each.detach() if isinstance(each, Tensor) else each for each in args]
            self.draws.append(lambda: drawn.copy_(func(*plain, **kwargs)))
            self._record(_aten.clone.default, (drawn,), {}, result)

    def _symbol(self, argument: Any) -> Any:
        return Slot(self._slot(argument)) if isinstance(argument, Tensor) else argument

    def _slot(self, tensor: Tensor) -> int:
        slot = self._slots.get(id(tensor), self._slots.get(_place(tensor)))
        if slot is not None:
            return slot
        if self.made(tensor) and tensor.numel():
            self.refuse("it reaches a tensor's memory outside torch's operations")
        return self._add_input(tensor)

    def _add_input(self, tensor: Tensor) -> int:
        self.inputs[slot := self._add(tensor)] = tensor
        return slot

    def _add(self, tensor: Tensor) -> int:
        self._slots[id(tensor)] = self._slots[_place(tensor)] = len(self._tensors)
        self._tensors.append(tensor)
        return len(self._tensors) - 1


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return _storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _overlap(one: Tensor, other: Tensor) -> bool:
    return _storage(one) == _storage(other) and np.shares_memory(
        one.detach().numpy(), other.detach().numpy()
    )


def _written(func: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    if func is _aten.native_batch_norm.default and args[5]:  # its schema does not say so
        yield from find(Tensor, args[3:5])
    if func._schema.is_mutable:
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = args[position] if position < len(args) else kwargs.get(argument.name)
                yield from find(Tensor, given)


def _has_varying_shape(func: Any, args: Any) -> bool:
    if func is _aten.index.Tensor:
        return any(each.dtype in (torch.bool, torch.uint8) for each in find(Tensor, args[1]))
    return torch.Tag.dynamic_output_shape in func.tags


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
    )
