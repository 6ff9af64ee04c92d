"""A traced function as plain data: the list of ATen operations that it ran."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor: an input, or the result of an operation."""

    index: int


@dataclass(frozen=True)
class Number:
    """Stands for a Python number. It is an input, so a new value needs no new compile."""

    index: int
    dtype: torch.dtype


class Input(NamedTuple):
    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if contiguous
    dtype: torch.dtype

    def empty(self) -> Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype)


class Operation(NamedTuple):
    name: str  # such as "aten.add.Tensor"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[int, ...]  # their slots
    writes: bool  # to one of its arguments

    def reads(self) -> set[int]:
        return {each.index for each in find(Slot, (self.args, self.kwargs))}


class Tape(NamedTuple):
    """Holds no values and no names, so its ``repr`` is the same wherever the maths is."""

    inputs: tuple[Input, ...]
    numbers: int
    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]

    def renumbered(self) -> "Tape":
        """With no gaps among its slots, so that what was left out leaves no mark."""
        made = (slot for operation in self.operations for slot in operation.results)
        new = {slot: i for i, slot in enumerate([*(each.slot for each in self.inputs), *made])}

        def moved(nest: Any) -> Any:
            return replace(nest, lambda x: Slot(new[x.index]) if isinstance(x, Slot) else x)

        operations = tuple(
            Operation(name, moved(args), moved(kwargs), tuple(new[i] for i in results), writes)
            for name, args, kwargs, results, writes in self.operations
        )
        inputs = tuple(each._replace(slot=new[each.slot]) for each in self.inputs)
        return Tape(inputs, self.numbers, operations, tuple(new[i] for i in self.outputs))

    def examples(self) -> list[Tensor]:
        """Tensors that are laid out as ``replay`` takes them."""
        numbers = torch.empty(self.numbers, dtype=torch.float64)
        return [*(each.empty() for each in self.inputs), numbers]

    @torch.no_grad()
    def replay(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Run the operations on the inputs, which end with a vector of the numbers."""
        *given, numbers = tensors
        slots = {each.slot: tensor for each, tensor in zip(self.inputs, given, strict=True)}

        def filled(argument: Any) -> Any:
            if isinstance(argument, Number):
                return numbers[argument.index].to(argument.dtype)
            return slots[argument.index] if isinstance(argument, Slot) else argument

        for operation in self.operations:
            args, kwargs = replace((operation.args, operation.kwargs), filled)
            result = attrgetter(operation.name)(torch.ops)(*args, **kwargs)
            slots.update(zip(operation.results, find(Tensor, result), strict=True))
        return [slots[each].clone() for each in self.outputs]


def find(kind: type, nest: Any) -> Iterator[Any]:
    """Yield what is of this kind, in nested lists, tuples and dictionaries."""
    if isinstance(nest, kind):
        yield nest
    elif isinstance(nest, list | tuple | dict):
        for each in nest.values() if isinstance(nest, dict) else nest:
            yield from find(kind, each)


def replace(nest: Any, change: Callable[[Any], Any]) -> Any:
    """Return nested lists, tuples and dictionaries, with all else in them changed."""
    if isinstance(nest, dict):
        return {key: replace(each, change) for key, each in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)([replace(each, change) for each in nest])
    return change(nest)


def needed(
    operations: Sequence[Operation], slots: Iterable[int]
) -> tuple[list[Operation], set[int]]:
    """Return the operations that write or that lead to these slots, and every slot that counts."""
    kept, wanted = [], set(slots)
    for operation in reversed(operations):
        if operation.writes or not wanted.isdisjoint(operation.results):
            kept.append(operation)
            wanted |= operation.reads()
    return kept[::-1], wanted
