"""The third pass: cuts large kernels into tiles of rows.

A tile goes through all of a network while it is in the cache, and threads take different tiles.
The cuts depend on the shapes alone, since they decide the order of some sums.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from a2c_ppo_acktr.engines.cpu.statements import LANES, Call, Kernel, Ref

_TILE_BYTES = 2**17
_FEWEST_PRODUCT_ROWS = 64  # with fewer, a product would spend its time on fetching weights
_LONGEST_SUM = 512  # terms of a product at a time, so that its vectors stay in the cache
_STRIPES = 8  # of rows; threads take them in turn


class Tile(NamedTuple):
    call: Call
    begins: float = 0  # the share of the kernel's rows that lie before its stripe
    stripe: int | None = None  # the stripe's number, or None if the kernel is not cut


def tiled(calls: Sequence[Call]) -> list[Tile]:
    return [tile for call in calls for tile in _tiles(call)]


def _tiles(call: Call) -> Iterator[Tile]:
    if not isinstance(kernel := call.work, Kernel) or not (cuts := _cuts(call, kernel)):
        yield Tile(call)
        return
    first, (main, length) = kernel.statements[0], next(iter(cuts.items()))
    stripes = min(-(-call.shape[main] // length), _STRIPES)
    for starts in itertools.product(*(range(0, call.shape[axis], n) for axis, n in cuts.items())):
        shape, statements = list(call.shape), kernel.statements
        for (axis, rows), start in zip(cuts.items(), starts, strict=True):
            shape[axis] = min(rows, shape[axis] - start)
            if first.op == "product" and start and not first.out.strides[axis]:
                statements = (first._replace(op="add_product"),)
        refs = tuple((_moved(ref, cuts, starts), writes) for ref, writes in call.refs)
        stripe = starts[0] // length * stripes // -(-call.shape[main] // length)
        yield Tile(Call(Kernel(tuple(shape), statements), refs), stripe / stripes, stripe)


def _moved(ref: Ref, axes: Collection[int], starts: Sequence[int]) -> Ref:
    moves = (ref.strides[axis] * start for axis, start in zip(axes, starts, strict=True))
    return ref._replace(offset=ref.offset + sum(moves))


def _cuts(call: Call, kernel: Kernel) -> dict[int, int]:
    """Return the length of a tile along each axis that is to be cut.

    A kernel is cut along its outermost axis in memory, which is usually that of the batch's rows.
    For a product those are the rows of its result; but for a weight's gradient, the rows that it
    sums over.
    """
    shape, refs = call.shape, [ref for ref, _ in call.refs]
    spans = {ref: min(call.bytes_at(ref), ref.stop(shape) - ref.offset) for ref in refs}
    largest = max(refs, key=spans.__getitem__)
    if spans[largest] <= _TILE_BYTES:
        return {}
    tiles = spans[largest] / _TILE_BYTES
    if not kernel.statements[0].op.endswith("product"):
        axis = _outermost(largest)
        return {axis: _length(shape[axis] / tiles, LANES if len(shape) < 3 else 1)}
    a, b, out = refs if len(refs) == 3 else (refs[0], *refs)
    axis = _outermost(a)
    if axis != _outermost(b) or spans[out] > 2 * _TILE_BYTES:
        axis = _outermost(out)
        tiles = max(spans[a], spans[out]) / _TILE_BYTES
    rows_each = math.prod(shape[:-1]) // shape[axis] if len(shape) > 3 else 1
    cuts = {axis: _length(shape[axis] / tiles, _FEWEST_PRODUCT_ROWS / rows_each)}
    for other, size in enumerate(shape):
        if size > _LONGEST_SUM and not out.strides[other]:
            cuts.setdefault(other, _LONGEST_SUM // 2)
    return cuts


def _outermost(ref: Ref) -> int:
    return ref.strides.index(max(ref.strides))


def _length(wanted: float, least: float) -> int:
    """Round to a power of two, so that the tiles of different kernels line up."""
    return 1 << int(math.log2(max(wanted, least, 1)))


def split_buffers(tiles: Sequence[Tile], sizes: list[int], kept: Collection[int]) -> list[Tile]:
    """Make each part of a temporary that is used apart from the rest a buffer of its own.

    The next tile can then reuse its memory. This appends the new buffers to ``sizes``.
    """
    spans = defaultdict(set)
    for call, *_ in tiles:
        for ref, _ in call.refs:
            if ref.buffer not in kept:
                spans[ref.buffer].add((ref.offset, ref.stop(call.shape)))
    homes = {}
    for buffer, used in spans.items():
        begin = end = 0
        for start, stop in sorted(used):
            if start >= end:
                begin = start - start % 64
                sizes.append(0)
            end = max(end, stop)
            sizes[-1], homes[buffer, start] = end - begin, (len(sizes) - 1, start - begin)

    def rehoused(call: Call) -> Call:
        places = (homes.get(ref[:2], ref[:2]) for ref, _ in call.refs)
        refs = (
            (ref._replace(buffer=buffer, offset=offset), writes)
            for (ref, writes), (buffer, offset) in zip(call.refs, places, strict=True)
        )
        return Call(call.work, tuple(refs))

    return [tile._replace(call=rehoused(tile.call)) for tile in tiles]
