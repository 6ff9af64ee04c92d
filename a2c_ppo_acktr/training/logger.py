"""Writes the Monitor file, ``progress.csv`` and the trackers."""

from contextlib import ExitStack, closing

from a2c_ppo_acktr.config.schema import stored_settings
from a2c_ppo_acktr.core.types import State, UpdateResult
from a2c_ppo_acktr.maths.moments import explained_variance
from a2c_ppo_acktr.runs.history import History
from a2c_ppo_acktr.runs.logs import MonitorFile, ProgressFile, group_columns
from a2c_ppo_acktr.runs.trackers import Trackers
from a2c_ppo_acktr.training.start import Opened
from a2c_ppo_acktr.training.summary import Status


class Logger:
    """The logs of a run. ``stack`` closes them, and then tells the trackers its ``status``."""

    def __init__(self, opened: Opened, history: History, stack: ExitStack) -> None:
        self._trainer = trainer = opened.trainer
        config, folder, envs = trainer.config, opened.folder, trainer.collector.envs
        saved = opened.saved["records"] if opened.saved else {"unwritten": {}}
        self.status: Status = "failed"
        self._unwritten: dict[str, float] = dict(saved["unwritten"])  # since the last row
        self._monitor = stack.enter_context(
            closing(MonitorFile(folder.monitor, config.env_name, history.at_checkpoint))
        )
        extra = list(envs.counters())
        if config.multi_agent:
            extra += group_columns(envs.groups, trainer.policies)
        # A loop that was left wrote one more row, which an unbroken run would not have.
        updates = trainer.updates - (bool(self._unwritten) and not opened.has_stopped)
        self._progress = stack.enter_context(closing(ProgressFile(folder.progress, updates, extra)))
        earlier = self._progress.rows() if config.trackers else []
        self._trackers = Trackers(
            config.trackers, folder, stored_settings(config), trainer.env_steps, earlier
        )
        stack.callback(lambda: self._trackers.close(self.status))

    def add(self, update: UpdateResult) -> None:
        """Log the update's episodes, and write a row of metrics if one is due."""
        if update.episodes:
            self._monitor.add(update.episodes, update.metrics["wall_seconds"])
        self._unwritten |= update.metrics
        is_due = update.update % self._trainer.config.log_interval == 0 or update.is_last
        if is_due or "eval_return" in update.metrics:
            self.write_row(update)

    def write_row(self, update: UpdateResult) -> None:
        """Write each metric's latest value since the last row. With none, write nothing."""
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
        self._trackers.add(row)

    def state_dict(self) -> State:
        self._monitor.flush()
        return {"unwritten": dict(self._unwritten)}

    def sync(self) -> None:
        """Make the rows up to ``state_dict`` outlast a power cut. Safe from another thread."""
        self._monitor.sync()
        self._progress.sync()
