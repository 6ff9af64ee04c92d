"""What a new process needs in order to build the user's environment, wherever that was defined."""

import ast
import sys
import threading
import tokenize
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec

from a2c_ppo_acktr.core.errors import EnvError, UsageError
from a2c_ppo_acktr.envs.single.families import by_value


class CannotTravel(UsageError):
    """The environment holds something that only this process can use."""


def pack(plan: Any, env_name: str) -> bytes:
    """Pickle a value for a worker. A script's classes, functions and ids go by value."""
    specs = [by_value(spec) for spec in gymnasium.registry.values() if _is_the_users(spec)]
    try:
        return bytes(cloudpickle.dumps((plan, specs)))
    except Exception as error:
        raise CannotTravel(
            f"{env_name} cannot be sent to a worker process: {error}. Make that object inside "
            "the environment, or use --num-workers 0."
        ) from None


def unpack(data: bytes) -> Any:
    try:
        plan, specs = cloudpickle.loads(data)
    except Exception as error:
        raise EnvError(
            f"A worker process cannot load the environment: {error!r}. Put its module where "
            "Python can import it, or use --num-workers 0."
        ) from None
    for spec in specs:  # a factory may call gymnasium.make
        gymnasium.registry.setdefault(spec.id, spec)
    return plan


def _is_the_users(spec: EnvSpec) -> bool:
    """Whether it is an id of the script's own, and can be sent."""
    entry_point = spec.entry_point
    if isinstance(entry_point, str):
        is_wanted = entry_point.startswith("__main__:")
    else:
        is_wanted = getattr(entry_point, "__module__", None) == "__main__"
    with suppress(Exception):  # it may well be of no use to this run
        return is_wanted and bool(cloudpickle.dumps(by_value(spec)))
    return False


@contextmanager
def hiding_an_unsafe_main() -> Iterator[None]:
    """Keep workers from running a main script that would start the run a second time."""
    main = sys.modules["__main__"]
    if not _is_behind_a_guard(main):
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _is_behind_a_guard(main: ModuleType) -> bool:
    """Whether the script is now inside its ``if __name__ == "__main__":``."""
    frame: Any = sys._current_frames().get(threading.main_thread().ident or 0)
    line = None
    while frame:
        line = frame.f_lineno if frame.f_globals is vars(main) else line
        frame = frame.f_back
    try:
        with tokenize.open(getattr(main, "__file__", None) or "") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):  # a notebook, a pipe, or a file that has changed
        return False
    return any(
        isinstance(each, ast.If)
        and "__name__" in ast.unparse(each.test)
        and each.lineno <= (line or 0) <= (each.end_lineno or 0)
        for each in statements
    )
