"""Brings what an earlier release stored up to the current format.

Every reader of stored data calls ``migrate``, so no other module knows an older format. The files
themselves stay as they are. Nothing here imports torch, since plots and reports read runs too.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.migrations import v1_checkpoints, v1_records

FORMAT_VERSION = 2

Kind = Literal["run", "checkpoint", "demonstrations", "cell", "search"]
Step = Callable[[dict[str, Any]], None]

# The steps that change each kind of file, in place, from a version to the next one.
_STEPS: dict[int, dict[Kind, Sequence[Step]]] = {
    1: {
        "run": v1_records.RUN,
        "checkpoint": v1_checkpoints.CHECKPOINT,
        "demonstrations": v1_checkpoints.DEMONSTRATIONS,
        "cell": v1_records.CELL,
        "search": v1_records.SEARCH,
    },
}


def migrate(data: dict[str, Any], kind: Kind, path: Path) -> dict[str, Any]:
    """Convert ``data``, which was read from ``path``, to the current format, and return it.

    A ``run`` is a ``run.json``, and a ``cell`` is a suite's ``cell.json``. A policy file is a
    ``checkpoint`` that holds only ``config`` and ``policies``.
    """
    version = data.get("format_version", 1 if kind == "cell" else None)
    if not isinstance(version, int) or version < 1:
        raise UsageError(f"{path} has no format_version, so a2c-ppo did not write it.")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this a2c-ppo-acktr reads up to "
            f"{FORMAT_VERSION}. Please upgrade it."
        )
    if kind in ("run", "checkpoint", "cell") and not isinstance(data.get("config"), dict):
        raise UsageError(f"{path} has no config, so it is not a whole {kind}. Restore it.")
    try:
        for older in range(version, FORMAT_VERSION):
            for step in _STEPS[older][kind]:
                step(data)
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Restore it.") from error
    data["format_version"] = FORMAT_VERSION
    return data
