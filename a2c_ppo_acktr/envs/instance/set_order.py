"""Finds a restored set whose order counts. That order follows the set's past, which is not kept."""

import dis
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from a2c_ppo_acktr.envs.instance.opaque import digest_pickle
from a2c_ppo_acktr.envs.instance.table import Table

_BLIND_FUNCTIONS = frozenset({"len", "sorted", "min", "max", "bool", "any", "all"})
_BLIND_METHODS = frozenset(
    {"add", "discard", "remove", "clear", "update", "issubset", "issuperset", "isdisjoint"}
)
_TESTS = ("CONTAINS_OP", "COMPARE_OP", "IS_OP", "TO_BOOL", "UNARY_NOT", "POP_JUMP")
_OWNERS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR", "PUSH_NULL")


def set_orders(table: Table) -> dict[str, str | None]:
    return {
        path: digest_pickle(list(value))
        for path, value in table.values.items()
        if isinstance(value, set | frozenset)
    }


def reordered(saved: Mapping[str, Any], now: Table, definitions: Iterable[Any]) -> str | None:
    """Return the path of an attribute that now has another order, and that the code may walk."""
    paths = [path for path, order in set_orders(now).items() if saved.get(path, order) != order]
    functions = (each for each in definitions if paths and isinstance(each, FunctionType))
    walked = {name for each in functions for name in _walked_attributes(each.__code__)}
    return next((path for path in paths if path.rpartition(".")[2] in walked), None)


def _walked_attributes(code: CodeType) -> Iterator[str]:
    """Those that it reads for more than a test, a count or a change."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    callee = None
    for step, following in pairwise(steps):
        if not step.opname.startswith(_OWNERS):
            callee = step.argval if step.opname == "LOAD_GLOBAL" else None
        elif step.opname == "LOAD_ATTR" and callee not in _BLIND_FUNCTIONS:
            is_method = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if not (following.argval in _BLIND_METHODS if is_method else _is_test(following)):
                yield step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walked_attributes(constant)


def _is_test(step: dis.Instruction) -> bool:
    return step.opname.startswith(_TESTS)
