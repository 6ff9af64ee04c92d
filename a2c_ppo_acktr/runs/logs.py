"""``0.monitor.csv`` and ``progress.csv``: files that grow, and that a resume cuts back."""

import csv
import io
import json
import os
import time
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import Episode
from a2c_ppo_acktr.runs.files import writing

PROGRESS_COLUMNS = (
    *("update", "env_steps", "wall_seconds", "steps_per_second"),
    *("episodes", "mean_return", "median_return", "min_return", "max_return", "mean_length"),
    *("eval_return", "value_loss", "policy_loss", "entropy", "approx_kl", "clip_fraction"),
    *("explained_variance", "grad_norm", "lr", "epochs", "collect_seconds", "update_seconds"),
    *("imitation_reward", "discriminator_loss", "discriminator_accuracy"),
)
_OF_EVERY_GROUP = ("mean_return", "survivors", "win_rate")
_OF_A_LEARNING_GROUP = ("value_loss", "policy_loss", "entropy", "approx_kl", "grad_norm")


def group_columns(groups: Iterable[str], learning: Container[str]) -> list[str]:
    return [
        f"{group}/{name}"
        for group in groups
        for name in _OF_EVERY_GROUP + _OF_A_LEARNING_GROUP * (group in learning)
    ]


class _GrowingFile:
    """Starts with ``header``, or with its own first ``size`` bytes."""

    def __init__(self, path: Path, header: str, size: int = 0) -> None:
        self._path = path
        self._pending: list[str] = []
        with writing(path):
            self._file = path.open("a+b", buffering=0)
            self._file.seek(max(size - 1, 0))
            if size and self._file.read(1) != b"\n":
                warn(f"{path} has changed since the checkpoint, so it may have a gap.")
                self._file.seek(0)
                size = self._file.read(size).rfind(b"\n") + 1
            self._file.truncate(size)
        self.size = size  # of what has been flushed
        if size == 0:
            self._pending.append(header)
            self.flush()

    def flush(self) -> None:
        if self._pending:
            data = "".join(self._pending).encode()
            self._pending.clear()
            with writing(self._path):
                while data:
                    written = self._file.write(data)
                    self.size, data = self.size + written, data[written:]

    def sync(self) -> None:
        """Make what has been flushed outlast a power cut. Safe from another thread."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if not self._file.closed:
            with self._file:
                self.flush()


class MonitorFile(_GrowingFile):
    def __init__(self, path: Path, env_name: str, size: int = 0) -> None:
        about = json.dumps({"t_start": time.time(), "env_id": env_name})
        super().__init__(path, f"#{about}\nr,l,t\n", size)

    def add(self, episodes: Iterable[Episode], seconds: float) -> None:
        # A microsecond apart: readers sort by time, and would shuffle a rollout's episodes.
        self._pending += (
            f"{round(episode.score, 6)},{episode.length},{seconds + index * 1e-6:.6f}\n"
            for index, episode in enumerate(episodes)
        )


class ProgressFile(_GrowingFile):
    def __init__(self, path: Path, size: int = 0, extra: Iterable[str] = ()) -> None:
        self._columns, header = (*PROGRESS_COLUMNS, *extra), io.StringIO()
        # A group's name is the user's, and a spreadsheet must not take it for a formula.
        names = ("'" * name.startswith(tuple("=+-@\t\r")) + name for name in self._columns)
        csv.writer(header, lineterminator="\n").writerow(names)
        super().__init__(path, header.getvalue(), size)

    def add(self, row: Mapping[str, float]) -> None:
        """What does not apply, or is not known yet, is an empty cell."""
        cells = (row.get(name, "") for name in self._columns)
        self._pending.append(
            ",".join(f"{cell:.7g}" if isinstance(cell, float) else str(cell) for cell in cells)
            + "\n"
        )
