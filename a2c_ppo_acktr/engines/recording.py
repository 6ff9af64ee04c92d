"""Records one call of a function, and says later whether the recording still stands for it."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn.attention import SDPBackend, sdpa_kernel

from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.engines.guards import CallLog, Changed, LogCheck, state_of
from a2c_ppo_acktr.engines.recorder import RESEEDS, Recorder, Undo
from a2c_ppo_acktr.engines.side_effects import Glance, PythonState, refusing_prints
from a2c_ppo_acktr.engines.sources import Unrecordable, is_users, tracing, with_raising_line
from a2c_ppo_acktr.engines.tape import find, replace

_Place = tuple[dict[Any, Any], Any]  # a dictionary, such as an object's attributes, and a key
_MOST_ATTEMPTS = 4


class _TryAgain(Unrecordable):
    """The attempt has shown something that the next one can allow for."""


class Recording:
    """It leaves every tensor and object as it was. Raises ``Unrecordable`` if there can be none.

    The function may give an attribute a new tensor of the old one's shape. Such an attribute is
    *carried*: the tape keeps its value in a tensor of its own, which ``load`` and ``store`` copy.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        owners: Sequence[Any],
        device: torch.device,
    ) -> None:
        self._function, self._device = function, device
        self._owners = [*owners, function]
        self._arguments = [_own_copy(x) if isinstance(x, Tensor) else x for x in arguments]
        self._carried: list[tuple[_Place, Tensor]] = []
        for attempts_left in reversed(range(_MOST_ATTEMPTS)):
            try:
                self._attempt()
                break
            except _TryAgain:
                if not attempts_left:
                    raise
        self._glance = Glance(lambda: PythonState([*owners, function]).containers())
        self._attributes = Glance(lambda: [getattr(each, "__dict__", {}) for each in owners])

    def sees_a_replaced_attribute(self) -> bool:
        """Say whether an attribute of an owner has been replaced since the last call."""
        return self._attributes.sees_a_change()

    def why_stale(self, is_thorough: bool) -> str | None:
        """Say what has changed since the recording. A new number is taken in, and is no change.

        Only the user's code can read what the owners do not hold. Without any, there is no need to
        be thorough: the function is run again only if something that they hold has been replaced.
        """
        if self._log.hides_code:
            return "it has hooks, or a backward pass of its own"
        is_replaced = self._glance.sees_a_change()
        if not self._has_its_memory():
            return "one of its tensors has been resized or replaced"
        if not (is_thorough or is_replaced):
            return None
        if any(state_of(tensor) != before for tensor, before in self._outside):
            return "one of its tensors has changed its memory, its hooks or requires_grad"
        put_back = self._glance.keep()
        cause = self._compare()[0]
        if self._glance.sees_a_change():
            put_back()
            return "it has begun to change an attribute"
        return cause

    def _has_its_memory(self) -> bool:
        storages = self.binding.storages.values()
        return (
            _extents(storages) == self._extents
            and all(leaf.grad is gradient for leaf, gradient in self._kept_gradients)
            and all(_is_like(holder.get(key), own) for (holder, key), own in self._carried)
        )

    @property
    def carries(self) -> bool:
        return bool(self._carried)

    def load(self) -> None:
        for (holder, key), own in self._carried:
            own.copy_(holder[key])

    def store(self, gradients: Sequence[Tensor]) -> None:
        """Leave the attributes and the gradients as the function would have."""
        for (holder, key), own in self._carried:
            holder[key] = own.clone()
        for leaf, gradient in zip(self._given_gradients, gradients, strict=True):
            leaf.grad = gradient
        for leaf in self._dropped_gradients:
            leaf.grad = None
        if self._carried:
            self._glance.look_again()

    def result(self, outputs: Sequence[Tensor]) -> Any:
        """Return what the function would have, given the tape's outputs."""
        if self._result is None:
            return None
        remaining = iter(outputs)
        return _with_tensors(self._result, lambda _: next(remaining))

    def call_on_torch(self) -> None:
        """Call the function on the arguments of the tape's last run, and undo what it does."""
        with undone(self._owners):
            self._function(*self._arguments)

    def _attempt(self) -> None:
        state, recorder = PythonState(self._owners), Recorder(self._device)
        self._log = CallLog(recorder)
        if state.iterator:
            raise Unrecordable(f"it may advance {state.iterator}, which is an iterator")
        try:
            self._record(state, recorder)
        except Exception as error:
            cause = recorder.refusal or with_raising_line(f"recording it raised {error!r}", error)
            raise Unrecordable(cause) from None
        finally:
            recorder.undo()
            changes = state.changes()
            state.restore()
        if changes:
            with undone(self._owners):
                raise Unrecordable(state.blame(changes[0], self._plain_call))
        if self._new_leaves:  # as after any later call, they will have gradients at the start
            for leaf in self._new_leaves:
                leaf.grad = torch.zeros_like(leaf)
            raise _TryAgain("it leaves a new gradient in each call")
        self.has_user_code = self._log.hides_code
        if not self._log.hides_code:
            try:
                with tracing(self._note_call), _refusing_seeds(recorder):
                    found = next(filter(None, self._compare()), None)
            finally:
                state.restore()
            if found:
                raise _TryAgain(f"it is not the same in each call: {found}")

    def _note_call(self, frame: FrameType, *_: Any) -> None:
        self.has_user_code |= is_users(frame.f_globals.get("__name__"))

    def _plain_call(self) -> None:
        self._function(*self._arguments)

    def _record(self, state: PythonState, recorder: Recorder) -> None:
        with (
            self._carrying(),
            _rehearsing(),
            refusing_prints(),
            _refusing_reads(recorder),
            recorder,
        ):
            with self._log:
                result = self._function(*self._arguments)
            if recorder.refusal:  # the code has caught the exception
                raise Unrecordable(recorder.refusal)
            outputs = list(map(_own_copy, find(Tensor, result)))
            carried = self._carried_values()
            self._hand_on(carried, recorder)
        self._carry_more(state)
        self._result, self._noted_carried = self._log.noted((result, carried))
        gradients = self._sort_gradients(recorder)
        inputs = list(find(Tensor, self._arguments))
        self.tape, self.binding = recorder.finish(inputs, outputs, gradients)
        self._extents = _extents(self.binding.storages.values())
        self.has_state = bool(self._carried or self._given_gradients or self._dropped_gradients)
        self._outside = list(self._log.outside.items())

    def _carried_values(self) -> list[Any]:
        return [holder.get(key) for (holder, key), _ in self._carried]

    def _hand_on(self, values: list[Any], recorder: Recorder) -> None:
        """End the tape by copying each carried attribute's new value into the tape's own tensor."""
        owns = [own for _, own in self._carried]
        is_own = (recorder.has_made(x) or any(x is own for own in owns) for x in values)
        if not (all(map(_is_like, values, owns)) and all(is_own)):
            raise Unrecordable("it gives an attribute a tensor that is not a new one of its shape")
        if len({each.untyped_storage()._cdata for each in values}) < len(values):
            raise Unrecordable("it gives two attributes the same tensor")
        for own, value in zip(owns, [each.clone() for each in values], strict=True):
            own.copy_(value)

    def _carry_more(self, state: PythonState) -> None:
        count = len(self._carried)
        for path, holder, key, before in state.changes():
            is_tensor = isinstance(before, Tensor) and _is_like(before, before)
            if is_tensor and isinstance(holder, dict) and _is_like(holder.get(key), before):
                self._carried.append(((holder, key), before.clone()))
                cause = f"it changes {path}"
        if len(self._carried) > count:
            raise _TryAgain(cause)

    @contextmanager
    def _carrying(self) -> Iterator[None]:
        before = self._carried_values()
        for (holder, key), own in self._carried:
            holder[key] = own
        try:
            yield
        finally:
            for ((holder, key), _), value in zip(self._carried, before, strict=True):
                holder[key] = value

    def _sort_gradients(self, recorder: Recorder) -> list[Tensor]:
        """Note what becomes of each parameter's gradient, and return the new ones."""
        self._kept_gradients: list[tuple[Tensor, Tensor | None]] = []  # that it starts from
        self._given_gradients, self._dropped_gradients = list[Tensor](), list[Tensor]()
        self._new_leaves: list[Tensor] = []
        for leaf, before in recorder.leaves.items():
            if leaf not in self._log.outside:  # it is a view that lasts only for the call
                continue
            if leaf not in self._log.cleared and leaf.grad is before:
                if leaf in self._log.assigned if before is None else recorder.holds(before):
                    self._kept_gradients.append((leaf, before))
            elif before is not None and recorder.holds(before):
                raise Unrecordable("it reads the gradients of the call before")
            elif leaf.grad is None:
                self._dropped_gradients.append(leaf)
            else:
                (self._given_gradients if leaf in self._log.cleared else self._new_leaves).append(
                    leaf
                )
        return [leaf.grad for leaf in self._given_gradients if leaf.grad is not None]

    def _compare(self) -> tuple[str | None, str | None]:
        """Run the Python again. Returns what has changed, and where a number is new."""
        comparison, is_grad_enabled = LogCheck(self._log), torch.is_grad_enabled()
        try:
            with self._carrying(), _no_validation(), comparison:
                result = self._function(*self._arguments), self._carried_values()
        except Changed as change:
            return str(change), None
        except Exception as error:  # recording it anew will show whether that is the code's own
            return f"it raises {error!r}", None
        finally:
            torch._C._set_grad_enabled(is_grad_enabled)
        if next(comparison.calls, None):
            return "it makes fewer calls", None
        is_same = comparison.is_same(result, (self._result, self._noted_carried))
        return None if is_same else "it returns another value", comparison.new_number


