"""What a CUDA graph depends on, found among the attributes of the objects whose code it replays."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

_PLAIN = (bool, int, float, str, type(None))


class Held:
    """Tensors must stay at their addresses, and all else is frozen into the graph.

    ``more`` lists further things of either kind, and ``passed`` names attributes that reach the
    graph as arguments.
    """

    def __init__(
        self,
        owners: Sequence[object] = (),
        more: Callable[[], Sequence[Any]] = tuple,
        passed: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._owners, self._more, self._passed = owners, more, passed

    def leaves(self) -> dict[str, Any]:
        found, passed = dict(_leaves("its state", self._more())), self._passed()
        for owner in self._owners:
            for name, value in vars(owner).items():
                path = f"{type(owner).__name__}.{name}"
                found.update(_leaves(path, None if name in passed else value))
        return found

    def changed_since(self, before: Mapping[str, Any]) -> str | None:
        """Name something that a graph of that time would be wrong about."""
        now = self.leaves()
        for path, value in now.items():
            old = before.get(path, self)
            if value is not old and not _is_same(value, old):
                return path
        return next(iter(before.keys() - now.keys()), None)

    def in_place(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call it. Where it gives an attribute a new tensor, copy that into the old one."""
        tensors = [
            (owner, name, value)
            for owner in self._owners
            for name, value in vars(owner).items()
            if isinstance(value, Tensor)
        ]
        result = function(*arguments)
        users = Counter(old.untyped_storage().data_ptr() for _, _, old in tensors)
        moves = [
            (owner, name, old, new.detach().clone())
            for owner, name, old in tensors
            if isinstance(new := vars(owner).get(name), Tensor)
            and new is not old
            and (new.shape, new.dtype) == (old.shape, old.dtype)
            and users[old.untyped_storage().data_ptr()] == 1
        ]
        for owner, name, old, new in moves:
            old.detach().copy_(new)
            vars(owner)[name] = old
        return result

    @contextmanager
    def rehearsal(self, device: torch.device) -> Iterator["Snapshot"]:
        """Whatever the block does to them is undone."""
        snapshot = Snapshot(self._owners, self.leaves(), device)
        with ExitStack() as stack:
            for each in snapshot.leaves.values():
                if isinstance(each, torch.optim.Optimizer):
                    stack.enter_context(each.register_step_pre_hook(_refuse_step))
            stack.callback(snapshot.restore)
            yield snapshot


class Snapshot:
    def __init__(
        self, owners: Sequence[object], leaves: dict[str, Any], device: torch.device
    ) -> None:
        self.leaves = leaves
        self._attributes = [(vars(owner), dict(vars(owner))) for owner in owners]
        distinct = {id(each): each for each in leaves.values()}.values()
        self._tensors = [
            (x.detach(), x.detach().clone()) for x in distinct if isinstance(x, Tensor)
        ]
        self.generators = [each for each in distinct if isinstance(each, torch.Generator)]
        default = torch.default_generator
        if device.type == "cuda":
            default = torch.cuda.default_generators[device.index]
        self._states = [(each, each.get_state()) for each in (*self.generators, default)]

    def moves(self) -> list[Tensor]:
        """How far each tensor is from where it was."""
        return [now.double() - then.double() for now, then in self._tensors]

    def restore(self) -> None:
        for attributes, before in self._attributes:
            attributes.clear()
            attributes.update(before)
        for now, then in self._tensors:
            if not now.equal(then):  # an expanded constant cannot be written to
                now.copy_(then)
        for generator, state in self._states:
            generator.set_state(state)


def _refuse_step(*_: Any) -> NoReturn:
    raise RuntimeError("it steps an optimiser of its own.")


def _is_same(now: Any, old: Any) -> bool:
    if isinstance(now, Tensor) and isinstance(old, Tensor):
        return now.is_set_to(old)
    return isinstance(now, _PLAIN) and type(now) is type(old) and now == old


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        value = vars(value)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}", item)
    else:
        yield path, value
        if isinstance(value, nn.Parameter):
            yield f"{path}.requires_grad", value.requires_grad
