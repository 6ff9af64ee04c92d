"""``Run``: the training loop, in the user's hands. ``train`` is that loop with nothing in it."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, SupportsFloat

from a2c_ppo_acktr.config.files import override, with_env
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import RunError, UsageError, warn
from a2c_ppo_acktr.core.types import State, UpdateResult
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.runs.display import Display
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.history import History
from a2c_ppo_acktr.runs.manifest import read_manifest, record_own_loop, record_repeatability
from a2c_ppo_acktr.runs.trackers import require_trackers
from a2c_ppo_acktr.training import data_parallel
from a2c_ppo_acktr.training.build import assemble
from a2c_ppo_acktr.training.callbacks import Evaluation, Goals, TimeLimitHint, UserCallbacks
from a2c_ppo_acktr.training.checkpointer import Checkpointer
from a2c_ppo_acktr.training.logger import Logger
from a2c_ppo_acktr.training.metrics import checked_metrics, require_known_goals
from a2c_ppo_acktr.training.plugins import build_callbacks, showing_user_errors
from a2c_ppo_acktr.training.start import Opened, Opener, Session, open_run
from a2c_ppo_acktr.training.summary import Summary, conclude
from a2c_ppo_acktr.training.trainer import Envs

EnvMaker = Callable[..., Any]


class Run:
    """A training run that yields after each update, when nothing is in flight::

        with Run(config) as run:
            for update in run:
                ...

    ``env`` is a class or any callable that builds one environment, in place of ``env_name``.
    A callback has ``on_update(run, update)``, and may have ``state_dict`` and ``load_state_dict``.
    Leaving the loop early saves a checkpoint, from which the run resumes as if unbroken.
    """

    def __init__(
        self, config: Config, env: EnvMaker | None = None, callbacks: Sequence[Any] = ()
    ) -> None:
        self.config = with_env(config, env)  # with automatic settings resolved, once it is open
        is_one = hasattr(callbacks, "on_update") or callable(callbacks)
        self._given = [callbacks] if is_one else list(callbacks or ())
        self._stack: ExitStack | None = None
        self._leader: data_parallel.Leader | None = None
        self._opened: Opened | None = None
        self._summary: Summary | None = None
        self._update: UpdateResult | None = None  # that has not been logged and saved yet
        self._logged: dict[str, float] = {}  # before the first update
        self._has_stopped = self._is_calling_back = False

    @property
    def envs(self) -> Envs:
        """The training environments: ``get_attr``, ``set_attr`` and ``call``."""
        if self._opened and not self._is_calling_back:
            record_own_loop(self._opened.folder, self._opened.manifest)
        return Envs(self._opened.trainer if self._opened else None)

    @property
    def policy(self) -> ActorCritic:
        """The network in training; among many agents, that of the first group."""
        return next(iter(self._require_open().trainer.policies.values()))

    @property
    def run_dir(self) -> Path:
        return self._summary.run_dir if self._summary else self._require_open().folder.path

    @property
    def summary(self) -> Summary:
        if self._summary is None:
            raise UsageError("The run has a summary once it has ended, or its `with` block has.")
        return self._summary

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add numbers to this update's metrics: columns of ``progress.csv`` and of the trackers."""
        if self._summary and self._opened:
            warn(f"The run has ended, so {', '.join(map(str, metrics))} cannot be logged.")
        (self._update.metrics if self._update else self._logged).update(checked_metrics(metrics))

    def stop(self) -> None:
        """Finish early, after this update."""
        self._has_stopped = True

    def __enter__(self) -> Self:
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            raise SystemExit("A run was started while a worker was importing the main script.")
        if self._stack is not None:
            raise UsageError("A Run is opened once. Make another, with resume=True, to go on.")
        with ExitStack() as stack:
            self._open(stack)
            self._stack = stack.pop_all()
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> UpdateResult:
        if self._summary:
            raise StopIteration
        trainer = self._require_open().trainer
        with self._failing():
            is_over = trainer.env_steps >= self.config.total_steps
            if self._finish_update(is_over):
                self._conclude()
            else:
                self._update = update = trainer.update()
                self._history.add(update)
                update.metrics.update(self._history.row(), **self._logged)
                update.metrics.update(update=update.update, env_steps=update.env_steps)
                self._logged.clear()
                self._is_calling_back = True
                for callback in self._before_the_user:
                    callback.on_update(self, update)
                self._is_calling_back = False
                return update
        raise StopIteration

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        assert self._stack is not None
        if error is None:
            with self._stack:
                if self._summary is None:
                    with self._failing():
                        self._finish_update(is_ending=True)
                        self._conclude()
                if self._leader:
                    self._leader.leave(self._summary)
        else:
            self._fail(error)
            self._stack.__exit__(kind, error, traceback)

    def _open(self, stack: ExitStack) -> None:
        config = self.config
        opener: Opener = assemble
        if distributed.launched()[1] > 1:
            stack.enter_context(data_parallel.job(config))
            if distributed.rank():
                self._summary = data_parallel.follow()
                return
            self._leader = stack.enter_context(data_parallel.Leader())
            opener = self._leader.assemble
        require_trackers(config.trackers)
        self._callbacks = UserCallbacks(build_callbacks(config, self._given), config.seed)
        with showing_user_errors(config, self._callbacks.objects):
            opened = open_run(config, Session(stack, opener, self._callbacks))
        if isinstance(opened, Summary):
            self._summary = opened
        else:
            self._opened, self.config = opened, opened.trainer.config
            self._has_stopped, self._history = opened.has_stopped, History()
            self._outputs = stack.enter_context(ExitStack())
            with self._failing():
                self._open_outputs(opened)

    def _open_outputs(self, opened: Opened) -> None:
        config, trainer, folder, saved = self.config, opened.trainer, opened.folder, opened.saved
        if saved:
            self._history.load_state_dict(saved["history"])
        records, stack = saved and saved["records"], self._outputs
        record_repeatability(folder, opened.manifest, trainer.why_unrepeatable())
        self._logger = Logger(opened, self._history, stack)
        self._checkpointer = Checkpointer(
            trainer, folder, self._logger, self._state, records, stack
        )
        self._goals, self._evaluation = Goals(config), None
        if opened.evaluator and config.eval_interval:
            self._evaluation = Evaluation(opened.evaluator, config.eval_interval)
        users = self._callbacks if self._callbacks.objects else None
        in_order = (TimeLimitHint(config), self._evaluation, users)
        self._before_the_user: list[Any] = [each for each in in_order if each]
        title = (
            f"{config.algo_name} on {config.num_processes} x {config.env_name}: {config.engine} "
            f"engine on {config.device}, {trainer.collector.envs.workers} worker(s), "
            f"into {folder.path}"
        )
        self._display = stack.enter_context(
            closing(Display(title, config.total_steps, self._history, config.quiet))
        )

    def _finish_update(self, is_ending: bool) -> bool:
        """Log and save, now that the user has had their turn. Returns whether the run ends."""
        update, opened = self._update, self._require_open()
        if update:
            self._goals.on_update(self, update)
        is_ending = is_ending or self._has_stopped or opened.stop.signal is not None
        if update:
            if self._has_stopped and self._evaluation and "eval_return" not in update.metrics:
                self._evaluation.evaluate(update)  # the final policy competes for best
            self._logger.on_update(self, update)
            self._checkpointer.on_update(self, update, is_ending)
            if is_ending and opened.stop.signal is None:
                self._logger.write_row(update)  # after the checkpoint, so a resume drops it
            self._display.show(update)
        self._update = None
        return is_ending

    def _state(self) -> State:
        manifest = self._require_open().manifest
        return {
            "history": self._history.state_dict(),
            "callbacks": self._callbacks.state_dict(),
            "code": (manifest["resumes"] or [manifest])[-1]["code"],
            "stopped": self._has_stopped,
        }

    def _conclude(self) -> None:
        trainer, _, folder, stop, manifest, *_ = self._require_open()
        self._checkpointer.wait()
        self._history.stop_clock()
        is_finished = self._has_stopped or trainer.env_steps >= self.config.total_steps
        self._logger.status = "finished" if is_finished else "interrupted"
        self._outputs.close()
        record_repeatability(folder, manifest, trainer.why_unrepeatable())
        if is_finished:
            self._goals.name_the_absent()
        elif stop.signal is not None:
            warn(f"Stopped at {trainer.env_steps:,} steps. To go on: a2c-ppo resume {folder.path}")
        self._summary = conclude(trainer, folder, self._history, self._logger.status)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            with showing_user_errors(self.config, self._callbacks.objects):
                yield
        except Exception as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        if self._opened and self._summary is None and isinstance(error, Exception):
            with suppress(RunError):  # the disk may be what failed
                self._outputs.close()
            with suppress(RunError):
                trainer, _, folder, *_ = self._opened
                self._summary = conclude(trainer, folder, self._history, "failed", str(error))

    def _require_open(self) -> Opened:
        if self._opened is None and self._summary:
            raise UsageError(
                "This run had finished already, or another rank leads it, so there is no network "
                "here. Use load_policy(run.run_dir)."
            )
        if self._opened is None:
            raise UsageError(
                "This run is not training. Open it first: with Run(config) as run: ..."
            )
        return self._opened


