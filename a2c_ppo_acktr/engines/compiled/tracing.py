"""Traces one call: its tape, the tensors that it works on, and the Python state that it froze."""

import inspect
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import TreeSpec, tree_flatten

from a2c_ppo_acktr.engines.compiled.recorder import Recorder, Undo
from a2c_ppo_acktr.engines.compiled.sources import blame_raiser
from a2c_ppo_acktr.engines.compiled.tape import Tape, find
from a2c_ppo_acktr.engines.compiled.watch import Watch

# These reach a tensor's values with no operation that the recorder would see.
_READERS = {"numpy", "tolist", "__array__", "__repr__", "__dlpack__", "apply_", "__reduce_ex__"}
_BUILDERS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_SCALED = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}

_running = threading.local()


@dataclass
class Subject:
    """A function of tensors, and what surrounds it."""

    function: Callable[..., Any]
    owner: Any  # from which its Python state is reached
    apart: Collection[Tensor] = ()  # it never reads the part of these that it writes
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered around a trace


@dataclass
class Trace:
    watch: Watch
    cause: str | None  # why the tape cannot stand for the function
    tape: Tape
    held: list[Tensor]  # the inputs that follow the arguments
    draws: list[Callable[[], Any]]
    leaves: list[Any]  # of the result
    structure: TreeSpec
    read_coefficients: set[str]

    def summary(self) -> str:
        """All that was frozen."""
        constants = [each for each in self.leaves if not isinstance(each, Tensor)]
        return repr((self.tape, self.held[-1].tolist(), constants, self.structure))


def trace(
    subject: Subject, arguments: Sequence[Tensor], coefficients: Mapping[str, Tensor], twice: bool
) -> Trace:
    """Leaves all as it was. A second call, on top of the first, shows what one leaves behind."""
    given = subject.owner.given(coefficients) if coefficients else nullcontext()
    with given, ExitStack() as undo:
        first = _trace(subject, arguments, coefficients, undo)
        if twice and not (first.cause or first.read_coefficients):
            second = _trace(subject, arguments, coefficients, undo)
            if second.cause or second.summary() != first.summary():
                first.cause = second.cause or "it does not run the same operations in each call"
    first.watch.forget(vars(subject.owner), coefficients)
    return first


def failed(subject: Subject, arguments: Sequence[Tensor], error: Exception) -> Trace:
    """For a call whose trace raised. If the fault is the code's own, this raises it again."""
    with undone(subject.owner, partial(subject.function, *arguments)) as watch:
        cause = blame_raiser(f"tracing it raised {error!r}", error)
    return Trace(watch, cause, Tape((), 0, (), ()), [], [], [], tree_flatten(None)[1], set())


@contextmanager
def undone(owner: Any, call: Callable[[], Any]) -> Iterator[Watch]:
    """What the call does to tensors and to Python's state lasts only for the block."""
    watch, changes = Watch(owner), Undo()
    try:
        with watch.following(), changes:
            call()
        yield watch
    finally:
        changes.undo()
        watch.restore()


def _trace(
    subject: Subject, arguments: Sequence[Tensor], given: Mapping[str, Tensor], undo: ExitStack
) -> Trace:
    watch = Watch(subject.owner)
    recorder = Recorder(arguments, dict(given))
    undo.callback(recorder.undo)
    with _plain_optimisers(recorder, watch) as stepped, _no_validation():
        try:
            with watch.following(), subject.setting(), _Calls(recorder), recorder:
                result = subject.function(*arguments)
        except BaseException:
            watch.restore()
            raise
    leaves, structure = tree_flatten(result)
    tape = recorder.finish([each for each in leaves if isinstance(each, Tensor)], subject.apart)
    causes = watch.effects + recorder.causes
    if changed := watch.changed():
        causes.append(watch.blame(f"it changes {changed}", changed))
        watch.restore()
    for key, (leaf, before) in recorder.leaves.items():
        is_left = leaf.grad is not before and key not in stepped
        if is_left and leaf.numel() and not recorder.made(leaf):
            cause = f"it leaves a gradient on {watch.name_of(leaf)}, which it does not optimise"
            causes.append(cause)
    held = [each.detach() for each in recorder.inputs.values()][len(arguments) :]
    held.append(torch.tensor(recorder.numbers, dtype=torch.float64))
    first = causes[0] if causes else None
    return Trace(
        watch, first, tape, held, recorder.draws, leaves, structure, recorder.read_coefficients
    )


class _Calls(TorchFunctionMode):
    """Sees the calls that never reach the recorder, and respells those that need a number."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "item" and sys._getframe(1).f_code.co_name == "_get_value":
            return args[0].double()  # an optimiser's count of steps
        if (factor := _SCALED.get(name.rstrip("_"))) in kwargs and len(args) > 1:
            args = (args[0], args[1] * kwargs.pop(factor), *args[2:])
        elif name == "one_hot" and (classes := kwargs.get("num_classes", args[-1])) is not args[0]:
            if classes > 0:  # torch's would read the indices, to check them
                return (args[0][..., None] == torch.arange(classes)).long()
        elif name in _READERS:
            self._recorder.read(args[:1])
        elif name in _BUILDERS:
            lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
            self._recorder.read(list(find(Tensor, lists)))
        elif name == "__set__" and func.__self__ is Tensor.data:
            self._recorder.refuse("it assigns to a tensor's .data")
            return None
        return func(*args, **kwargs)


@contextmanager
def _plain_optimisers(recorder: Recorder, watch: Watch) -> Iterator[set[int]]:
    """Have each torch optimiser that steps take its simplest form. Yields its parameters' ids."""
    stepped: set[int] = set()

    def prepare(optimiser: Any) -> None:
        for group in optimiser.param_groups:
            stepped.update(map(id, group["params"]))
            _make_state(optimiser, group)
        watch.reach(vars(optimiser), type(optimiser).__name__)
        for group in optimiser.param_groups:
            forms = {key: group[key] for key in ("fused", "foreach") if group.get(key)}
            stack.callback(group.update, forms)
            group.update(dict.fromkeys(forms, False))
            rate = group.get("lr")
            if isinstance(rate, Tensor) and recorder.follows_the_call(rate):  # set by each step
                watch.forget(group, ["lr"])
                stack.callback(group.update, lr=float(rate))

    with ExitStack() as stack:
        before, _running.prepare = getattr(_running, "prepare", None), prepare
        stack.callback(setattr, _running, "prepare", before)
        yield stepped


def _make_state(optimiser: Any, group: dict[str, Any]) -> None:
    """Torch's optimisers would make it in their first step, which would then be unlike the rest."""
    if start := getattr(optimiser, "_init_group", None):
        idle = [each for each in group["params"] if each.grad is None]
        for each in idle:
            each.grad = torch.zeros_like(each)
        start(group, *([] for _ in range(len(inspect.signature(start).parameters) - 1)))
        for each in idle:
            each.grad = None


def _before_step(optimiser: Any, *_: Any) -> None:
    if prepare := getattr(_running, "prepare", None):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            prepare(optimiser)


register_optimizer_step_pre_hook(_before_step)


@contextmanager
def _no_validation() -> Iterator[None]:
    """torch.distributions would read its arguments, only to raise; a NaN still reaches the loss."""
    kind = torch.distributions.Distribution
    before = kind._validate_args
    kind.set_default_validate_args(False)
    try:
        yield
    finally:
        kind.set_default_validate_args(before)
