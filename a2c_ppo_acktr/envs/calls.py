"""``get_attr``, ``set_attr`` and ``call``: how one reaches an environment, and is remembered."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import cloudpickle

from a2c_ppo_acktr.core.errors import UsageError, did_you_mean
from a2c_ppo_acktr.state.nodes import NotPlain, encode
from a2c_ppo_acktr.state.rebuild import NotRestored, decode

_MISSING = object()


class NoSuchAttribute(UsageError, AttributeError):
    """Neither the environment nor a wrapper has it. Nothing has been changed."""


class Failure(NamedTuple):
    """Stands for the answer of an environment that raised."""

    error: Exception


class Request(NamedTuple):
    """One ``get_attr``, ``set_attr`` or ``call``, on its way to the environments.

    ``set`` has the value as its one argument. ``check`` only looks for the name.
    """

    verb: Literal["get", "set", "call", "check"]
    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012 - never changed

    def __str__(self) -> str:
        return f"{self.verb}{'_attr' * (self.verb != 'call')}({self.name!r})"

    def answer(self, layers: Sequence[Any]) -> Any:
        """Serve it on the outermost layer that has the name.

        Values are copied both ways, as they are on their way to a worker, so that no result
        depends on which environments share a process.
        """
        layer = self._layer(layers)
        if self.verb == "check":
            return None
        args, kwargs = self._copied((self.args, self.kwargs))
        if self.verb == "set":
            setattr(layer, self.name, args[0])
            return None
        value = getattr(layer, self.name)
        if self.verb == "call" and not callable(value):
            raise UsageError(f"{self}: that is a {type(value).__name__}. Use get_attr.")
        return self._copied(value(*args, **kwargs) if self.verb == "call" else value)

    def repeat(self, layers: Sequence[Any]) -> None:
        with suppress(Exception):  # the caller heard of it the first time
            self.answer(layers)

    def require_copyable(self) -> None:
        try:
            cloudpickle.dumps(copy.deepcopy((self.args, self.kwargs)))
        except Exception as error:
            raise self.cannot_travel(error) from None

    def cannot_travel(self, error: Exception) -> UsageError:
        return UsageError(f"{self}: a value cannot be copied ({error}). Pass data, not handles.")

    def _layer(self, layers: Sequence[Any]) -> Any:
        # Some wrappers forward reads but keep writes, so ``hasattr`` would pick the wrong layer.
        for layer in layers:
            found = inspect.getattr_static(layer, self.name, _MISSING)
            only_reads = isinstance(found, property) and found.fset is None
            if found is not _MISSING and not (only_reads and self.verb == "set"):
                return layer
        if hasattr(layers[-1], self.name):
            return layers[-1]
        known = {name for layer in layers for name in dir(layer) if not name.startswith("__")}
        raise NoSuchAttribute(
            f"{type(layers[-1]).__name__} has no attribute {self.name!r}, and nor has a wrapper "
            f"of it.{did_you_mean(self.name, known)}"
        )

    def _copied(self, value: Any) -> Any:
        try:
            return copy.deepcopy(value)
        except Exception as error:
            raise self.cannot_travel(error) from None


class RequestLog:
    """Each ``set_attr`` and ``call`` of a run, in order, as a checkpoint holds it."""

    def __init__(self, entries: Sequence[list[Any]] = ()) -> None:
        # The verb, the name, the arguments as JSON or else None, and how many times in a row.
        self.entries = list(map(list, entries))

    def record(self, request: Request) -> None:
        try:
            arguments = encode((request.args, request.kwargs))
        except NotPlain:
            arguments = None
        self.entries.append([request.verb, request.name, arguments, 1])

    def requests(self) -> list[Request | None]:
        """Return them in order. None stands for one whose arguments could not be stored."""
        return [request for entry in self.entries for request in [_request(*entry[:3])] * entry[3]]

    def compact(self, keep: int, only_sets: bool = False) -> None:
        """Shorten the log before its last ``keep`` entries.

        A value that was set again before any call is dropped, and equal calls in a row become one
        entry. With ``only_sets``, every call there is dropped.
        """
        split, kept = len(self.entries) - keep, list[list[Any]]()
        overwritten: set[str] = set()
        for entry in reversed(self.entries[:split]):
            is_call = entry[0] == "call"
            if only_sets if is_call else entry[1] in overwritten:
                continue
            overwritten = set() if is_call else overwritten | {entry[1]}
            if kept and kept[-1][:3] == entry[:3]:
                kept[-1][3] += entry[3]
            else:
                kept.append(entry)
        self.entries[:split] = reversed(kept)

    def why_incomplete(self) -> str | None:
        """Name a request that a resume cannot make again."""
        for verb, name, arguments, _ in self.entries:
            if _request(verb, name, arguments) is None:
                return (
                    f"{Request(verb, name)} was given a value that a checkpoint cannot hold, so "
                    "it was not repeated. Pass numbers, text, arrays and containers of them"
                )
        return None


def _request(verb: Any, name: str, arguments: str | None) -> Request | None:
    with suppress(NotRestored, LookupError):  # it held code, or an object of the user's
        return Request(verb, name, *decode(arguments)) if arguments else None
    return None
