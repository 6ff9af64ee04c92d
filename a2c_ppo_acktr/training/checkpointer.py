"""Writes the checkpoints, and chooses the best one."""

import math
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from a2c_ppo_acktr.algo.rewards import ReturnScaling
from a2c_ppo_acktr.config.goals import Goal, goals
from a2c_ppo_acktr.core.errors import RunError, UsageError, warn
from a2c_ppo_acktr.core.types import State, UpdateResult
from a2c_ppo_acktr.runs.checkpoints import BEST, LAST, Checkpoints, serialise
from a2c_ppo_acktr.runs.files import write_atomically
from a2c_ppo_acktr.runs.folder import latest_policy_path
from a2c_ppo_acktr.runs.outputs import write_to_first_free
from a2c_ppo_acktr.runs.policies import policies_state
from a2c_ppo_acktr.runs.secrets import concealed
from a2c_ppo_acktr.runs.trust import recorded_calls, sign, state_digests
from a2c_ppo_acktr.training.logger import Logger
from a2c_ppo_acktr.training.start import Opened
from a2c_ppo_acktr.training.trainer import Trainer

_STORED_AS = {"eval_return": "evaluation", "mean_return": "training"}


def playable_state(trainer: Trainer) -> State:
    """Return what a policy file holds."""
    scales = {
        group: {name: value.cpu() for name, value in transform.moments.state_dict().items()}
        for learner in trainer.learners.values()
        for transform in learner.rewards
        if isinstance(transform, ReturnScaling)
        for group in learner.groups
    }
    return policies_state(trainer.config, trainer.collector.envs.groups, trainer.policies, scales)


class Checkpointer:
    """Saves a run in the background. ``more`` returns what is saved beside the trainer."""

    def __init__(
        self, opened: Opened, logger: Logger, more: Callable[[], State], stack: ExitStack
    ) -> None:
        self._trainer, self._folder, self._manifest = opened.trainer, opened.folder, opened.manifest
        self._logger, self._more = logger, more
        config = self._config = opened.trainer.config
        saved = opened.saved["records"] if opened.saved else {"best": {}, "metrics": []}
        # The first that has had a value decides, since they are not comparable.
        chosen = goals(config).get("best_by")
        self._goals = [chosen] if chosen else [Goal("eval_return")] * bool(config.eval_interval)
        self._goals.append(Goal("mean_return"))
        self._best: dict[str, float] = dict(saved["best"])
        self._previous: list[str] = saved["metrics"]  # of the last update
        self._checkpoints = Checkpoints(self._folder.checkpoints)
        self._policy_path: Path | None = None  # under --save-dir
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

    def save_last_policy(self) -> None:
        """Save the policy alone: after a failure, the environments are past its update."""
        policy, path = serialise(playable_state(self._trainer)), self._folder.checkpoints / LAST
        self._folder.make_way(f"checkpoints/{LAST}")
        write_atomically(path, policy)
        self._copy_to_save_dir(policy)
        warn(f"The policy of update {self._trainer.updates:,} is saved as {path}.")

    def _save(self, best: bool) -> None:
        trainer, config, playable = self._trainer, self._config, playable_state(self._trainer)
        records = self._logger.state_dict() | {"best": self._best, "metrics": self._previous}
        training = {"trainer": trainer.state_dict(), "records": records} | self._more()
        training = concealed(training, config)
        training["signatures"] = playable["signatures"] + sign(recorded_calls(playable | training))
        training["signatures"] += sign(state_digests(training))
        checkpoint, update = serialise(playable | training), trainer.updates
        policy = serialise(playable) if config.save_dir else b""
        keep, finals = config.keep_checkpoints, self._manifest["final_updates"]

        def write() -> None:
            self._logger.sync()  # the checkpoint counts on what it has written
            self._folder.make_way(f"checkpoints/{BEST}", f"checkpoints/{LAST}")
            self._checkpoints.write(update, checkpoint, keep=keep, best=best, finals=finals)
            (self._folder.checkpoints / LAST).unlink(missing_ok=True)
            self._copy_to_save_dir(policy)

        self.wait()
        self._saving = self._disk.submit(write)

    def _copy_to_save_dir(self, policy: bytes) -> None:
        if (path := latest_policy_path(self._config)) is None:
            return
        # A copy of the run folder is another run, though it has the same id.
        owner = f"run {self._manifest['id']} {zlib.crc32(bytes(self._folder.path.resolve()))}"
        try:
            written = write_to_first_free(path, owner, policy)
        except (RunError, UsageError, OSError):  # only a copy, so no reason to stop
            warn(f"Cannot write {path}. The run folder has the policy.")
            return
        if written not in (path, self._policy_path):
            warn(f"{path} is not this run's, so it stays. This run's policy goes to {written}.")
        self._policy_path = written
