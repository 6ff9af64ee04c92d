"""Copies the rows of ``progress.csv`` to TensorBoard."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from a2c_ppo_acktr.core.errors import missing_extra


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise missing_extra("--tensorboard", "tensorboard")


class TensorBoardLog:
    def __init__(self, folder: Path, env_steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides what a run logged between its checkpoint and its crash.
        self._writer = SummaryWriter(str(folder), purge_step=env_steps + 1)

    def add(self, row: Mapping[str, float]) -> None:
        for name, value in row.items():
            self._writer.add_scalar(name, value, row["env_steps"])

    def close(self) -> None:
        self._writer.close()
