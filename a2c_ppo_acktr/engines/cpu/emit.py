"""The last pass: writes a kernel as LLVM IR.

Every vector has 16 lanes, whatever the processor's width, and every sum has a fixed order.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from a2c_ppo_acktr.engines.cpu.functions import FUNCTIONS
from a2c_ppo_acktr.engines.cpu.ir import Function, Index, Vector
from a2c_ppo_acktr.engines.cpu.primitives import identity
from a2c_ppo_acktr.engines.cpu.schedule import arithmetic_cycles
from a2c_ppo_acktr.engines.cpu.statements import LANES, Kernel, Ref, Statement

_FLOAT = torch.float32
_Pointers = Sequence[str]  # one for each row of the table


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each row of the table


def emit(kernel: Kernel, registers: int) -> str:
    """Return the function's text. The processor has room for ``registers`` vectors."""
    op, emitter = kernel.statements[0].op, _Emitter(kernel)
    if op.endswith("product"):
        emitter.product(registers)
    elif op == "transpose":
        emitter.transpose()
    else:
        _Loops(emitter).write()
    return emitter.code.text()


class _Emitter:
    def __init__(self, kernel: Kernel) -> None:
        self.code, self.statements = Function(), kernel.statements
        rows = {ref.buffer: ref for each in self.statements for ref, _ in each.uses()}
        self.refs = [rows[row] for row in range(max(rows) + 1)]
        self.pointers = [self.code.pointer(row) for row in range(len(self.refs))]
        strides = zip(*(ref.strides for ref in self.refs), strict=True)
        self.axes = list(map(_Axis, kernel.shape, strides))
        self.no_axis = _Axis(1, (0,) * len(self.refs))

    def moved(self, pointers: _Pointers, axis: _Axis, index: Index) -> _Pointers:
        pairs = zip(pointers, axis.strides, strict=True)
        return [self.code.moved(pointer, index, stride) for pointer, stride in pairs]

    def nest(
        self,
        axes: Sequence[_Axis],
        pointers: _Pointers,
        body: Callable[[_Pointers, list[Vector]], list[Vector] | None],
        carried: Sequence[Vector] = (),
    ) -> list[Vector]:
        """Call ``body(pointers, values)`` at each point of the axes. It returns the next values."""
        if not axes:
            return body(pointers, list(carried)) or []

        def inner(index: Index, values: list[Vector]) -> list[Vector]:
            return self.nest(axes[1:], self.moved(pointers, axes[0], index), body, values)

        return self.code.loop(axes[0].size, 1, inner, carried)

    def product(self, registers: int) -> None:
        """Keep a tile of sums in registers. Each runs in order, so its size changes no bit."""
        code, statement = self.code, self.statements[0]
        a, b, out = (ref.buffer for ref, _ in statement.uses())
        free = [axis for axis in self.axes if axis.strides[out]]
        summed = _merged([axis for axis in self.axes if not axis.strides[out]])
        has_columns = free and not free[-1].strides[a] and free[-1].strides[b] == 4
        columns, outer = (free[-1], free[:-1]) if has_columns else (self.no_axis, free)
        outer = _merged(outer)
        candidates = [axis for axis in outer if not axis.strides[b]] or [self.no_axis]
        rows = max(reversed(candidates), key=lambda axis: min(axis.size, 8))
        outer = [axis for axis in outer if axis is not rows]
        vectors = max(1, min(4, registers // 6)) if rows.size > 2 else registers // 4

        def tile(pointers: _Pointers, height: int, width: int) -> None:
            pieces = [(start, min(LANES, width - start)) for start in range(0, width, LANES)]
            cells = [(row, *piece) for row in range(height) for piece in pieces]

            def multiply(at: _Pointers, sums: list[Vector]) -> list[Vector]:
                right = [code.load(code.moved(at[b], j, 4), _FLOAT, n, 4) for j, n in pieces]
                totals, results = iter(sums), []
                for row in range(height):
                    left = code.load(code.moved(at[a], row, rows.strides[a]), _FLOAT, 1, 0)
                    results += [left.shuffled([0] * x.lanes).fma(x, next(totals)) for x in right]
                return results

            zeros, stride = [code.constant(0, _FLOAT, n) for *_, n in cells], columns.strides[out]
            for (row, j, n), total in zip(
                cells, self.nest(summed, pointers, multiply, zeros), strict=True
            ):
                place = code.moved(code.moved(pointers[out], row, rows.strides[out]), j, stride)
                if statement.op == "add_product":
                    total += code.load(place, _FLOAT, n, stride)
                code.store(total, place, stride)

        def panel(pointers: _Pointers, width: int) -> None:
            each = -(-width // LANES)
            most = max(1, min(12, (registers - each - 1) // each)) if width > LANES // 2 else 8
            height = -(-rows.size // -(-rows.size // most))  # the tiles are about equally high

            def column(at: _Pointers, _: list[Vector]) -> None:
                code.tiles(rows.size, height, lambda i, n: tile(self.moved(at, rows, i), n, width))

            self.nest(outer, pointers, column)

        code.tiles(
            columns.size,
            vectors * LANES,
            lambda j, n: panel(self.moved(self.pointers, columns, j), n),
        )

    def transpose(self) -> None:
        """Copy blocks of 16 by 16. Four rounds of interleaving turn rows into columns."""
        code, (source, out) = self.code, range(2)
        reading, writing = (
            next(axis for axis in self.axes if axis.strides[row] == 4) for row in (source, out)
        )

        def block(pointers: _Pointers, height: int, width: int) -> None:
            rows = [code.constant(0, _FLOAT, LANES)] * LANES
            for row in range(width):
                place = code.moved(pointers[source], row, writing.strides[source])
                loaded = code.load(place, _FLOAT, height, 4)
                rows[row] = loaded.shuffled([min(lane, height) for lane in range(LANES)])
            for _ in range(4):
                rows = [
                    rows[row // 2].shuffled(_interleaving(row % 2), rows[row // 2 + LANES // 2])
                    for row in range(LANES)
                ]
            for row in range(height):
                place = code.moved(pointers[out], row, reading.strides[out])
                code.store(rows[row].shuffled(range(width)), place, 4)

        def strip(pointers: _Pointers, height: int) -> None:
            code.tiles(
                writing.size, LANES, lambda j, n: block(self.moved(pointers, writing, j), height, n)
            )

        def plane(at: _Pointers, _: list[Vector]) -> None:
            code.tiles(reading.size, LANES, lambda i, n: strip(self.moved(at, reading, i), n))

        others = [axis for axis in self.axes if axis is not reading and axis is not writing]
        self.nest(others, self.pointers, plane)


class _Loops:
    """Writes elementwise statements, reductions and lookups, with vectors along one axis."""

    def __init__(self, emitter: _Emitter) -> None:
        self._emitter, self._code = emitter, emitter.code
        self._statements, self._refs = emitter.statements, emitter.refs
        axes = _merged(sorted(emitter.axes, key=lambda axis: -sum(axis.strides)))
        self._inner = min(reversed(axes), key=self._cycles_along, default=emitter.no_axis)
        self._outer = [axis for axis in axes if axis is not self._inner]
        # The reductions along the vectors, whose running totals stay in registers.
        self._across = [x for x in self._statements if x.reduces and not self._stride(x.out)]
        written = {each.out.buffer for each in self._statements}
        looked_up = {each.ins[0] for each in self._statements if each.op == "take"}
        self._numbers = {
            ref: self._code.load(emitter.pointers[ref.buffer], ref.dtype, 1, 0)
            for ref in self._refs
            if not (any(ref.strides) or ref.buffer in written or ref in looked_up)
        }

    def write(self) -> None:
        sums, outer = [x for x in self._statements if x.reduces], self._outer
        is_narrow = self._inner.size in (LANES, 2 * LANES, 4 * LANES) and not self._across
        if sums and outer and is_narrow and not any(self._stride(x.out, outer[-1]) for x in sums):
            self._emitter.nest(outer[:-1], self._emitter.pointers, partial(self._columns, sums))
        else:
            self._emitter.nest(outer, self._emitter.pointers, self._row)

    def _columns(self, sums: list[Statement], pointers: _Pointers, _: list[Vector]) -> None:
        """Sum down the columns of narrow rows, with a whole row of totals in registers."""
        code, width = self._code, self._inner.size
        places = [(pointers[each.out.buffer], self._stride(each.out)) for each in sums]
        starts = (
            code.load(at, x.dtype, width, by) for x, (at, by) in zip(sums, places, strict=True)
        )
        body = partial(self._body, sums, width)
        totals = self._emitter.nest(self._outer[-1:], pointers, body, list(starts))
        for total, place in zip(totals, places, strict=True):
            code.store(total, *place)

    def _stride(self, ref: Ref, axis: _Axis | None = None) -> int:
        return (axis or self._inner).strides[ref.buffer] if ref.buffer >= 0 else 0

    def _cycles_along(self, axis: _Axis) -> float:
        """Estimate the time for each point, if the vectors lie along this axis."""
        lanes, vectors = min(axis.size, LANES), -(-axis.size // LANES)
        each, folding = arithmetic_cycles(self._statements), 0.0
        for ref in self._refs:
            each += 1 if self._stride(ref, axis) in (0, ref.dtype.itemsize) else lanes
        for statement in self._statements:
            if statement.op.endswith(("take", "put")):
                each += 2 * lanes * bool(self._stride(statement.ins[1], axis))  # type: ignore[arg-type]
            if statement.reduces and not self._stride(statement.out, axis):
                folding += 2 * math.log2(2 * lanes)
        return (each * vectors + folding) / axis.size

    def _row(self, pointers: _Pointers, _: list[Vector]) -> None:
        code, size, move = self._code, self._inner.size, partial(self._emitter.moved, pointers)
        lanes = min(size, LANES)
        whole = size - size % lanes
        totals = [code.constant(identity(x.op, x.dtype), x.dtype, lanes) for x in self._across]
        body = partial(self._body, self._across)
        totals = code.loop(whole, lanes, lambda i, x: body(lanes, move(self._inner, i), x), totals)
        if whole < size:
            totals = body(size - whole, move(self._inner, whole), totals)
        for statement, total in zip(self._across, totals, strict=True):
            combine, place = FUNCTIONS[statement.op], pointers[statement.out.buffer]
            while total.lanes > 1:  # the two halves, again and again
                half, neutral = (total.lanes + 1) // 2, identity(statement.op, total.dtype)
                total = combine(*(total.shuffled(range(i, i + half), neutral) for i in (0, half)))
            code.store(combine(code.load(place, total.dtype, 1, 0), total), place, 0)

    def _body(
        self, sums: list[Statement], lanes: int, pointers: _Pointers, totals: list[Vector]
    ) -> list[Vector]:
        """Write the statements for one vector, and return the new running totals of ``sums``."""
        code, running = self._code, dict(zip(sums, totals, strict=True))
        known = {ref: number.shuffled([0] * lanes) for ref, number in self._numbers.items()}
        written: dict[Ref, Vector] = {}

        def read(source: Ref | int, dtype: torch.dtype) -> Vector:
            if isinstance(source, int):
                return code.constant(source, dtype, lanes)
            if source not in known:
                place = pointers[source.buffer]
                known[source] = code.load(place, source.dtype, lanes, self._stride(source))
            return known[source].to(dtype)

        for statement in self._statements:
            op, _, out, ins, dtype, reduces = statement
            if op.endswith("put"):
                self._put(statement, pointers, read(ins[0], dtype), read(ins[1], torch.int64))
            elif statement in running:
                picks = [min(lane, lanes) for lane in range(running[statement].lanes)]
                terms = read(ins[0], dtype).shuffled(picks, identity(op, dtype))
                running[statement] = FUNCTIONS[op](running[statement], terms)
            elif op == "take":
                known[out] = written[out] = self._take(
                    statement, pointers, read(ins[1], torch.int64)
                )
            else:
                types = (torch.bool, dtype, dtype) if op == "where" else (dtype, dtype)
                operands = map(read, (out, *ins) if reduces else ins, types)
                known[out] = written[out] = FUNCTIONS[op](*operands).to(out.dtype)
        for ref, value in written.items():
            if ref.buffer >= 0:
                code.store(value, pointers[ref.buffer], self._stride(ref))
        return list(running.values())

    def _places(self, ref: Ref, pointers: _Pointers, offsets: Vector, lanes: int) -> list[str]:
        """Return the addresses that the first ``lanes`` offsets lead to."""
        move, stride, size = self._code.moved, self._stride(ref), ref.dtype.itemsize
        starts = (move(pointers[ref.buffer], lane, stride) for lane in range(lanes))
        return [move(start, offsets.lane(lane), size) for lane, start in enumerate(starts)]

    def _is_one_offset(self, statement: Statement) -> bool:
        offsets = statement.ins[1]
        return isinstance(offsets, Ref) and offsets.buffer >= 0 and not self._stride(offsets)

    def _take(self, statement: Statement, pointers: _Pointers, offsets: Vector) -> Vector:
        source = statement.ins[0]
        assert isinstance(source, Ref)
        if self._is_one_offset(statement):
            [place] = self._places(source, pointers, offsets, 1)
            return self._code.load(place, source.dtype, offsets.lanes, self._stride(source))
        return self._code.gather(
            self._places(source, pointers, offsets, offsets.lanes), source.dtype
        )

    def _put(
        self, statement: Statement, pointers: _Pointers, values: Vector, offsets: Vector
    ) -> None:
        """Lanes that may meet at one place are written one after another."""
        out, stride = statement.out, self._stride(statement.out)
        pieces = [values]
        if not (self._is_one_offset(statement) and stride):
            pieces = [values.shuffled([lane]) for lane in range(values.lanes)]
        places = self._places(out, pointers, offsets, len(pieces))
        for piece, place in zip(pieces, places, strict=True):
            if statement.op == "add_put":
                combine = FUNCTIONS["or" if out.dtype == torch.bool else "add"]
                piece = combine(self._code.load(place, out.dtype, piece.lanes, stride), piece)
            self._code.store(piece, place, stride)


def _merged(axes: Sequence[_Axis]) -> list[_Axis]:
    """Join each axis with the next, where the two walk through memory as one would."""
    merged: list[_Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple(axis.size * each for each in axis.strides):
            axis = _Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged


def _interleaving(half: int) -> list[int]:
    """Return the lanes that alternate between one half of each of two vectors."""
    return [lane // 2 + LANES * (lane % 2) + half * LANES // 2 for lane in range(LANES)]
