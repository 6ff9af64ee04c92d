"""The callback that writes the Monitor file, ``progress.csv`` and the trackers."""

from contextlib import ExitStack, closing
from typing import Any

from a2c_ppo_acktr.core.types import State, UpdateResult
from a2c_ppo_acktr.maths.moments import explained_variance
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.logs import MonitorFile, ProgressFile, group_columns
from a2c_ppo_acktr.runs.trackers import TensorBoardLog
from a2c_ppo_acktr.training.trainer import Trainer


class Logger:
    """``saved`` is its ``state_dict`` at the checkpoint. ``stack`` closes what it opens."""

    def __init__(
        self, trainer: Trainer, folder: RunFolder, saved: State | None, stack: ExitStack
    ) -> None:
        self._trainer, config, saved = trainer, trainer.config, saved or {}
        self._unwritten: dict[str, float] = dict(saved.get("unwritten", {}))  # since the last row
        self._monitor = stack.enter_context(
            closing(MonitorFile(folder.monitor, config.env_name, saved.get("monitor_bytes", 0)))
        )
        envs = trainer.collector.envs
        extra = list(envs.counters())
        if config.multi_agent:
            extra += group_columns(envs.groups, trainer.policies)
        self._progress = stack.enter_context(
            closing(ProgressFile(folder.progress, saved.get("progress_bytes", 0), extra))
        )
        self._board = None
        if "tensorboard" in config.trackers:
            self._board = stack.enter_context(
                closing(TensorBoardLog(folder.path, trainer.env_steps))
            )

    def on_update(self, run: Any, update: UpdateResult) -> None:
        if update.episodes:
            self._monitor.add(update.episodes, update.metrics["wall_seconds"])
        self._unwritten |= update.metrics
        is_due = update.update % self._trainer.config.log_interval == 0 or update.is_last
        if is_due or "eval_return" in update.metrics:
            self.write_row(update)

    def write_row(self, update: UpdateResult) -> None:
        """With each metric's latest value since the last row, if there is any."""
        if not self._unwritten:
            return
        storage = next(iter(self._trainer.learners.values())).player.storage
        live = storage.live[:-1].float()
        # Row 0's flags are already the next rollout's. A row that was dead returns its value.
        live[0] = storage.returns[0] != storage.values[0]
        row, self._unwritten = self._unwritten | self._trainer.collector.envs.counters(), {}
        row |= {
            "update": update.update,
            "env_steps": update.env_steps,
            "explained_variance": float(
                explained_variance(storage.values[:-1], storage.returns[:-1], live)
            ),
        }
        self._progress.add(row)
        self._progress.flush()
        self._monitor.flush()
        if self._board:
            self._board.add(row)

    def state_dict(self) -> State:
        self._monitor.flush()
        sizes = {"monitor_bytes": self._monitor.size, "progress_bytes": self._progress.size}
        return sizes | {"unwritten": dict(self._unwritten)}

    def sync(self) -> None:
        """Make what ``state_dict`` counted outlast a power cut. Safe from another thread."""
        self._monitor.sync()
        self._progress.sync()
