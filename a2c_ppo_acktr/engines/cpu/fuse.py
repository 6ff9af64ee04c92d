"""The second pass: drops the statements that nothing needs, and groups the rest into kernels."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from a2c_ppo_acktr.engines.cpu.statements import (
    WHOLE,
    Call,
    Hazards,
    Kernel,
    Ref,
    Statement,
    TorchCall,
)

_MOST_STATEMENTS = 48  # in one loop; with more, its values would not fit the registers
_Group = list[Statement | TorchCall]


def fuse(statements: Sequence[Statement | TorchCall], kept: Collection[int]) -> list[Call]:
    """Return calls that leave the ``kept`` buffers as the statements would."""
    groups = _grouped(_needed(statements, kept))
    users = defaultdict(set)
    for number, group in enumerate(groups):
        for statement in group:
            for ref, _ in statement.uses():
                users[ref.buffer].add(number)
    stored = {*kept, *(buffer for buffer, numbers in users.items() if len(numbers) > 1)}
    return [_call(group, stored) for group in groups]


def _needed(statements: Sequence[Statement | TorchCall], kept: Collection[int]) -> _Group:
    wanted, needed = set(kept), []
    for statement in reversed(statements):
        uses = list(statement.uses())
        if any(writes and ref.buffer in wanted for ref, writes in uses):
            wanted.update(ref.buffer for ref, _ in uses)  # torch may also read what it writes
            needed.append(statement)
    return needed[::-1]


def _grouped(statements: _Group) -> list[_Group]:
    """Going backwards, move each statement into the first kernel that has to follow it.

    That is allowed where the two have one shape, and meet only at the same point of it. Statements
    that have nothing to do with each other stay apart, so that two threads can take them.
    """
    groups: list[_Group] = []  # the last kernel first, and each one's last statement first
    hazards = Hazards()
    for statement in reversed(statements):
        uses = [
            (ref, ref.stop(statement.shape), writes, ref if _is_local(statement, ref) else None)
            for ref, writes in statement.uses()
        ]
        later = [
            (number, local is None or local != other)
            for ref, stop, writes, local in uses
            for number, other in hazards.conflicts(ref, stop, writes)
        ]
        number, is_apart = max(later, default=(0, True))
        if is_apart or not _has_room(groups[number], statement):
            number = len(groups)
            groups.append([])
        groups[number].append(statement)
        for ref, stop, writes, local in uses:
            hazards.add(ref, stop, writes, (number, local))
    return [group[::-1] for group in reversed(groups)]


def _is_local(statement: Statement | TorchCall, ref: Ref) -> bool:
    """Say whether each point of the statement touches just its own element of ``ref``."""
    if isinstance(statement, TorchCall) or statement.op in WHOLE:
        return False
    if statement.op == "take" and ref is statement.ins[0]:
        return False
    return not (statement.reduces and ref is statement.out)


def _has_room(group: _Group, statement: Statement | TorchCall) -> bool:
    is_short = len(group) < _MOST_STATEMENTS or not statement.shape
    return group[0].shape == statement.shape and is_short


def _call(group: _Group, stored: Collection[int]) -> Call:
    """Split a group into a kernel that holds no address, and the memory to call it on."""
    if isinstance(first := group[0], TorchCall):
        return Call(first.operation, first.refs)
    rows: dict[Ref, int] = {}
    table: list[tuple[Ref, bool]] = []

    def numbered(ref: Ref, writes: bool, is_local: bool) -> Ref:
        if ref not in rows and writes and is_local and ref.buffer not in stored:
            rows[ref] = -1 - len(rows)
        elif ref not in rows:
            rows[ref] = len(table)
            table.append((ref, writes))
        elif writes and rows[ref] >= 0:
            table[rows[ref]] = ref, True
        strides = ref.strides if rows[ref] >= 0 else (0,) * len(ref.strides)
        return Ref(rows[ref], 0, strides, ref.dtype)

    statements = []
    for each in group:
        assert isinstance(each, Statement)
        ins = tuple(numbered(x, False, False) if isinstance(x, Ref) else x for x in each.ins)
        out = numbered(each.out, True, _is_local(each, each.out))
        statements.append(each._replace(shape=(), out=out, ins=ins))
    return Call(Kernel(first.shape, tuple(statements)), tuple(table))
