"""``0.monitor.csv`` and ``progress.csv``: files that grow, and that a resume cuts back."""

import json
import time
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

import numpy as np

from a2c_ppo_acktr.analysis.csv_reader import CsvTable
from a2c_ppo_acktr.analysis.monitors import read_monitor_table
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import Episode
from a2c_ppo_acktr.runs.growing_csv import GrowingCsv
from a2c_ppo_acktr.runs.history import NO_EPISODES, EpisodesSoFar
from a2c_ppo_acktr.runs.ownership import SIGNATURE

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


class MonitorFile(GrowingCsv):
    """Logs every episode. Of a file that is there, it keeps the episodes ``so_far``."""

    leading, digits = ("r", "l", "t"), ".12g"

    def __init__(self, path: Path, env_name: str, so_far: EpisodesSoFar = NO_EPISODES) -> None:
        self._about, self._so_far = {"t_start": time.time(), "env_id": env_name}, so_far
        self.comment = _comment(self._about | SIGNATURE)
        super().__init__(path, self.leading, so_far.total > 0)

    def add(self, episodes: Iterable[Episode], seconds: float) -> None:
        no_infos = "," * (len(self._names) - len(self.leading))
        for index, episode in enumerate(episodes):
            infos = no_infos
            if episode.infos:
                named = {
                    f"info/{key}" if key in self.leading else key: value
                    for key, value in episode.infos.items()
                }
                cells = self._cells(named, len(self.leading))
                infos, no_infos = "," + ",".join(cells), "," * len(cells)
            # A microsecond apart: readers sort by time, and would shuffle a rollout's episodes.
            self._pending.append(
                f"{round(episode.score, 6)},{episode.length},{seconds + index * 1e-6:.6f}{infos}\n"
            )

    def _read(self) -> CsvTable:
        about, table = read_monitor_table(self._path)
        self.comment = _comment(about)
        if not self._bytes().startswith(self.comment.encode()):  # a spreadsheet has cut it up
            self.comment = _comment(self._about | about | SIGNATURE)
        return table

    def _kept(self, table: CsvTable) -> Iterable[int]:
        """Cut by the count of episodes; by the clock only if some have been removed."""
        scores, lengths, seconds = map(table.numbers, self.leading)
        total, recent, stopped_at = self._so_far
        by_time = np.argsort(seconds, kind="stable")
        for rows in (np.arange(len(seconds))[:total], by_time[:total]):
            last = np.transpose([scores, lengths])[rows[total - len(recent) :]]
            if len(rows) == total and np.allclose(last, np.reshape(recent, (-1, 2)), 1e-9, 0.01):
                return rows
        rows = by_time[seconds[by_time] <= stopped_at]
        if len(rows) != total:
            warn(
                f"{self._path} has {len(rows):,} episodes from before the checkpoint, where the "
                f"run played {total:,}, so plots of it will be off. Restore it if you can."
            )
        return rows


def _comment(about: Mapping[str, object]) -> str:
    return f"#{json.dumps(about)}\n"


class ProgressFile(GrowingCsv):
    """Logs the metrics. Of a file that is there, it keeps the rows of the first ``updates``."""

    leading, digits = PROGRESS_COLUMNS[:2], ".7g"

    def __init__(self, path: Path, updates: int = 0, extra: Iterable[str] = ()) -> None:
        self._updates = updates
        super().__init__(path, (*PROGRESS_COLUMNS, *extra), updates > 0)

    def add(self, row: Mapping[str, float]) -> None:
        """Add a row, with an empty cell for each column that it lacks."""
        cells = self._cells(row)
        self._pending.append(",".join(cells) + "\n")

    def _kept(self, table: CsvTable) -> Iterable[int]:
        updates = table.numbers("update")
        return (row for row in np.argsort(updates, kind="stable") if updates[row] <= self._updates)
