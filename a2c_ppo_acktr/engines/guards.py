"""Notices any change to what a recorded function would do, by running its Python again.

While a function is recorded, ``CallLog`` notes each call that it makes to torch. Later the function
runs under ``LogCheck``, which holds each call against the log and hands back a token for the
result, so that no arithmetic is done. Whatever the Python has read, be it an attribute, a global
or a file, then shows as another call, another tensor or another number.

A *token* is a tensor of the right shape that stands for a result. A *cell* is a tensor that stands
for a number on the tape. A tensor is from *outside* if no call has made it.
"""

import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from a2c_ppo_acktr.engines.recorder import Recorder
from a2c_ppo_acktr.engines.sources import with_running_line
from a2c_ppo_acktr.engines.tape import find

# These reach a tensor's values with no operation that the recorder would see.
_READERS = {"numpy", "tolist", "__array__", "__repr__", "__dlpack__", "__reduce_ex__", "__format__"}
_READERS |= {"apply_", "data_ptr", "untyped_storage"}
_BUILDERS = {"tensor", "as_tensor", "asarray", "new_tensor"}
# These take a tensor wherever they take a number.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "rtruediv", "lerp"}
_ARITHMETIC |= {"gt", "ge", "lt", "le", "clamp", "clip", "clamp_min", "clamp_max"}
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
_HOOKS = {"register_hook", "register_post_accumulate_grad_hook"}
_SET_GRAD, _SET_DATA, _GET_GRAD_FN = (
    Tensor.grad.__set__,  # type: ignore[union-attr]
    Tensor.data.__set__,  # type: ignore[attr-defined]
    Tensor.grad_fn.__get__,  # type: ignore[union-attr]
)


class Changed(BaseException):
    """The function has not done what the log says. The code's own ``except`` lets it pass."""


@dataclass(slots=True)
class _Call:
    function: Any
    values: list[Any]  # its arguments, and then the values of its keywords
    keywords: tuple[str, ...]
    cells: dict[int, Tensor]  # that stand for some of the numbers among the values
    is_autocast: bool
    result: Any = None


@dataclass(slots=True)
class _Array:
    """A numpy argument. Torch may have copied it, or may go on reading its memory."""

    original: np.ndarray
    values: np.ndarray

    def is_like(self, now: Any) -> bool:
        return all(
            isinstance(each, np.ndarray)
            and (each.dtype, each.shape) == (self.values.dtype, self.values.shape)
            and each.tobytes() == self.values.tobytes()
            for each in (now, self.original)
        )


