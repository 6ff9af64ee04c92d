"""What the bridge refuses, before the simulator is touched."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c_ppo_acktr.envs.physics.model import Model
from a2c_ppo_acktr.envs.physics.simulator import HUGE, BridgeError, name_rows

FLOATS = (torch.float32, torch.float64)
_SMALLEST = 1e-12  # of a mass, or of a quaternion's length


def require_tensor(
    name: str, value: Any, shape: tuple[int, ...], dtypes: tuple[Any, ...], device: torch.device
) -> None:
    if not isinstance(value, Tensor):
        raise BridgeError(f"{name} must be a tensor, not {type(value).__name__}.")
    if value.shape != shape:
        raise BridgeError(f"{name} must have the shape {shape}, not {tuple(value.shape)}.")
    if value.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise BridgeError(f"{name} must have the dtype {wanted}, not {value.dtype}.")
    if value.device != device:
        raise BridgeError(f"{name} must be on the device {device}, not {value.device}.")


def unusable_rows(values: np.ndarray) -> list[int]:
    """Return the rows that hold a NaN, an infinity or a huge value."""
    if np.vdot(values, values) < HUGE**2:  # the quickest way to clear them all
        return []
    return np.flatnonzero(~(np.abs(values) < HUGE).all(1)).tolist()


def settle_starts(model: Model, rows: np.ndarray, starts: np.ndarray) -> None:
    """Refuse values that no simulator can start from, and normalise the quaternions."""

    def refuse(wrong: Any, problem: str) -> None:
        if len(culprits := rows[wrong]):
            raise BridgeError(f"A reset of {name_rows(culprits)} has {problem}.")

    if unusable_rows(starts):
        for name, columns in model.start.items():
            refuse(unusable_rows(starts[:, columns]), f"a NaN, infinite or huge value in {name}")
    if model.plan.masses:
        refuse((starts[:, model.start["mass"]] < _SMALLEST).any(1), "a mass that is not positive")
    if model.plan.frictions:
        refuse((starts[:, model.start["friction"]] < 0).any(1), "a negative friction")
    for columns in model.quaternions:
        lengths = np.linalg.norm(starts[:, columns], axis=1)
        refuse(lengths < _SMALLEST, f"a zero quaternion in qpos[{columns.start}:{columns.stop}]")
        starts[:, columns] /= lengths[:, None]
