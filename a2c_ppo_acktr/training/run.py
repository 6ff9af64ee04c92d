"""``Run`` hands the training loop to the user, and ``train`` runs it to its end."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Self, SupportsFloat

from a2c_ppo_acktr.config.files import override, with_env
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.types import UpdateResult
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.runs.checkpoints import serialise
from a2c_ppo_acktr.runs.folder import RunFolder
from a2c_ppo_acktr.runs.manifest import read_manifest, record_own_loop
from a2c_ppo_acktr.runs.outputs import named_output
from a2c_ppo_acktr.runs.trackers import require_trackers
from a2c_ppo_acktr.training import data_parallel
from a2c_ppo_acktr.training.build import assemble
from a2c_ppo_acktr.training.callbacks import UserCallbacks
from a2c_ppo_acktr.training.checkpointer import playable_state
from a2c_ppo_acktr.training.loop import Loop
from a2c_ppo_acktr.training.metrics import checked_metrics, require_known_goals
from a2c_ppo_acktr.training.plugins import build_callbacks, showing_user_errors
from a2c_ppo_acktr.training.start import Opener, Session, open_run
from a2c_ppo_acktr.training.summary import Summary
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

    never_saved = True  # a callback may hold the run
    _has_own_loop = True

    def __init__(
        self, config: Config, env: EnvMaker | None = None, callbacks: Sequence[Any] = ()
    ) -> None:
        self.config = with_env(config, env)  # with automatic settings resolved, once it is open
        is_one = hasattr(callbacks, "on_update") or callable(callbacks)
        self._given = [callbacks] if is_one else list(callbacks or ())
        self._stack: ExitStack | None = None
        self._leader: data_parallel.Leader | None = None
        self._loop: Loop | None = None  # None where this process has nothing to train
        self._summary: Summary | None = None

    @property
    def envs(self) -> Envs:
        """The training environments: ``get_attr``, ``set_attr`` and ``call``."""
        if self._loop and not self._callbacks.are_running:
            record_own_loop(self._loop.opened.folder, self._loop.opened.manifest)
        return Envs(self._loop.trainer if self._loop else None)

    @property
    def policy(self) -> ActorCritic:
        """The network in training; among many agents, that of the first group."""
        return next(iter(self._require_open().trainer.policies.values()))

    @property
    def run_dir(self) -> Path:
        """The run's folder."""
        return self._summary.run_dir if self._summary else self._require_open().opened.folder.path

    @property
    def summary(self) -> Summary:
        """How the run ended."""
        if self._summary is None:
            raise UsageError("The run has a summary once it has ended, or its `with` block has.")
        return self._summary

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add numbers to this update's metrics: columns of ``progress.csv`` and of the trackers."""
        numbers = checked_metrics(metrics)
        if self._loop and self._summary:
            warn(f"The run has ended, so {', '.join(numbers)} cannot be logged.")
        elif not self._summary:
            self._require_open().metrics.update(numbers)

    def save_policy(self, path: str | os.PathLike[str]) -> None:
        """Write the present policy to a file, which ``load_policy`` and ``--init-from`` read.

        It replaces only a file that ``save_policy`` wrote. Under torchrun, only rank 0 writes.
        """
        if distributed.launched()[0] == 0:
            state = playable_state(self._require_open().trainer)
            output = named_output(path, "save_policy", (".pt", ".pth"), owner="save_policy")
            output.write(serialise(state))

    def stop(self) -> None:
        """Finish early, after this update."""
        if not self._summary:
            self._require_open().has_stopped = True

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
        update = self._advance()
        if update is None:
            raise StopIteration
        return update

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        assert self._stack is not None
        if error is None:
            with self._stack:
                if self._loop:
                    self._loop.is_leaving = True
                    self._advance()  # logs and saves the update that was yielded last
                if self._leader:
                    self._leader.leave(self._summary)
        else:
            self._fail(error)
            self._stack.__exit__(kind, error, traceback)

    def _advance(self) -> UpdateResult | None:
        """Run the loop up to its next update. Returns None when the run has ended."""
        if self._summary:
            return None
        loop = self._require_open()
        with self._failing():
            update = next(self._updates, None)
            if update is None:
                self._summary = loop.finish()
            return update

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
        self._callbacks = UserCallbacks(build_callbacks(config, self._given), config.seed, self)
        with showing_user_errors(config, self._callbacks.objects):
            opened = open_run(config, Session(stack, opener, self._callbacks, self._has_own_loop))
        if isinstance(opened, Summary):
            self._summary = opened
        else:
            self._loop = loop = Loop(opened, self._callbacks)
            self.config = loop.config
            stack.enter_context(loop.outputs)
            self._updates = stack.enter_context(closing(loop.updates()))
            with self._failing():
                loop.open_outputs()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            with showing_user_errors(self.config, self._callbacks.objects):
                yield
        except Exception as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        if self._loop and self._summary is None and isinstance(error, Exception | SystemExit):
            self._summary = self._loop.fail(error)

    def _require_open(self) -> Loop:
        if self._loop is None and self._summary:
            raise UsageError(
                "This run had finished already, or another rank leads it, so there is no network "
                "here. Use load_policy(run.run_dir)."
            )
        if self._loop is None:
            raise UsageError(
                "This run is not training. Open it first: with Run(config) as run: ..."
            )
        return self._loop


class PlainRun(Run):
    """A run whose loop has no code of the user's in it."""

    _has_own_loop = False


def train(config: Config, env: EnvMaker | None = None, callbacks: Sequence[Any] = ()) -> Summary:
    """Train, or with ``config.resume`` go on training. ``Run`` describes the other arguments.

    Raises ``UsageError`` before any work, and ``RunError`` for a run that fails. After SIGINT or
    SIGTERM it leaves a checkpoint, then raises ``KeyboardInterrupt`` or ``SystemExit``.
    """
    if not callbacks:
        require_known_goals(config)
    with PlainRun(config, env, callbacks) as run:
        if run._loop and run._loop.opened.manifest["driven_by_script"]:
            warn(
                "A script's own loop drove this run. What it has set in the environments holds, "
                "but only that loop, with resume=True, goes on changing them."
            )
        for _ in run:
            pass
    return run.summary


def train_until(config: Config, env_steps: int) -> Summary:
    """Train up to ``env_steps``, and stop as if interrupted. Schedules follow the whole budget."""
    with PlainRun(config) as run:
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
