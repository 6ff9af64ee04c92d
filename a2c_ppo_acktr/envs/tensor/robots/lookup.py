"""From ``LIBRARY/TASK`` to the adapter that runs it."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from a2c_ppo_acktr.core.errors import UsageError, did_you_mean
from a2c_ppo_acktr.core.plugins import import_user_module
from a2c_ppo_acktr.envs.robot_simulators import ROBOT_SIMULATORS

PRIVILEGED = "critic"  # every adapter's key for what a real robot could not sense


def robot_entry_point(name: str) -> Callable[..., Any] | None:
    """Return what builds ``LIBRARY/TASK``, or None for another kind of name.

    ``module:`` may come first, for a module that registers the task with its library.
    """
    own_module, _, env_id = name.rpartition(":")
    prefix, slash, task = env_id.partition("/")
    if not slash or prefix not in ROBOT_SIMULATORS:
        return None
    library = ROBOT_SIMULATORS[prefix]
    if not find_spec(library.module):
        raise UsageError(
            f"{name} needs {library.distribution}. Run: pip install {library.distribution}"
        )
    if own_module:
        import_user_module(own_module, "--env-name")
    module, _, adapter = library.adapter.partition(".")
    return partial(getattr(import_module(f"{__package__}.{module}"), adapter), task)


def require_task(library: str, task: str, known: Iterable[str]) -> None:
    if task not in (tasks := sorted(known)):
        hint = did_you_mean(task, tasks) or f" It has {', '.join(tasks)}."
        raise UsageError(f"--env-name: {library} has no task {task!r}.{hint}")
