"""``0.monitor.csv`` and ``progress.csv``: files that grow, and that a resume cuts back."""

import json
import math
import time
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

from a2c_ppo_acktr.analysis.csv_reader import Table
from a2c_ppo_acktr.analysis.monitors import read_monitor_table
from a2c_ppo_acktr.core.errors import warn
from a2c_ppo_acktr.core.types import Episode
from a2c_ppo_acktr.runs.growing_csv import Contents, GrowingCsv, as_text, number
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
    """Keeps the episodes ``so_far`` of a file that is there."""

    leading, digits = ("r", "l", "t"), ".12g"

    def __init__(self, path: Path, env_name: str, so_far: EpisodesSoFar = NO_EPISODES) -> None:
        self._about, self._so_far = {"t_start": time.time(), "env_id": env_name}, so_far
        super().__init__(path, Contents(self._comment({}), [*self.leading], []), so_far.total > 0)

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

    def _comment(self, found: Mapping[str, object]) -> str:
        return f"#{json.dumps({**self._about, **found, **SIGNATURE})}\n"

    def _read_table(self) -> tuple[str, Table | None]:
        about, table = read_monitor_table(self._path)
        return self._comment(about), table

    def _cut(self, rows: list[str]) -> list[str]:
        """By their count. The clock, which a spreadsheet may have rounded, is the last resort."""
        total = self._so_far.total
        if not self._reaches_the_checkpoint(rows[:total]):
            rows = sorted(rows, key=_seconds)
        if self._reaches_the_checkpoint(rows[:total]):
            return rows[:total]
        rows = [row for row in rows if not _seconds(row) > self._so_far.seconds]
        if len(rows) != total:
            warn(
                f"{self._path} has {len(rows):,} episodes from before the checkpoint, where the "
                f"run played {total:,}, so plots of it will be off. Restore it if you can."
            )
        return rows

    def _reaches_the_checkpoint(self, rows: list[str]) -> bool:
        total, recent, _ = self._so_far
        last = (row.split(",") for row in rows[total - len(recent) :])
        return len(rows) == total and all(
            number(cells[1]) == length and math.isclose(number(cells[0]), score, abs_tol=0.01)
            for cells, (score, length) in zip(last, recent, strict=True)
        )


def _seconds(row: str) -> float:
    return number(row.split(",")[2])


class ProgressFile(GrowingCsv):
    """Keeps the rows of the first ``updates`` of a file that is there."""

    leading, digits = PROGRESS_COLUMNS[:2], ".7g"

    def __init__(self, path: Path, updates: int = 0, extra: Iterable[str] = ()) -> None:
        self._updates = updates
        names = dict.fromkeys(map(as_text, (*PROGRESS_COLUMNS, *extra)))
        super().__init__(path, Contents("", list(names), []), updates > 0)

    def add(self, row: Mapping[str, float]) -> None:
        """What does not apply, or is not known yet, is an empty cell."""
        cells = self._cells(row)
        self._pending.append(",".join(cells) + "\n")

    def _cut(self, rows: list[str]) -> list[str]:
        return sorted((row for row in rows if not _update(row) > self._updates), key=_update)


def _update(row: str) -> float:
    return number(row.partition(",")[0])
