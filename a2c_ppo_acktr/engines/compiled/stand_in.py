"""Calls a compiled trace in place of its function, for as long as the trace holds."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_unflatten

from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.engines.compiled import cache
from a2c_ppo_acktr.engines.compiled.sources import Untraceable
from a2c_ppo_acktr.engines.compiled.tape import Tape
from a2c_ppo_acktr.engines.compiled.tracing import Subject, Trace, failed, trace

_Run = Callable[[list[Tensor]], list[Tensor]]
_Shape = tuple[int, ...]
_MOST_GRAPHS = 8  # for one shape; each costs a compile
_MANY_TRACES = 10
_AUDIT_SECONDS = 20
_one_at_a_time = threading.RLock()  # groups of agents call from threads of their own


class StandIn:
    """For a function of tensors. ``check`` must come between a change of state and the next call.

    If its owner has ``coefficients``, they are inputs of the graph, and may change at any time.
    """

    def __init__(self, name: str, subject: Subject) -> None:
        self.name, self._subject = name, subject
        self._calls: dict[_Shape, Callable[..., Any]] = {}
        self._traces: dict[_Shape, Trace] = {}
        self._graphs: dict[_Shape, dict[str, _Run]] = {}
        self._names: list[str] = []
        self._vector = np.zeros(0, np.float32)
        self._suspects: dict[_Shape, Trace] = {}
        self._audited = time.monotonic()
        self._retraces = 0
        self._said: set[str] = set()

    def __call__(self, *arguments: Tensor) -> Any:
        call = self._calls.get(_shape(arguments)) or self._bind(arguments)
        if self._names:
            state = vars(self._subject.owner)
            self._vector[:] = [state[name] for name in self._names]
        return call(*arguments)

    def check(self) -> None:
        """Drop the traces that froze something which has since changed."""
        if self._coefficients() != self._names:
            self._calls.clear()
            self._traces.clear()
        for shape, traced in list(self._traces.items()):
            if changed := traced.watch.changed():
                del self._traces[shape], self._calls[shape]
                self._retraces += not traced.cause
                if self._retraces == _MANY_TRACES:
                    self._say(
                        f"{changed} keeps changing, and each time {self.name} is traced again, "
                        "which is slow. Make it a tensor that is changed in place, or a float "
                        "attribute of the algorithm that only torch's operations use."
                    )
        if time.monotonic() > self._audited + _AUDIT_SECONDS:  # for what a watch cannot reach
            self._audited = time.monotonic()
            self._suspects = {key: x for key, x in self._traces.items() if not x.cause}
            for shape in self._suspects:
                del self._traces[shape], self._calls[shape]

    def rehearse(self, *arguments: Tensor) -> Tape:
        """Trace a call, and change nothing."""
        with _one_at_a_time:
            traced = self._trace(arguments, twice=True)
        if traced.cause:
            raise Untraceable(f"{self.name} cannot be traced: {traced.cause}")
        return traced.tape

    def _bind(self, arguments: Sequence[Tensor]) -> Callable[..., Any]:
        shape, call = _shape(arguments), self._subject.function
        graphs, suspect = self._graphs.setdefault(shape, {}), self._suspects.pop(shape, None)
        with _one_at_a_time:
            traced = self._trace(arguments, twice=not graphs)
            try:
                if not traced.cause:
                    call = _caller(traced, self._load(traced.tape, graphs))
            except Untraceable as error:
                traced.cause = str(error)
        if traced.cause:
            self._say(f"Running {self.name} on torch, which is slower: {traced.cause}.")
        elif suspect and suspect.summary() != traced.summary() and not suspect.watch.changed():
            self._say(
                f"Something that {self.name} reads has changed where the compiled engine cannot "
                f"watch it, and for up to {_AUDIT_SECONDS} s the old value was used. Keep it in "
                "an attribute of the algorithm, or use --engine torch."
            )
        self._traces[shape], self._calls[shape] = traced, call
        return call

    def _load(self, tape: Tape, graphs: dict[str, _Run]) -> _Run:
        if (key := repr(tape)) not in graphs:
            if len(graphs) == _MOST_GRAPHS:
                raise Untraceable(
                    f"its operations have changed {_MOST_GRAPHS} times, at a compile each. A "
                    "resumed run would compile them again, and so round differently"
                )
            [graphs[key]] = cache.load({self.name: tape})
        return graphs[key]

    def _trace(self, arguments: Sequence[Tensor], twice: bool) -> Trace:
        """A coefficient whose value Python needs stays a float, and is watched like any other."""
        owner, names = self._subject.owner, self._coefficients()
        if names != self._names:
            self._names, self._vector = names, np.zeros(len(names), np.float32)
        self._vector[:] = [getattr(owner, name) for name in names]
        tensors = {name: torch.from_numpy(self._vector[i, ...]) for i, name in enumerate(names)}
        copies = [each.clone(memory_format=torch.contiguous_format) for each in arguments]
        while True:
            try:
                traced = trace(self._subject, copies, tensors, twice)
            except Exception as error:  # the code may need floats, as round(coefficient) does
                if tensors.keys() <= {"lr"}:
                    fault = error
                    break
                tensors = {name: each for name, each in tensors.items() if name == "lr"}
                continue
            if not traced.read_coefficients:
                return traced
            tensors = {k: x for k, x in tensors.items() if k not in traced.read_coefficients}
        return failed(self._subject, copies, fault)

    def _coefficients(self) -> list[str]:
        owner = self._subject.owner
        return sorted(owner.coefficients()) if hasattr(owner, "coefficients") else []

    def _say(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            warn(notice)


def _caller(traced: Trace, run: _Run) -> Callable[..., Any]:
    """This runs for every step of every environment, so the usual results take a short way."""
    held, draws, structure = traced.held, traced.draws, traced.structure
    constants = {i: x for i, x in enumerate(traced.leaves) if not isinstance(x, Tensor)}
    shape = tree_unflatten(range(len(traced.leaves)), structure)
    is_flat = type(shape) is dict and list(shape.values()) == list(range(len(traced.leaves)))

    def call(*arguments: Tensor) -> Any:
        for draw in draws:
            draw()
        results: list[Any] = run([*map(Tensor.contiguous, arguments), *held])
        for position, value in constants.items():
            results.insert(position, value)
        if is_flat:
            return dict(zip(shape, results, strict=True))
        return results[0] if shape == 0 else tree_unflatten(results, structure)

    return call


def _shape(arguments: Sequence[Tensor]) -> _Shape:
    """The first argument's decides the others'."""
    return arguments[0].shape if arguments else ()
