"""The training loop, and the outputs that it writes."""

from collections.abc import Generator
from contextlib import ExitStack, closing, suppress

from a2c_ppo_acktr.config.fields import resolved
from a2c_ppo_acktr.core.errors import RunError, warn
from a2c_ppo_acktr.core.types import State, UpdateResult
from a2c_ppo_acktr.envs.parts import describe_parts
from a2c_ppo_acktr.runs.display import Display
from a2c_ppo_acktr.runs.files import write_json
from a2c_ppo_acktr.runs.history import History
from a2c_ppo_acktr.runs.manifest import record_repeatability
from a2c_ppo_acktr.state.digests import OUR_CODE
from a2c_ppo_acktr.state.user_code import CODE
from a2c_ppo_acktr.training.callbacks import Goals, TimeLimitHint, UserCallbacks, evaluation_metrics
from a2c_ppo_acktr.training.checkpointer import Checkpointer
from a2c_ppo_acktr.training.exactness import Exactness
from a2c_ppo_acktr.training.logger import Logger
from a2c_ppo_acktr.training.plugins import code_fingerprints, without_state
from a2c_ppo_acktr.training.rollback import Rollback
from a2c_ppo_acktr.training.start import Opened
from a2c_ppo_acktr.training.summary import Summary, conclude


