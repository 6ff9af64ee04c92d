"""Runs the compiler's passes on a tape, and runs the result on the tape's tensors."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from a2c_ppo_acktr.engines.cpu import link
from a2c_ppo_acktr.engines.cpu.fuse import fuse
from a2c_ppo_acktr.engines.cpu.helpers import MAILBOX_BYTES, helpers
from a2c_ppo_acktr.engines.cpu.lower import Lowering
from a2c_ppo_acktr.engines.cpu.machine import Machine, this_machine
from a2c_ppo_acktr.engines.cpu.place import place
from a2c_ppo_acktr.engines.cpu.schedule import schedule
from a2c_ppo_acktr.engines.cpu.statements import Call
from a2c_ppo_acktr.engines.cpu.tile import split_buffers, tiled
from a2c_ppo_acktr.engines.cpu.writer import CONSTANTS, EFFECTS
from a2c_ppo_acktr.engines.tape import Binding, CheckFailed, Operation, Tape, View

_CYCLES_TO_WAKE = 250_000  # a shorter run is over before a sleeping helper has woken
# These round nothing, or else round the same wherever torch has AVX2.
_EXACT_IN_TORCH = {"uniform", "normal", "rand", "randn", "rand_like", "randn_like", "randint"}
_EXACT_IN_TORCH |= {"random", "randperm", "max_pool2d_with_indices"}
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)
_REPEAT = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


class CompiledTape:
    """A compiled tape, which can be bound to any memory."""

    def __init__(self, tape: Tape, threads: int, machine: Machine) -> None:
        lowering = Lowering(tape)
        self.buffers = lowering.buffers
        kept, sizes = {CONSTANTS, EFFECTS, *self.buffers.values()}, lowering.writer.sizes
        tiles = split_buffers(tiled(fuse(lowering.writer.statements, kept)), sizes, kept)
        scheduled = schedule(tiles, threads)
        self.cycles, self.threads = scheduled.cycles, scheduled.threads
        offsets, self.block_size = place(scheduled.tasks, sizes, kept)
        self.constants = torch.frombuffer(lowering.writer.constants + bytes(8), dtype=torch.uint8)
        self.torch_calls = {
            number: task.call
            for number, task in enumerate(scheduled.tasks)
            if isinstance(task.call.work, Operation)
        }
        self.linker = linker = link.Linker(machine, offsets)
        # Each run copies its arguments in and its results out. ``run`` fills in the other ends.
        inputs, outputs = [], []
        for view in tape.inputs:
            size = _bytes(view)
            inputs.append(linker.entry("move", (self.buffers[view.buffer], 0), 0, size, 0, size))
        for view in tape.outputs:
            size = _bytes(view)
            outputs.append(linker.entry("move", 0, (self.buffers[view.buffer], 0), size, size, 0))
        self.sources = [table // 8 + 1 for _, (_, table) in inputs]
        self.targets = [table // 8 for _, (_, table) in outputs]
        calls = linker.calls(scheduled.tasks)
        # The offsets of two queues among the words: for one thread, and for all.
        self.alone = self.together = linker.queue([*inputs, *calls, *outputs])[1]
        if self.threads > 1:
            shared = linker.shared(scheduled, calls, self.threads)
            self.together = linker.queue([*inputs, shared, *outputs])[1]


@dataclass(frozen=True)
class _Source:
    """A tape, which equals any other with the same text."""

    text: str
    tape: Tape = field(compare=False)


@lru_cache(256)
def _plan(source: _Source, threads: int, machine: Machine) -> CompiledTape:
    return CompiledTape(source.tape, threads, machine)


class Program:
    """A tape as machine code, on the memory of a binding. It keeps that memory alive."""

    _subnormal = math.ulp(0)

    def __init__(
        self, tape: Tape, binding: Binding, threads: int, machine: Machine | None = None
    ) -> None:
        machine = machine or this_machine()
        tape, self._draw = _with_draw_ahead(tape)
        self._plan = plan = _plan(_Source(repr(tape), tape), threads, machine)
        self._generators, self._outputs = binding.generators, tape.outputs
        self._memory: dict[int | str, UntypedStorage] = {
            CONSTANTS: plan.constants.untyped_storage(),
            EFFECTS: UntypedStorage(0),
            link.BLOCK: UntypedStorage(plan.block_size),
            link.COUNTERS: UntypedStorage(MAILBOX_BYTES * plan.threads),
            link.MAILBOXES: helpers().mailboxes.untyped_storage(),
        }
        for number, buffer in plan.buffers.items():
            held = binding.storages.get(number)
            self._memory[buffer] = UntypedStorage(tape.sizes[number]) if held is None else held
        self.gradients = [
            view.over(self._memory[plan.buffers[view.buffer]]) for view in tape.gradients
        ]
        self.left_to_torch = {_name(call.work) for call in plan.torch_calls.values()}
        self.is_portable = self.left_to_torch <= _EXACT_IN_TORCH
        self._errors: list[BaseException] = []
        torch_calls = {number: self._bound(call) for number, call in plan.torch_calls.items()}
        self._callback = _CALLBACK(partial(_call_torch, torch_calls, self._errors))
        bases = {name: storage.data_ptr() for name, storage in self._memory.items()}
        bases[link.CALLBACK] = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        words = plan.linker.resolved(bases)
        self._words, self._alone = words.data, words.ctypes.data + plan.alone
        self._together = words.ctypes.data + plan.together
        self._repeat = _REPEAT(machine.function("repeat"))
        self._fewest_runs_to_share = _CYCLES_TO_WAKE / plan.cycles if plan.threads > 1 else math.inf

    def run(self, arguments: Sequence[Tensor], runs: tuple[int, ...] = ()) -> list[Tensor]:
        """Run once, or ``runs[0]`` times. Then the arguments and the results have an axis more.

        The arguments must be contiguous, and of the tape's shapes and types.
        """
        words, plan, count = self._words, self._plan, runs[0] if runs else 1
        if self._draw:
            (target, *bounds), options = self._draw.bound(lambda view: view, self._generators)
            drawn = torch.empty(runs + target.shape, dtype=target.dtype, device="cpu")
            arguments = [*arguments, drawn.uniform_(*bounds, **options)]
        for word, argument in zip(plan.sources, arguments, strict=True):
            words[word] = argument.data_ptr()
        results = []
        for word, view in zip(plan.targets, self._outputs, strict=True):
            results.append(result := torch.empty(runs + view.shape, dtype=view.dtype, device="cpu"))
            words[word] = result.data_ptr()
        is_shared = count >= self._fewest_runs_to_share and helpers().lock.acquire(blocking=False)
        # Subnormal numbers are slow on many processors, so every thread takes them for zero.
        was_flushing = self._subnormal == 0
        try:
            torch.set_flush_denormal(True)
            if is_shared:
                helpers().wake(plan.threads - 1)
            failed = self._repeat(self._together if is_shared else self._alone, count)
        finally:
            torch.set_flush_denormal(was_flushing)
            if is_shared:
                helpers().lock.release()
        if failed:
            raise self._errors.pop() if self._errors else CheckFailed
        return results

    def _bound(self, call: Call) -> Callable[[], None]:
        """Return what runs one of torch's operations on the program's own memory."""
        operation = call.work
        assert isinstance(operation, Operation)

        def tensor_at(view: View) -> Tensor:
            base, offset = self._plan.linker.address(*call.refs[view.buffer][0][:2])
            return view._replace(offset=offset // view.dtype.itemsize).over(self._memory[base])

        args, kwargs = operation.bound(tensor_at, self._generators)
        targets = {x: tensor_at(x) for x in operation.results if x and x not in operation.written}

        def run() -> None:
            returned = operation.function(*args, **kwargs)
            for view, result in operation.paired(returned) if targets else ():
                if view in targets:
                    targets[view].copy_(result)

        return run


def _with_draw_ahead(tape: Tape) -> tuple[Tape, Operation | None]:
    """If a tape's only draw is uniform, make its numbers a further argument, and return the draw.

    Torch then draws for many runs in one call, and gives the same numbers as it would run by run.
    """
    draws = [each for each in tape.operations if each.draws]
    if len(draws) != 1 or draws[0].function is not torch.ops.aten.uniform_.default:
        return tape, None
    target, buffer = draws[0].args[0], len(tape.sizes)
    if target.strides != torch.empty(target.shape, device="meta").stride():
        return tape, None
    drawn = target._replace(buffer=buffer, offset=0)
    copy = draws[0]._replace(function=torch.ops.aten.copy_.default, args=(target, drawn), kwargs={})
    operations = tuple(copy if each is draws[0] else each for each in tape.operations)
    sizes, held, inputs = (*tape.sizes, _bytes(drawn)), (*tape.held, buffer), (*tape.inputs, drawn)
    return tape._replace(sizes=sizes, held=held, operations=operations, inputs=inputs), draws[0]


def _call_torch(calls: dict[int, Any], errors: list[BaseException], number: int) -> int:
    """The machine code calls this. An exception cannot pass through it, so it is kept for later."""
    try:
        calls[number]()
    except BaseException as error:
        errors.append(error)
        return 1
    return 0


def _name(operation: Any) -> str:
    return str(operation.function.overloadpacket.__name__).rstrip("_")


def _bytes(view: View) -> int:
    return math.prod(view.shape) * view.dtype.itemsize
