"""The one seam between readable tensor code and the back ends that replay it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.group_lock import alone
from a2c_ppo_acktr.core.machine import returning_freed_memory
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.engines.recording import Recording, undone
from a2c_ppo_acktr.engines.sources import Unrecordable
from a2c_ppo_acktr.engines.tape import Binding, CheckFailed, Tape

# A function gets a second chance, since its first call may only have set something up.
_MOST_FAILURES = 2
_MOST_SHAPES = 64
_MANY_RECORDINGS = 10
# Whether a recording is under way; and within ``unchanged``, the recordings that have been checked.
_is_inside = ContextVar("is_inside", default=False)
_checked: ContextVar[dict[Any, Any] | None] = ContextVar("checked", default=None)


class Replay(Protocol):
    """What a back end makes of a tape."""

    is_portable: bool  # whether its results have the same bits on any processor

    @property
    def gradients(self) -> Sequence[Tensor]: ...

    def run(self, arguments: Sequence[Tensor], runs: tuple[int, ...] = ()) -> list[Tensor]: ...


class Engine:
    """Makes the ``Jit``s of one policy. Without a back end, they just run on torch."""

    never_saved = True

    def __init__(
        self, device: torch.device, back_end: Callable[[Tape, Binding], Replay] | None = None
    ) -> None:
        self.device, self.back_end = device, back_end
        self.user_code_runs_between = True  # the calls of its functions, and may change anything
        self.has_user_code = False  # in any recording so far
        self.is_portable = back_end is not None  # so far
        self.recorded: set[str] = set()  # the functions' names
        self.failures: dict[str, int] = {}  # to record, in a row, by the function's name

    @property
    def is_watched(self) -> bool:
        """Say whether the user's code can run. Ours changes only the owners' own attributes."""
        return self.user_code_runs_between or self.has_user_code or bool(self.failures)

    def jit(self, function: Callable[..., Any], name: str, *owners: Any, **options: Any) -> "Jit":
        return Jit(self, function, name, owners, **options)

    def state_dict(self) -> State:
        """A function that has gone over to torch stays there after a resume, to round the same."""
        return {"failures": dict(self.failures), "is_portable": self.is_portable}

    def load_state_dict(self, state: State) -> None:
        self.failures = dict(state["failures"])
        self.is_portable &= state["is_portable"]


class Jit:
    """Stands for a function of tensors, and records it once for each shape of its arguments.

    ``owners`` are the objects whose attributes the function reads. ``is_private`` says that it is
    small, and reads nothing else, ``is_quiet`` that little is lost if it runs on torch, and ``pad``
    brings arguments of any size to one of a few, without changing the result.
    """

    never_saved = True

    def __init__(
        self,
        engine: Engine,
        function: Callable[..., Any],
        name: str,
        owners: Sequence[Any],
        is_private: bool = False,
        is_quiet: bool = False,
        pad: Callable[..., Sequence[Tensor]] | None = None,
    ) -> None:
        self.function, self.name = function, name
        self._engine, self._owners, self._pad = engine, owners, pad
        self._is_private, self._is_quiet = is_private, is_quiet
        self._graphs: dict[Any, tuple[Recording, Replay]] = {}
        self._may_pad: set[Any] = set()
        self._recordings = 0

    def __call__(self, *arguments: Any) -> Any:
        return self._call(arguments, ())

    def each(self, *stacks: Tensor) -> Any:
        """Call it on each row of these tensors, in one go. Returns the results, stacked."""
        if len(lengths := set(map(len, stacks))) != 1 or 0 in lengths:
            raise ValueError(f"The stacks for {self.name} need one length above 0, not {lengths}.")
        if self._pad:
            return _one_by_one(self, stacks)
        return self._call(stacks, (len(stacks[0]),))

    @property
    def is_compiled(self) -> bool:
        engine = self._engine
        return bool(engine.back_end) and engine.failures.get(self.name, 0) < _MOST_FAILURES

    def _call(self, given: Sequence[Any], runs: tuple[int, ...]) -> Any:
        """``runs`` is the shape of the stacks' first axis, and is empty for a single call."""
        arguments = self._pad(*given) if self._pad and self.is_compiled else given
        key: tuple[Any, ...] = (self,)
        tensors = []
        for each in arguments:
            if isinstance(each, Tensor):
                tensors.append(each.contiguous())
                key += each.shape[1:] if runs else each.shape, each.dtype, each.is_cpu
            else:
                key += (each,)
        graph = checked.get(key) if (checked := _checked.get()) else None
        if graph is None or self._pad:
            if not self.is_compiled or _is_inside.get():
                return self._on_torch(given, runs)
            try:
                graph = self._graph(key, arguments, given, runs, graph)
            except Unrecordable as refusal:
                graph, cause = None, str(refusal)
            if graph is None:
                return self._give_up(cause, given, runs)
        recording, program = graph
        if recording.has_state:
            recording.load()
        try:
            outputs = program.run(tensors, runs)
        except CheckFailed:
            with _inside():
                recording.call_on_torch()  # which raises torch's own error, at the user's line
            raise IndexError(f"An index is out of range in {self.name}.") from None
        if recording.has_state:
            gradients = program.gradients  # the next run writes to them, and the user may keep them
            may_be_kept = self._engine.user_code_runs_between
            recording.store([each.clone() for each in gradients] if may_be_kept else gradients)
            if recording.carries and checked:  # other functions may read those attributes
                checked.clear()
        return recording.result(outputs)

    def _graph(
        self,
        key: Any,
        arguments: Sequence[Any],
        given: Sequence[Any],
        runs: tuple[int, ...],
        graph: tuple[Recording, Replay] | None,
    ) -> tuple[Recording, Replay]:
        """Return a recording that stands for the function as it is now, and its program."""
        if graph is None:
            graph, cause = self._graphs.get(key), None
            if graph:
                cause = self._why_stale(graph[0])
            if cause or not graph:
                graph = self._record(
                    key, [each[0] for each in arguments] if runs else arguments, cause
                )
            if (checked := _checked.get()) is not None:
                checked[key] = graph
        if self._pad and key not in self._may_pad and arguments[0].shape != given[0].shape:
            if graph[0].has_user_code:
                self._require_same_results(arguments, given)
            self._may_pad.add(key)
        self._engine.failures.pop(self.name, None)
        return graph

    def _why_stale(self, recording: Recording) -> str | None:
        is_watched = self._engine.is_watched
        if not is_watched and (self._is_private or not recording.sees_a_replaced_attribute()):
            return None
        with _inside():
            is_ours = self._is_private and not recording.has_user_code
            return recording.why_stale(is_thorough=is_watched and not is_ours)

    def _record(
        self, key: Any, arguments: Sequence[Any], cause: str | None
    ) -> tuple[Recording, Replay]:
        engine = self._engine
        assert engine.back_end
        self._graphs.pop(key, None)
        self._may_pad.discard(key)
        if len(self._graphs) == _MOST_SHAPES:
            raise Unrecordable(f"its arguments have had {_MOST_SHAPES} different shapes")
        is_small_or_again = self._is_private or cause
        with alone(), _inside(), nullcontext() if is_small_or_again else returning_freed_memory():
            recording = Recording(self.function, arguments, self._owners, engine.device)
            try:
                program = engine.back_end(recording.tape, recording.binding)
            except (Unrecordable, MemoryError):
                raise
            except Exception as error:  # torch has just run it, so the run can go on there
                raise Unrecordable(f"compiling it raised {error!r:.200}") from None
        engine.recorded.add(self.name)
        engine.has_user_code |= recording.has_user_code
        engine.is_portable &= program.is_portable
        self._recordings += cause is not None
        if cause and self._recordings == _MANY_RECORDINGS and not self._is_quiet:
            warn(f"Recording {self.name} again and again, which takes time: {cause}.")
        self._graphs[key] = recording, program
        return recording, program

    def _require_same_results(self, padded: Sequence[Any], given: Sequence[Any]) -> None:
        results = []
        for arguments in (padded, given):
            with alone(), _inside(), undone(self._owners):
                results.append(tree_leaves(self.function(*arguments)))
        for ours, theirs in zip(*results, strict=True):
            if isinstance(ours, Tensor) and not torch.allclose(ours, theirs, 1e-3, 1e-6, True):
                raise Unrecordable(
                    "it counts rows whose weight is 0, so its minibatches cannot be padded. "
                    "Average with batch.means, which ignores them"
                )

    def _give_up(self, cause: str, arguments: Sequence[Any], runs: tuple[int, ...]) -> Any:
        failures = self._engine.failures
        failures[self.name] = failures.get(self.name, 0) + 1
        result = self._on_torch(arguments, runs)  # first, since the fault may be the code's own
        if not (self.is_compiled or self._is_quiet):
            warn(f"Running {self.name} on torch, which is slower: {cause}.")
        return result

    def _on_torch(self, arguments: Sequence[Any], runs: tuple[int, ...]) -> Any:
        if not _is_inside.get():
            self._engine.is_portable = False
            (_checked.get() or {}).clear()  # code that is not recorded may change anything
        return _one_by_one(self.function, arguments) if runs else self.function(*arguments)


