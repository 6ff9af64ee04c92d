"""What happens after each update: logging, evaluation and checkpoints. None changes the result."""

import statistics
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

from a2c_ppo_acktr.core.errors import RunError, warn
from a2c_ppo_acktr.core.types import State, UpdateResult
from a2c_ppo_acktr.maths.moments import explained_variance
from a2c_ppo_acktr.runs.checkpoints import Checkpoints, serialise
from a2c_ppo_acktr.runs.files import write_atomically
from a2c_ppo_acktr.runs.folder import RunFolder, latest_policy_path
from a2c_ppo_acktr.runs.history import History
from a2c_ppo_acktr.runs.logs import MonitorFile, ProgressFile, group_columns
from a2c_ppo_acktr.runs.policies import policies_state
from a2c_ppo_acktr.runs.trackers import TensorBoardLog
from a2c_ppo_acktr.training.evaluation import Evaluator
from a2c_ppo_acktr.training.trainer import Trainer


class Recorder:
    """Keeps the run folder up to date. ``stack`` closes what it opens."""

    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        history: History,
        evaluator: Evaluator | None,
        saved: State | None,
        stack: ExitStack,
    ) -> None:
        self._trainer, self._history, self._evaluator = trainer, history, evaluator
        config = self._config = trainer.config
        saved = saved or {"monitor_bytes": 0, "progress_bytes": 0, "best": {}}
        # By "evaluation" and by "training" return, since the two are not comparable.
        self._best: dict[str, float] = dict(saved["best"])
        self._monitor = stack.enter_context(
            closing(MonitorFile(folder.monitor, config.env_name, saved["monitor_bytes"]))
        )
        envs = trainer.collector.envs
        extra = list(envs.counters())
        if config.multi_agent:
            extra += group_columns(envs.groups, trainer.policies)
        self._progress = stack.enter_context(
            closing(ProgressFile(folder.progress, saved["progress_bytes"], extra))
        )
        self._board = None
        if config.tensorboard:
            self._board = stack.enter_context(
                closing(TensorBoardLog(folder.path, trainer.env_steps))
            )
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._disk = stack.enter_context(ThreadPoolExecutor(1))  # training does not wait for syncs
        self._saving: Future[None] | None = None

    def record(self, report: UpdateResult, stopping: bool) -> None:
        config, history = self._config, self._history
        history.add(report)
        if report.episodes:
            self._monitor.add(report.episodes, history.wall_seconds)
        evaluation = None
        if self._evaluator and report.update % (config.eval_interval or 1) == 0:
            evaluation = statistics.fmean(episode.score for episode in self._evaluator.run())
        if report.update % config.log_interval == 0 or report.is_last or evaluation is not None:
            self._log(report, evaluation)
        due = report.update % config.save_interval == 0 or report.is_last or stopping
        best = self._beats_best("evaluation", evaluation)
        if due and not (self._evaluator and "evaluation" in self._best):
            best = self._beats_best("training", history.mean_return) or not self._best
        if due or best:
            self._save(best)
        elif self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Return once the latest checkpoint is on disk, or raise why it is not."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _beats_best(self, kind: str, score: float | None) -> bool:
        if score is None or score < self._best.get(kind, score):
            return False
        self._best[kind] = score
        return True

    def _log(self, report: UpdateResult, evaluation: float | None) -> None:
        storage = next(iter(self._trainer.learners.values())).player.storage
        live = storage.live[:-1].float()
        # Row 0's flags are already the next rollout's. A row that was dead returns its value.
        live[0] = storage.returns[0] != storage.values[0]
        row = report.metrics | self._history.row() | self._trainer.collector.envs.counters()
        row |= {
            "update": report.update,
            "env_steps": report.env_steps,
            "explained_variance": float(
                explained_variance(storage.values[:-1], storage.returns[:-1], live)
            ),
        }
        if evaluation is not None:
            row["eval_return"] = evaluation
        self._progress.add(row)
        self._progress.flush()
        self._monitor.flush()
        if self._board:
            self._board.add(row)

    def _save(self, best: bool) -> None:
        trainer, config = self._trainer, self._config
        self._monitor.flush()
        playable = policies_state(config, trainer.collector.envs.groups, trainer.policies)
        records = {
            "monitor_bytes": self._monitor.size,
            "progress_bytes": self._progress.size,
            "best": self._best,
        }
        training = {"trainer": trainer.state_dict(), "history": self._history.state_dict()}
        checkpoint = serialise(playable | training | {"records": records})
        policy_path, update = latest_policy_path(config), trainer.updates
        policy = serialise(playable) if policy_path else b""

        def write() -> None:
            self._monitor.sync()  # the checkpoint counts on these bytes
            self._progress.sync()
            self._checkpoints.write(update, checkpoint, keep=config.keep_checkpoints, best=best)
            if policy_path:
                try:
                    write_atomically(policy_path, policy)
                except RunError:  # only a copy, so no reason to stop
                    warn(f"Warning: cannot write {policy_path}. The run folder has the policy.")

        self.wait()
        self._saving = self._disk.submit(write)