class Loop:
    """Trains a run that has been opened. ``updates`` is the loop itself."""

    def __init__(self, opened: Opened, callbacks: UserCallbacks) -> None:
        self.opened, self.callbacks = opened, callbacks
        self.trainer, self.config = opened.trainer, opened.trainer.config
        self.history, self.outputs = History(), ExitStack()
        self.metrics: dict[str, float] = {}  # where ``run.log`` writes
        self.has_stopped = opened.has_stopped  # for good, by ``run.stop`` or ``--stop-at``
        # The engine must look for changes whenever the user's code can run between its replays.
        runs_between = opened.has_own_loop or callbacks.objects or self.config.reward_transform
        for learner in self.trainer.learners.values():
            learner.engine.user_code_runs_between = bool(
                runs_between or learner.algorithm.has_unrecorded_code()
            )
        self._updates_at_start = self.trainer.updates
        self._process = (opened.manifest["resumes"] or [opened.manifest])[-1]  # in run.json
        self._has_saved = False
        # How often the user's own loop has changed the environments. A resume needs that loop.
        self._steered_updates = opened.saved["steered_updates"] if opened.saved else 0
        self.is_leaving = False  # the user has left the ``with`` block; the run can be resumed

    def updates(self) -> Generator[UpdateResult, None, None]:
        """Collect, learn, evaluate, call back, yield, log and save, until the run ends."""
        trainer, evaluator = self.trainer, self.opened.evaluator
        rollback, is_ending = Rollback(trainer.policies.values()), self._must_end()
        while not is_ending:
            rollout = trainer.collect()
            with rollback:  # an update that fails leaves the weights as they were
                update = trainer.learn(rollout)
            self._exactness.observe(update)  # after a resume, compares it with the earlier result
            self._add_totals(update)

            if evaluator and self._is_evaluation_due(update):
                update.metrics.update(evaluation_metrics(evaluator))
            self.callbacks.on_update(update)
            env_changes = trainer.env_changes
            yield update  # the body of the user's own loop runs here
            self._steered_updates += trainer.env_changes != env_changes

            self.has_stopped |= self._goals.is_reached(update)
            is_ending = self._must_end()
            if evaluator and self.has_stopped and "eval_return" not in update.metrics:
                update.metrics.update(evaluation_metrics(evaluator))  # the last policy may be best

            self._logger.add(update)
            self._checkpointer.save_if_due(update, is_ending)
            if is_ending and self.opened.stop.signal is None:
                self._logger.write_row(update)  # after the checkpoint, so that a resume drops it
            self._display.show(update)

    def open_outputs(self) -> None:
        """Open the logs, the checkpoints and the display, which ``outputs`` closes."""
        config, trainer, opened, stack = self.config, self.trainer, self.opened, self.outputs
        folder, saved = opened.folder, opened.saved
        if saved:
            self.history.load_state_dict(saved["history"])
        record_repeatability(folder, opened.manifest, trainer.why_unrepeatable())
        self._exactness = stack.enter_context(
            closing(Exactness(folder, opened.manifest, opened.verdict, trainer))
        )
        self._logger = Logger(opened, self.history, stack)
        self._checkpointer = Checkpointer(opened, self._logger, self._state, stack)
        self._goals, self._time_limit_hint = Goals(config), TimeLimitHint(config)
        title = (
            f"{config.algo_name} on {config.num_processes} x {config.env_name}: {config.engine} "
            f"engine on {config.device}, {trainer.collector.envs.workers} worker(s), "
            f"into {folder.path}"
        )
        for group, spec in trainer.collector.envs.groups.items():
            owner = f"{group}'s " * config.multi_agent
            title += "".join(f"\n  {owner}{line}" for line in describe_parts(spec))
        self._display = stack.enter_context(
            closing(Display(title, config.total_steps, self.history, config.quiet))
        )

    def finish(self) -> Summary:
        """Close the outputs after the last update, and write ``summary.json``."""
        trainer, folder = self.trainer, self.opened.folder
        self._checkpointer.wait()
        self.history.stop_clock()
        self._logger.status = "finished" if self._is_finished() else "interrupted"
        self.outputs.close()
        self._forget_state_in_code()
        record_repeatability(folder, self.opened.manifest, trainer.why_unrepeatable())
        if self._is_finished():
            self._goals.warn_of_missing_metrics()
        elif self.opened.stop.signal is not None:
            warn(f"Stopped at {trainer.env_steps:,} steps. To go on: a2c-ppo resume {folder.path}")
        return conclude(trainer, folder, self.history, self._logger.status)

    def fail(self, error: BaseException) -> Summary | None:
        """Save the last whole update's policy and record the error, as far as the disk allows."""
        with suppress(RunError):
            self.outputs.close()
        if self.trainer.updates > self._updates_at_start:
            with suppress(RuntimeError):  # also torch's, since the device may be what failed
                self._checkpointer.save_last_policy()
        with suppress(RunError):
            return conclude(self.trainer, self.opened.folder, self.history, "failed", str(error))
        return None

    def _is_finished(self) -> bool:
        return self.has_stopped or self.trainer.env_steps >= self.config.total_steps

    def _must_end(self) -> bool:
        return self._is_finished() or self.is_leaving or self.opened.stop.signal is not None

    def _is_evaluation_due(self, update: UpdateResult) -> bool:
        return update.update % resolved(self.config.eval_interval) == 0 or update.is_last

    def _add_totals(self, update: UpdateResult) -> None:
        """Add the run's totals to the update's metrics, and point ``run.log`` at those."""
        self.history.add(update)
        logged_at_start = {} if self.history.warmed_up else self.metrics
        update.metrics.update(self.history.row(), **logged_at_start)
        update.metrics.update(update=update.update, env_steps=update.env_steps)
        self.metrics = update.metrics
        self._time_limit_hint.check(update)

    def _forget_state_in_code(self) -> None:
        """Drop from the fingerprint in ``run.json`` the globals that training itself changes."""
        code = self._process["code"]
        if any(not name.startswith((CODE, OUR_CODE)) for name in code):
            now = code_fingerprints(self.config, self.callbacks.objects)
            self._process["code"] = without_state(code, now)
            if self._process["code"] != code:
                write_json(self.opened.folder.manifest, self.opened.manifest)

    def _state(self) -> State:
        """Return what a checkpoint holds beside the trainer's state and the logs'."""
        if not self._has_saved:
            self._has_saved = True
            self._forget_state_in_code()
        return {
            "history": self.history.state_dict(),
            "callbacks": self.callbacks.state_dict(),
            "code": self._process["code"],
            "has_own_loop": self.opened.has_own_loop,
            "steered_updates": self._steered_updates,
            "stopped": self.has_stopped,
        }