class CallLog(TorchFunctionMode):
    """Also hands numbers to torch as tensors, so that a new value needs no new recording."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.outside: dict[
            Tensor, tuple[Any, ...]
        ] = {}  # tensors that no call made, and each state
        self.assigned: set[Tensor] = set()  # parameters whose .grad it sets
        self.cleared: set[Tensor] = set()  # parameters whose old gradients it drops
        self.hides_code = False  # whether Python runs in its backward pass, where no log reaches
        self._recorder: Any = recorder
        self._tokens = WeakIdKeyDictionary()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        values = [*args, *kwargs.values()]
        with _disable_current_modes():
            self._inspect(function, name, args)
            cells = _cells(name.strip("_"), values)
            call = _Call(function, self.noted(values), tuple(kwargs), cells, _is_autocast())
        self.calls.append(call)
        values = [cells.get(position, each) for position, each in enumerate(values)]
        args, kwargs = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
        if name == "item" and sys._getframe(1).f_code.co_name == "_get_value":
            result = args[0].double()  # a torch optimiser's count of steps
        else:
            result = _without_reading(function, name, args, kwargs)
        with _disable_current_modes():
            call.result = self.noted(result, is_result=True)
        return result

    def noted(self, value: Any, is_result: bool = False) -> Any:
        """Copy a value for the log, with a token in place of each tensor that a call has made."""
        if isinstance(value, Tensor):
            self.hides_code |= isinstance(value.grad_fn, BackwardCFunction)
            if value not in self._tokens and value not in self.outside:
                if is_result:
                    self._tokens[value] = torch.zeros((), dtype=value.dtype).expand(value.shape)
                else:
                    self.outside[value] = state_of(value)
                    self.hides_code |= _has_hooks(value)
            return self._tokens.get(value, value)
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            items = [self.noted(each, is_result) for each in value]
            return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
        if isinstance(value, dict):
            return {key: self.noted(each, is_result) for key, each in value.items()}
        return (
            _Array(value, value.copy())
            if isinstance(value, np.ndarray) and not is_result
            else value
        )

    def _inspect(self, function: Any, name: str, args: Any) -> None:
        recorder = self._recorder
        lists = [each for each in args if isinstance(each, list | tuple)]
        splits_by_values = name == "tensor_split" and isinstance([*args, None][1], Tensor)
        if (
            name in _READERS
            or splits_by_values
            or (name in _BUILDERS and any(True for _ in find(Tensor, lists)))
        ):
            recorder.refuse("it reads a tensor's value in Python")
        if function == _SET_DATA or (name == "requires_grad_" and args[0] not in self._tokens):
            recorder.refuse("it changes a tensor's .data or .requires_grad")
        if function == _SET_GRAD:
            recorder.watch_gradient(args[0])
            self.assigned.add(args[0])
            if args[0].grad is recorder.leaves.get(args[0]):
                self.cleared.add(args[0])
        self.hides_code |= name in _HOOKS or function == _GET_GRAD_FN


class LogCheck(TorchFunctionMode):
    """Raises ``Changed`` at the first call that is not the log's. New numbers are just taken in."""

    def __init__(self, log: CallLog) -> None:
        super().__init__()
        self.calls: Iterator[_Call] = iter(log.calls)
        self.new_number: str | None = None  # where the first one was met
        self._outside = log.outside

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = next(self.calls, None)
        values = (*args, *kwargs.values()) if kwargs else args
        if (
            call is None
            or function != call.function
            or len(values) != len(call.values)
            or tuple(kwargs or ()) != call.keywords
            or _is_autocast() != call.is_autocast
        ):
            raise Changed(with_running_line("it makes another call"))
        if not all(map(operator.is_, values, call.values)):
            self._compare(values, call)
        if function is torch._C._set_grad_enabled:  # Python can ask for this without a call
            function(*args)
        return call.result.copy() if type(call.result) is list else call.result

    def _compare(self, values: Any, call: _Call) -> None:
        for position, (now, then) in enumerate(zip(values, call.values, strict=True)):
            if now is then or self.is_same(now, then):
                continue
            if position not in call.cells or not _is_number(now):
                raise Changed(with_running_line("it passes another value"))
            call.cells[position].fill_(now)
            call.values[position] = now
            self.new_number = self.new_number or call.function.__name__

    def is_same(self, now: Any, then: Any) -> bool:
        if isinstance(then, _Array):
            return then.is_like(now)
        if type(now) is not type(then):
            return False
        if isinstance(now, Tensor):  # a new tensor over the same memory will do
            return now is then or (
                not now.requires_grad and state_of(now) == self._outside.get(then)
            )
        if isinstance(now, dict):
            now, then = list(now.items()), list(then.items())
        elif isinstance(now, slice):
            now, then = (now.start, now.stop, now.step), (then.start, then.stop, then.step)
        if isinstance(now, list | tuple):
            is_identical = len(now) == len(then) and all(map(operator.is_, now, then))
            return is_identical or (len(now) == len(then) and all(map(self.is_same, now, then)))
        return bool(now == then or (now != now and then != then))


def state_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return all about a tensor that a recording relies on."""
    layout = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return *layout, tensor.requires_grad, tensor.requires_grad and _has_hooks(tensor)


def _has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def _is_autocast() -> bool:
    return torch._C._is_any_autocast_enabled()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.floating | np.integer) and type(value) is not bool


def _cells(name: str, values: list[Any]) -> dict[int, Tensor]:
    """Return a tensor for each number of an arithmetic call on floats."""
    if (name not in _ARITHMETIC and name not in _FACTORS) or (name == "rsub" and values[2:]):
        return {}
    tensors = [each for each in values if isinstance(each, Tensor)]
    if not isinstance(like := values[0], Tensor) or any(x.dtype != like.dtype for x in tensors):
        return {}
    if like.dtype not in (torch.float32, torch.float64):
        return {}
    numbers = {position: each for position, each in enumerate(values) if _is_number(each)}
    return {position: like.new_tensor(float(number)) for position, number in numbers.items()}


def _without_reading(function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Make a call, in other words where torch's own way would read a tensor's value."""
    if isinstance(kwargs.get(factor := _FACTORS.get(name.strip("_"), "")), Tensor):
        args[1] = args[1] * kwargs.pop(factor)
    elif name == "one_hot" and (classes := kwargs.get("num_classes", [-1, *args[1:]][-1])) > 0:
        zeros = args[0].new_zeros(*args[0].shape, classes)
        return zeros.scatter_(-1, args[0].unsqueeze(-1), 1)
    return function(*args, **kwargs)
