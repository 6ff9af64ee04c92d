"""Reads one key from the infos of a vector environment."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from a2c_ppo_acktr.envs.infos import ABSENT, NOT_A_NUMBER, as_number


def info_column(info: Mapping[str, Any], ended: np.ndarray, name: str) -> np.ndarray | None:
    """Where rows have been reset already, their last step's info is under ``final_info``."""
    values, finals = _column(info, name, len(ended)), info.get("final_info")
    if finals is None:
        return values
    if not isinstance(finals, Mapping):  # a dictionary for each row, as before Gymnasium 1.0
        finals = {name: [(each or {}).get(name) for each in finals]}
    last = _column(finals, name, len(ended))
    if last is None and values is None:
        return None
    return np.where(ended, ABSENT if last is None else last, ABSENT if values is None else values)


def _column(info: Mapping[str, Any], name: str, count: int) -> np.ndarray | None:
    if (values := info.get(name)) is None:
        return None
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.size == count:
        numbers = np.where(np.isfinite(values), values.astype(float), NOT_A_NUMBER).reshape(count)
    elif getattr(values, "shape", ())[:1] == (count,) or (
        isinstance(values, list | tuple) and len(values) == count
    ):
        numbers = np.array(list(map(as_number, values)))
    else:  # one for the whole batch
        numbers = np.full(count, as_number(values))
    return np.where(info.get(f"_{name}", True), numbers, ABSENT)