@contextmanager
def undone(owners: Sequence[Any]) -> Iterator[None]:
    """Whatever the block does to tensors and to these objects lasts only until its end."""
    state, changes = PythonState(owners), Undo()
    try:
        with distributed.rehearsing(), changes:
            yield
    finally:
        changes.undo()
        state.restore()


@contextmanager
def _rehearsing() -> Iterator[None]:
    """Attention is recorded as the products that it consists of."""
    with distributed.rehearsing(), _no_validation(), sdpa_kernel(SDPBackend.MATH):
        yield


@contextmanager
def _refusing_reads(recorder: Recorder) -> Iterator[None]:
    """The log of calls does not reach into a backward pass, so two methods are watched here."""
    thread = threading.get_ident()

    def watched(name: str) -> Callable[..., Any]:
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                recorder.refuse("it reads a tensor's value in Python")
            return getattr(super(Tensor, tensor), name)(*args, **kwargs)

        return read

    with ExitStack() as stack:
        for name in ("numpy", "tolist"):
            setattr(Tensor, name, watched(name))
            stack.callback(delattr, Tensor, name)
        yield


@contextmanager
def _refusing_seeds(recorder: Recorder) -> Iterator[None]:
    """Move each generator on for the block. Seeding it then shows, even to the state it was in."""
    generators = [generator for generator, _ in recorder.drawn.values()]
    before = [generator.get_state() for generator in generators]
    for generator in generators:
        torch.rand(1, generator=generator, device=generator.device)
    moved = [generator.get_state() for generator in generators]
    yield
    is_seeded = any(not x.get_state().equal(y) for x, y in zip(generators, moved, strict=True))
    for generator, state in zip(generators, before, strict=True):
        generator.set_state(state)
    if is_seeded:
        raise Unrecordable(RESEEDS)


@contextmanager
def _no_validation() -> Iterator[None]:
    """torch.distributions would read its arguments, only to raise. A NaN still reaches the loss."""
    kind = torch.distributions.Distribution
    before, kind._validate_args = kind._validate_args, False
    try:
        yield
    finally:
        kind._validate_args = before


def _extents(storages: Collection[UntypedStorage]) -> list[int]:
    return [*map(UntypedStorage.data_ptr, storages), *map(UntypedStorage.nbytes, storages)]


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _is_like(value: Any, own: Tensor) -> bool:
    return (
        type(value) is Tensor
        and not value.requires_grad
        and (value.shape, value.dtype, value.device) == (own.shape, own.dtype, own.device)
    )


def _with_tensors(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    def changed(each: Any) -> Any:
        if hasattr(each, "_make"):
            return each._make(replace(list(each), changed))
        return change(each) if isinstance(each, Tensor) else each

    return replace(result, changed)
