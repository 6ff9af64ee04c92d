"""The first pass: from torch's operations to statements on strided memory.

It runs the tape on tensors that are never read or written, under a mode that turns each operation
into statements. So torch itself works out views, shapes and types, and an operation can be
defined in ordinary tensor code.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._decomp import decomposition_table

from a2c_ppo_acktr.engines.cpu.decompositions import DECOMPOSITIONS, foreach
from a2c_ppo_acktr.engines.cpu.indexing import INDEXING
from a2c_ppo_acktr.engines.cpu.primitives import PRIMITIVES
from a2c_ppo_acktr.engines.cpu.products import PRODUCTS
from a2c_ppo_acktr.engines.cpu.statements import Ref, TorchCall
from a2c_ppo_acktr.engines.cpu.writer import EFFECTS, StatementWriter, Unsupported
from a2c_ppo_acktr.engines.recorder import COMPOSITE, DispatchMode, is_composite, is_view
from a2c_ppo_acktr.engines.tape import Operation, Tape, View, find, replace

_RULES = PRIMITIVES | INDEXING | PRODUCTS


class Lowering(DispatchMode):
    """Lowers a tape. The result is in ``writer``.

    ``buffers`` gives the statements' number for each of the tape's buffers that outlasts a run.
    """

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.writer = StatementWriter()
        self._tape = tape
        self._storages: dict[int, UntypedStorage] = {}  # by the tape's numbers
        self._open: list[Any] = []  # the operations whose decompositions are running
        lasting = {*tape.held, *(view.buffer for view in (*tape.outputs, *tape.gradients))}
        uses = [{view.buffer for view in find(View, each)} - lasting for each in tape.operations]
        remaining = Counter(number for numbers in uses for number in numbers)
        with torch.no_grad():
            for operation, numbers in zip(tape.operations, uses, strict=True):
                self._lower(operation)
                remaining.subtract(numbers)
                for number in (each for each in numbers if not remaining[each]):
                    self._storages.pop(number, None)  # together they could take gigabytes
        self.buffers = {x: self.writer.buffer(self._storage(x)) for x in sorted(lasting)}

    def _storage(self, number: int) -> UntypedStorage:
        if number not in self._storages:
            self._storages[number] = UntypedStorage(self._tape.sizes[number])
            self.writer.buffer(self._storages[number])  # now, or it could be taken for a result
        return self._storages[number]

    def _tensor(self, view: View) -> Tensor:
        return view.over(self._storage(view.buffer))

    def _lower(self, operation: Operation) -> None:
        writer, function = self.writer, operation.function
        is_a_check = not (operation.written or any(operation.results))  # it can only raise
        if operation.draws or is_a_check or function.namespace != "aten":
            return self._leave_to_torch(operation, in_order=True)
        args, kwargs = operation.bound(self._tensor, ())
        mark = writer.mark()
        try:
            results = self.__torch_dispatch__(function, (), args, kwargs)
            for view, result in operation.paired(results):
                if view.buffer not in self._storages or not operation.written:
                    self._keep(view, result, mark.buffers)
        except Exception:  # torch's decompositions refuse what they lack in many ways
            writer.rewind(mark)
            self._leave_to_torch(operation, in_order=False)

    def _keep(self, view: View, result: Tensor, first_new: int) -> None:
        """Put a result where the tape expects it. A new one that is laid out so needs no copy."""
        storage = result.untyped_storage()
        laid_out = result.storage_offset(), tuple(result.shape), result.stride(), result.dtype
        if (
            view.buffer not in self._storages
            and laid_out == view[1:]
            and storage.nbytes() == self._tape.sizes[view.buffer]
            and self.writer.adopt(storage, first_new)
        ):
            self._storages[view.buffer] = storage
        else:
            self.writer.copy(self._tensor(view), result)

    def _leave_to_torch(self, operation: Operation, in_order: bool) -> None:
        """With ``in_order`` it is never dropped, and keeps its place among the others that are."""
        refs = [(Ref(EFFECTS, 0, (), torch.uint8), True)] if in_order else []
        written = {*operation.written, *operation.results}
        rows: dict[View, int] = {}
        for view in dict.fromkeys(find(View, operation)):
            rows[view] = len(refs)
            refs.append((self.writer.span(self._tensor(view), view in written), view in written))

        def renumbered(each: Any) -> Any:
            return each._replace(buffer=rows[each], offset=0) if isinstance(each, View) else each

        call = Operation(*replace(tuple(operation), renumbered))
        self.writer.statements.append(TorchCall(call, tuple(refs)))

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), function.overloadpacket.__name__
        if not (is_aten := function.namespace == "aten"):
            name = f"{function.namespace}::{name}"
        elif name == "div" and not kwargs.get("rounding_mode") and "out" not in kwargs:
            name, kwargs = "true_divide", {}
        if name in _RULES and "out" not in kwargs:
            return _RULES[name](self.writer, function, *args, **kwargs)
        if is_view(function) and not is_composite(function):
            return function(*args, **kwargs)
        if "upsample" in name and "nearest" not in name and not args[0].is_floating_point():
            raise Unsupported(function)  # torch's decomposition rounds otherwise than its kernel
        if self._open.count(function) > 2:  # torch's decompositions can go round in a circle
            raise Unsupported(function)
        self._open.append(function)
        try:
            with self:
                if not is_aten:  # torch's decompositions end in these
                    return function.impl_aten(*args, **kwargs)
                if "out" in kwargs:
                    return kwargs.pop("out").copy_(function.overloadpacket(*args, **kwargs))
                if name in DECOMPOSITIONS:
                    return DECOMPOSITIONS[name](*args, **kwargs)
                if is_composite(function):
                    return function._op_dk(COMPOSITE, *args, **kwargs)
                if name.startswith("_foreach_"):
                    return foreach(name.removeprefix("_foreach_"), *args, **kwargs)
                if name.endswith("_"):
                    return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **kwargs))
                return decomposition_table[function](*args, **kwargs)
        finally:
            self._open.pop()