def _one_by_one(function: Callable[..., Any], stacks: Sequence[Tensor]) -> Any:
    results = [function(*row) for row in zip(*stacks, strict=True)]
    if isinstance(results[0], dict):  # some of them may lack a key
        keys = dict.fromkeys(key for each in results for key in each)
        return {key: _stacked(*(each[key] for each in results if key in each)) for key in keys}
    return tree_map(_stacked, *results)


def _stacked(*values: Any) -> Any:
    return (
        torch.stack([each.detach() for each in values])
        if isinstance(values[0], Tensor)
        else values[0]
    )


@contextmanager
def _inside() -> Iterator[None]:
    """Within the block, a ``Jit`` is just its function, and so a part of the outer recording."""
    tokens = _is_inside.set(True), _checked.set(None)
    try:
        yield
    finally:
        _is_inside.reset(tokens[0])
        _checked.reset(tokens[1])


@contextmanager
def unchanged() -> Iterator[None]:
    """Have each ``Jit`` check for changes only at its first call in the block.

    That is for loops of ours, in which nothing runs that could make a change.
    """
    token = _checked.set({})
    try:
        yield
    finally:
        _checked.reset(token)


def padded_size(count: int) -> int:
    """Round up to one of two sizes in each power of two, so that few shapes are ever compiled."""
    unit = 1 << max(count.bit_length() - 2, 4)
    return count + -count % unit


def with_last_repeated(tensor: Tensor) -> Tensor:
    """Lengthen the last axis to its ``padded_size``."""
    count = tensor.shape[-1]
    if (size := padded_size(count)) == count:
        return tensor
    return torch.cat([tensor, tensor[..., -1:].expand(*tensor.shape[:-1], size - count)], -1)