def train(config: Config, env: EnvMaker | None = None, callbacks: Sequence[Any] = ()) -> Summary:
    """Train, or with ``config.resume`` go on training. ``Run`` describes the other arguments.

    Raises ``UsageError`` before any work, and ``RunError`` for a run that fails. After SIGINT or
    SIGTERM it leaves a checkpoint, then raises ``KeyboardInterrupt`` or ``SystemExit``.
    """
    if not callbacks:
        require_known_goals(config)
    with Run(config, env, callbacks) as run:
        if run._opened and run._opened.manifest.get("driven_by_script"):
            warn(
                "A script's own loop drove this run. What it has set in the environments holds, "
                "but only that loop, with resume=True, goes on changing them."
            )
        for _ in run:
            pass
    return run.summary


def train_until(config: Config, env_steps: int) -> Summary:
    """Stop there, as if interrupted. Schedules still follow the whole budget."""
    with Run(config) as run:
        for update in run:
            if update.env_steps >= env_steps:
                break
    return run.summary


def resume(
    run: str | os.PathLike[str],
    *,
    env: EnvMaker | None = None,
    callbacks: Sequence[Any] = (),
    **settings: Any,
) -> Summary:
    """Go on with a run from its last checkpoint. A larger ``num_env_steps`` extends it."""
    _, stored = read_manifest(RunFolder(run))
    if settings.keys() & {"log_dir", "overwrite"}:
        raise UsageError("A run is resumed where it lies. Leave out --log-dir and --overwrite.")
    fixed = {"log_dir": os.fspath(run), "resume": True, "overwrite": False}
    return train(override(stored, settings | fixed), env, callbacks)
