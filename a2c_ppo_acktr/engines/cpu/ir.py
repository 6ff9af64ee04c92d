"""Writes the text of one LLVM function, with vectors that Python's operators work on."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}
_UNSIGNED = (torch.uint8, torch.bool)
Index = int | str  # of a loop: a number, or the name of a register


class Function:
    """``i32 (ptr table)``. The table holds addresses, and the result is 0 unless a check fails."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names = 0
        self._block = "entry"

    def text(self) -> str:
        body = "\n".join(self._lines)
        return f"(ptr %table) nounwind {{\nentry:\n{body}\nret i32 0\nfailed:\nret i32 1\n}}\n"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def get(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        self._names += 1
        self._lines.append(f"%v{self._names} = {instruction}")
        return f"%v{self._names}"

    def pointer(self, row: int) -> str:
        return self.get(f"load ptr, ptr {self.get(f'getelementptr ptr, ptr %table, i64 {row}')}")

    def moved(self, pointer: str, index: Index, stride: int = 1) -> str:
        """Return the address ``index * stride`` bytes further on."""
        if not (index and stride):
            return pointer
        return self.get(f"getelementptr [{stride} x i8], ptr {pointer}, i64 {index}")

    def constant(self, number: float, dtype: torch.dtype, lanes: int) -> "Vector":
        if dtype.is_floating_point:
            exact = float(np.float32(number)) if dtype == torch.float32 else float(number)
            literal = f"0x{struct.pack('>d', exact).hex()}"
        else:
            literal = str(int(number))
        return Vector(self, f"splat ({TYPES[dtype]} {literal})", dtype, lanes)

    def load(self, pointer: str, dtype: torch.dtype, lanes: int, stride: int) -> "Vector":
        """Load elements that lie ``stride`` bytes apart."""
        if dtype == torch.bool:
            return self.load(pointer, torch.uint8, lanes, stride).to(dtype)
        if stride == dtype.itemsize or lanes == 1:
            name = self.get(f"load <{lanes} x {TYPES[dtype]}>, ptr {pointer}, align 1")
            return Vector(self, name, dtype, lanes)
        if stride == 0:
            return self.load(pointer, dtype, 1, 0).shuffled([0] * lanes)
        return self.gather([self.moved(pointer, lane, stride) for lane in range(lanes)], dtype)

    def gather(self, pointers: Sequence[str], dtype: torch.dtype) -> "Vector":
        if dtype == torch.bool:
            return self.gather(pointers, torch.uint8).to(dtype)
        vector, kind = self.constant(0, dtype, len(pointers)), TYPES[dtype]
        for lane, pointer in enumerate(pointers):
            value = self.get(f"load {kind}, ptr {pointer}, align 1")
            vector = vector.make(f"insertelement {vector}, {kind} {value}, i32 {lane}")
        return vector

    def store(self, vector: "Vector", pointer: str, stride: int) -> None:
        if vector.dtype == torch.bool:
            vector = vector.to(torch.uint8)
        if stride == vector.dtype.itemsize or vector.lanes == 1:
            return self.do(f"store {vector}, ptr {pointer}, align 1")
        for lane in range(vector.lanes):
            place, value = self.moved(pointer, lane, stride), vector.lane(lane)
            self.do(f"store {TYPES[vector.dtype]} {value}, ptr {place}, align 1")

    def require(self, flags: "Vector") -> None:
        """Return from the function with a failure, unless every flag is set."""
        are_all = self.get(f"call i1 @llvm.vector.reduce.and({flags})")
        self._block = f"checked{self._names}"
        self.do(f"br i1 {are_all}, label %{self._block}, label %failed\n{self._block}:")

    def loop(
        self,
        stop: int,
        step: int,
        body: Callable[[Index, list["Vector"]], list["Vector"] | None],
        carried: Sequence["Vector"] = (),
    ) -> list["Vector"]:
        """Call ``body(index, values)`` for ``range(0, stop, step)``. It returns the next values."""
        if stop <= step:
            return (body(0, list(carried)) or []) if stop else list(carried)
        self._names += 1
        name, before = f"loop{self._names}", self._block
        self.do(f"br label %{name}\n{name}:")
        self._block, top = name, len(self._lines)
        now = [Vector(self, f"%{name}.{i}", x.dtype, x.lanes) for i, x in enumerate(carried)]
        after = body(f"%{name}.index", now) or []
        following = self.get(f"add nuw nsw i64 %{name}.index, {step}")
        self._lines[top:top] = [
            f"%{name}.index = phi i64 [0, %{before}], [{following}, %{self._block}]",
            *(
                f"{x.name} = phi {x.type} [{first.name}, %{before}], [{last.name}, %{self._block}]"
                for x, first, last in zip(now, carried, after, strict=True)
            ),
        ]
        goes_on, self._block = self.get(f"icmp slt i64 {following}, {stop}"), f"{name}.end"
        self.do(f"br i1 {goes_on}, label %{name}, label %{self._block}\n{self._block}:")
        return after

    def tiles(self, size: int, tile: int, body: Callable[[Index, int], None]) -> None:
        """Call ``body(start, length)`` for each whole tile of ``size``, and for what is left."""
        whole = size - size % tile
        self.loop(whole, tile, lambda start, _: body(start, tile))
        if whole < size:
            body(whole, size - whole)


class Vector:
    """A register. Each operator adds an instruction, rounded as IEEE 754 says."""

    def __init__(self, function: Function, name: str, dtype: torch.dtype, lanes: int) -> None:
        self.function, self.name, self.dtype, self.lanes = function, name, dtype, lanes
        self.type = f"<{lanes} x {TYPES[dtype]}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def make(self, instruction: str, dtype: torch.dtype | None = None) -> "Vector":
        return Vector(
            self.function, self.function.get(instruction), dtype or self.dtype, self.lanes
        )

    def like(self, value: Any) -> "Vector":
        """Return a vector as it is, and a number as a vector of this type."""
        if isinstance(value, Vector):
            return value
        return self.function.constant(value, self.dtype, self.lanes)

    @property
    def prefix(self) -> str:
        """The letter by which LLVM tells float, signed and unsigned instructions apart."""
        return "f" if self.dtype.is_floating_point else "u" if self.dtype in _UNSIGNED else "s"

    def binary(self, instruction: str, other: Any) -> "Vector":
        return self.make(f"{instruction} {self}, {self.like(other).name}")

    def _arithmetic(self, instruction: str, other: Any) -> "Vector":
        return self.binary("f" * self.dtype.is_floating_point + instruction, other)

    def __add__(self, other: Any) -> "Vector":
        return self._arithmetic("add", other)

    def __sub__(self, other: Any) -> "Vector":
        return self._arithmetic("sub", other)

    def __mul__(self, other: Any) -> "Vector":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Any) -> "Vector":
        return self.binary(f"{self.prefix}div", other)

    def __neg__(self) -> "Vector":
        return self.make(f"fneg {self}") if self.prefix == "f" else self.like(0) - self

    def __and__(self, other: Any) -> "Vector":
        return self.binary("and", other)

    def __or__(self, other: Any) -> "Vector":
        return self.binary("or", other)

    def __lt__(self, other: Any) -> "Vector":
        return self.compare("lt", other)

    def __gt__(self, other: Any) -> "Vector":
        return self.compare("gt", other)

    def compare(self, relation: str, other: Any) -> "Vector":
        """``relation`` is lt, le, gt, ge, eq or ne. With a NaN, only ne holds."""
        if self.prefix == "f":
            test = f"fcmp {'u' if relation == 'ne' else 'o'}{relation}"
        else:
            test = f"icmp {'' if relation in ('eq', 'ne') else self.prefix}{relation}"
        return self.make(f"{test} {self}, {self.like(other).name}", torch.bool)

    def where(self, flags: "Vector", other: Any) -> "Vector":
        """Keep the lanes whose flags are set, and take ``other`` in the rest."""
        return self.make(f"select {flags}, {self}, {self.like(other)}")

    def call(self, intrinsic: str, *others: Any) -> "Vector":
        arguments = ", ".join(str(self.like(each)) for each in (self, *others))
        return self.make(f"call {self.type} @llvm.{intrinsic}({arguments})")

    def fma(self, factor: Any, term: Any) -> "Vector":
        """Return ``self * factor + term``, rounded once."""
        return self.call("fma", factor, term)

    def lane(self, number: int) -> str:
        return self.function.get(f"extractelement {self}, i32 {number}")

    def shuffled(self, picks: Sequence[int], other: Any = 0) -> "Vector":
        """Pick lanes by number. Those of ``other`` follow this vector's own."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        name = self.function.get(f"shufflevector {self}, {self.like(other)}, {mask}")
        return Vector(self.function, name, self.dtype, len(picks))

    def cast(self, instruction: str, dtype: torch.dtype) -> "Vector":
        return self.make(f"{instruction} {self} to <{self.lanes} x {TYPES[dtype]}>", dtype)

    def to(self, dtype: torch.dtype) -> "Vector":
        """Convert the values as torch does."""
        old, grows = self.dtype, dtype.itemsize > self.dtype.itemsize or self.dtype == torch.bool
        if TYPES[old] == TYPES[dtype]:
            return Vector(self.function, self.name, dtype, self.lanes)
        if dtype == torch.bool:
            return self.compare("ne", 0)
        if dtype.is_floating_point:
            between_floats = "fpext" if grows else "fptrunc"
            return self.cast(between_floats if self.prefix == "f" else f"{self.prefix}itofp", dtype)
        if old.is_floating_point:
            # LLVM leaves a float that does not fit undefined. This gives x86's answer everywhere.
            wide = torch.int32 if dtype == torch.int32 else torch.int64
            least = torch.iinfo(wide).min
            return self.cast("fptosi", wide).where(self.call("fabs") < -least, least).to(dtype)
        return self.cast(("zext" if old in _UNSIGNED else "sext") if grows else "trunc", dtype)
