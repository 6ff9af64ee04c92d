"""The tape: what a function did, as a list of torch's operations on numbered buffers.

A buffer is the memory behind a tensor and all its views. It is *held* if it exists before the call,
as a weight's does, and is a temporary otherwise.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage


class CheckFailed(Exception):
    """A replay has stopped at an index out of range, or at a division by a whole 0."""


class View(NamedTuple):
    """A tensor, as a place in a buffer. The offset and the strides count elements."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def over(self, storage: UntypedStorage) -> Tensor:
        """Return the tensor that lies at this place in ``storage``."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


class RandomSource(NamedTuple):
    """Stands for the function's generator of this number."""

    number: int


class Operation(NamedTuple):
    """One of torch's operations. Views need none, since a ``View`` says where its elements lie."""

    function: Any  # such as torch.ops.aten.add.Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[View | None, ...]
    written: tuple[View, ...]  # the arguments that it changes in place

    @property
    def draws(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.function.tags

    def paired(self, returned: Any) -> Iterator[tuple[View, Tensor]]:
        """Pair each result's place with the tensor that a call of the operation has returned."""
        tensors = returned if isinstance(returned, list | tuple) else [returned]
        for view, tensor in zip(self.results, tensors, strict=False):
            if view is not None and tensor is not None:
                yield view, tensor

    def bound(
        self, tensor_at: Callable[[View], Any], generators: Sequence[torch.Generator]
    ) -> tuple[Any, Any]:
        """Return the arguments and the keywords, with real tensors and generators in them."""

        def real(each: Any) -> Any:
            if isinstance(each, RandomSource):
                return generators[each.number]
            return tensor_at(each) if isinstance(each, View) else each

        return replace((self.args, self.kwargs), real)


class Tape(NamedTuple):
    """It holds no values and no addresses, so its ``repr`` is the same wherever the maths is."""

    sizes: tuple[int, ...]  # of each buffer, in bytes
    held: tuple[int, ...]  # the buffers that exist before a call
    operations: tuple[Operation, ...]
    inputs: tuple[View, ...]  # the function's arguments
    outputs: tuple[View, ...]  # its results
    gradients: tuple[View, ...]  # that it leaves on parameters

    @torch.no_grad()
    def replay(self, binding: "Binding") -> list[Tensor]:
        """Run the operations on torch, and return the outputs and then the gradients."""
        storages, wanted = dict(binding.storages), (*self.outputs, *self.gradients)
        last_use = {
            view.buffer: operation
            for operation in self.operations
            for view in find(View, operation)
        }
        lasting = {*self.held, *(view.buffer for view in wanted)}

        def tensor_at(view: View) -> Tensor:
            if view.buffer not in storages:
                storages[view.buffer] = UntypedStorage(
                    self.sizes[view.buffer], device=binding.device
                )
            return view.over(storages[view.buffer])

        for operation in self.operations:
            args, kwargs = operation.bound(tensor_at, binding.generators)
            for view, result in operation.paired(operation.function(*args, **kwargs)):
                storages.setdefault(view.buffer, result.untyped_storage())
            for view in find(View, operation):
                if last_use[view.buffer] is operation and view.buffer not in lasting:
                    storages.pop(view.buffer, None)
        return list(map(tensor_at, wanted))


class Binding(NamedTuple):
    """The real objects that a tape works on."""

    storages: Mapping[int, UntypedStorage]  # for each held buffer
    generators: Sequence[torch.Generator]
    device: torch.device


def find(kind: type, nest: Any) -> Iterator[Any]:
    """Yield everything of this kind that nested lists, tuples and dictionaries hold."""
    if isinstance(nest, kind):
        yield nest
    elif isinstance(nest, list | tuple | dict):
        for each in nest.values() if isinstance(nest, dict) else nest:
            yield from find(kind, each)


def replace(nest: Any, change: Callable[[Any], Any]) -> Any:
    """Copy nested lists, tuples and dictionaries, and apply ``change`` to all else in them."""
    if isinstance(nest, dict):
        return {key: replace(each, change) for key, each in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)([replace(each, change) for each in nest])
    return change(nest)
