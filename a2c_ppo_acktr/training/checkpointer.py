"""Writes the checkpoints, and chooses the best one."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

from a2c_ppo_acktr.config.goals import Goal, goals
from a2c_ppo_acktr.core.errors import RunError, warn
from a2c_ppo_acktr.core.types import State, UpdateResult
from a2c_ppo_acktr.runs.checkpoints import Checkpoints, serialise
from a2c_ppo_acktr.runs.files import write_atomically
from a2c_ppo_acktr.runs.folder import RunFolder, latest_policy_path
from a2c_ppo_acktr.runs.policies import policies_state
from a2c_ppo_acktr.training.logger import Logger
from a2c_ppo_acktr.training.trainer import Trainer

_STORED_AS = {"eval_return": "evaluation", "mean_return": "training"}


class Checkpointer:
    """``more`` gives what is saved beside the trainer. ``stack`` closes what it opens."""

    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        logger: Logger,
        more: Callable[[], State],
        saved: State | None,
        stack: ExitStack,
    ) -> None:
        self._trainer, self._logger, self._more = trainer, logger, more
        config = self._config = trainer.config
        # The first that has had a value decides, since they are not comparable.
        chosen = goals(config).get("best_by")
        self._goals = [chosen] if chosen else [Goal("eval_return")] * bool(config.eval_interval)
        self._goals.append(Goal("mean_return"))
        self._best: dict[str, float] = dict(saved["best"]) if saved else {}
        self._previous: list[str] = saved.get("metrics", []) if saved else []  # of the last update
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._disk = stack.enter_context(ThreadPoolExecutor(1))  # training does not wait for syncs
        self._saving: Future[None] | None = None

    def save_if_due(self, update: UpdateResult, is_ending: bool) -> None:
        """Save every ``save_interval`` updates, at the end, and when the policy is the best yet."""
        due = update.update % self._config.save_interval == 0 or update.is_last or is_ending
        best, self._previous = self._is_best(update.metrics, due), list(update.metrics)
        if due or best:
            self._save(best)
        elif self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Return once the latest checkpoint is on disk, or raise why it is not."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _is_best(self, metrics: dict[str, float], due: bool) -> bool:
        """Return whether this is the best policy so far, and if so note its score.

        ``eval_return`` is compared after each evaluation. A training metric is compared only when
        a checkpoint is due.
        """
        for goal in self._goals:
            key = _STORED_AS.get(goal.metric, goal.metric) + ":min" * (goal.sign < 0)
            is_rare = goal is not self._goals[-1] and goal.metric not in self._previous
            if (due or is_rare or goal.is_evaluated) and goal.metric in metrics:
                score = goal.sign * metrics[goal.metric]
                if is_best := score >= self._best.get(key, -math.inf):
                    self._best[key] = score
                return is_best
            if key in self._best:
                return False
        return due and not self._best

    def _save(self, best: bool) -> None:
        trainer, config = self._trainer, self._config
        playable = policies_state(config, trainer.collector.envs.groups, trainer.policies)
        records = self._logger.state_dict() | {"best": self._best, "metrics": self._previous}
        training = {"trainer": trainer.state_dict(), "records": records} | self._more()
        checkpoint = serialise(playable | training)
        policy_path, update = latest_policy_path(config), trainer.updates
        policy = serialise(playable) if policy_path else b""

        def write() -> None:
            self._logger.sync()  # the checkpoint counts on what it has written
            self._checkpoints.write(update, checkpoint, keep=config.keep_checkpoints, best=best)
            if policy_path:
                try:
                    write_atomically(policy_path, policy)
                except RunError:  # only a copy, so no reason to stop
                    warn(f"Warning: cannot write {policy_path}. The run folder has the policy.")

        self.wait()
        self._saving = self._disk.submit(write)
