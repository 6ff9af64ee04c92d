"""A run from its settings to its summary: new, or from where it stopped."""

import dataclasses
import multiprocessing
import os
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from a2c_ppo_acktr.analysis.curve import draw_learning_curve
from a2c_ppo_acktr.config.files import override
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import RunError, UsageError, warn
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import EnvSource
from a2c_ppo_acktr.envs.spaces import require_same_spaces
from a2c_ppo_acktr.runs.changes import keep_machine_choices, review_changes
from a2c_ppo_acktr.runs.checkpoints import Checkpoints
from a2c_ppo_acktr.runs.display import Display
from a2c_ppo_acktr.runs.files import write_json, writing
from a2c_ppo_acktr.runs.folder import RunFolder, require_writable_folders
from a2c_ppo_acktr.runs.history import History
from a2c_ppo_acktr.runs.manifest import describe_process, new_manifest, read_manifest, stored_config
from a2c_ppo_acktr.runs.policies import saved_policy, weights_sha256
from a2c_ppo_acktr.runs.stopping import StopRequest
from a2c_ppo_acktr.runs.trackers import require_tensorboard
from a2c_ppo_acktr.training import data_parallel
from a2c_ppo_acktr.training.build import assemble, build_learner
from a2c_ppo_acktr.training.callbacks import Recorder
from a2c_ppo_acktr.training.evaluation import Evaluator
from a2c_ppo_acktr.training.plan import RunPlan, plan
from a2c_ppo_acktr.training.trainer import Trainer

Status = Literal["finished", "interrupted", "failed"]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The run folder, and what its ``summary.json`` holds."""

    run_dir: Path
    status: Status
    env_steps: int
    steps_per_second: float
    mean_return: float | None
    weights_sha256: str | None
    engine: str
    device: str
    error: str | None = None


class _Session(NamedTuple):
    """This process's stretch of a run."""

    stack: ExitStack  # closes all that it opens
    assemble: data_parallel.Opener
    until: int  # steps


def train(config: Config) -> Summary:
    """Train, or with ``config.resume`` go on training.

    Raises ``UsageError`` before any work, and ``RunError`` for a run that fails. After SIGINT or
    SIGTERM it leaves a checkpoint, then raises ``KeyboardInterrupt`` or ``SystemExit``.
    """
    return train_until(config, config.total_steps)


def train_until(config: Config, env_steps: int) -> Summary:
    """Stop there, as if interrupted. Schedules still follow the whole budget."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise SystemExit("train() was called while a worker was importing the main script.")
    if distributed.launched()[1] == 1:
        with ExitStack() as stack:
            return _run_rank_zero(config, _Session(stack, assemble, env_steps))
    with data_parallel.job(config), ExitStack() as stack:
        return data_parallel.lead_or_follow(
            lambda opener: _run_rank_zero(config, _Session(stack, opener, env_steps))
        )


def resume(run: str | os.PathLike[str], **settings: Any) -> Summary:
    """Go on with a run from its last checkpoint. A larger ``num_env_steps`` extends it."""
    _, stored = read_manifest(RunFolder(run))
    if settings.keys() & {"log_dir", "overwrite"}:
        raise UsageError("A run is resumed where it lies. Leave out --log-dir and --overwrite.")
    fixed = {"log_dir": os.fspath(run), "resume": True, "overwrite": False}
    return train(override(stored, settings | fixed))


def check(config: Config) -> Config:
    """Refuse what ``train`` would, without stepping or writing. Returns the resolved settings."""
    if config.tensorboard:
        require_tensorboard()
    planned = plan(config)
    for team in planned.mapping.teams.values():
        build_learner(planned.config, team.spec, torch.device(planned.config.device))
    return planned.config


def _run_rank_zero(config: Config, session: _Session) -> Summary:
    require_writable_folders(config)
    if config.tensorboard:
        require_tensorboard()
    folder = RunFolder(config.log_dir) if config.log_dir else None
    is_locked = folder is not None and folder.path.exists()
    if folder and is_locked:
        session.stack.enter_context(folder.locked())
        if config.resume and folder.manifest.exists():
            return _resume(config, folder, session)
        if not config.overwrite:
            folder.require_no_run()
    return _start(config, folder, is_locked, session)


def _start(
    requested: Config, folder: RunFolder | None, is_locked: bool, session: _Session
) -> Summary:
    trainer, evaluator = _open(plan(requested), session)
    config = trainer.config
    trainer.start()
    stop = session.stack.enter_context(StopRequest())
    # Only now, so that a run that cannot start leaves no folder and replaces no run.
    folder = folder or RunFolder.create_new(config)
    if not is_locked:
        session.stack.enter_context(folder.locked())
    if config.overwrite:
        folder.remove_run()
    folder.require_no_run()
    trainer.config = dataclasses.replace(config, log_dir=str(folder.path))
    workers = trainer.collector.envs.workers
    write_json(folder.manifest, new_manifest(trainer.config, requested.env_name, workers))
    return _run(trainer, evaluator, folder, None, stop, session.until)


def _resume(requested: Config, folder: RunFolder, session: _Session) -> Summary:
    manifest, stored = read_manifest(folder)
    planned = plan(keep_machine_choices(requested, stored))
    config = planned.config
    saved = Checkpoints(folder.checkpoints).latest(set_aside=True)
    if saved and "trainer" not in saved:
        raise UsageError(
            f"{folder.path} holds an imported policy, which has no training to resume."
        )
    # The checkpoint's settings are those that were trained with; run.json may have been edited.
    changes, exact = review_changes(
        stored_config(saved, "The checkpoint") if saved else stored, config
    )
    done = saved["trainer"]["env_steps"] if saved else 0
    if done >= config.total_steps and (summary := _finished_summary(folder)):
        warn("This run has finished. To extend it, give a larger --num-env-steps.")
        return summary
    launched = distributed.world_size()
    if saved and (count := 1 + len(saved["trainer"].get("other_ranks", ()))) != launched:
        raise UsageError(
            f"This run has {count} rank(s), each with its own environments, and {launched} "
            f"were launched. Go on with {count}" + (", under torchrun." if count > 1 else ".")
        )
    trainer, evaluator = _open(planned, session)
    restarted = _restore(trainer, saved, planned.source) if saved else None
    if saved is None:
        warn("The run has no checkpoint yet, so it starts from its beginning.")
        trainer.start()
    stop = session.stack.enter_context(StopRequest())
    folder.summary.unlink(missing_ok=True)
    manifest["config"] = dataclasses.asdict(config)
    manifest["resumes"].append(
        {"env_steps": done, "exact": exact and not restarted, "changes": changes}
        | {"episodes_restarted": restarted}
        | describe_process(config, trainer.collector.envs.workers)
    )
    write_json(folder.manifest, manifest)
    return _run(trainer, evaluator, folder, saved, stop, session.until)


def _open(planned: RunPlan, session: _Session) -> tuple[Trainer, Evaluator | None]:
    config, trainer = planned.config, session.assemble(planned, session.stack)
    if not config.eval_interval:
        return trainer, None
    return trainer, session.stack.enter_context(closing(Evaluator(config, trainer.policies)))


def _restore(trainer: Trainer, saved: State, source: EnvSource) -> str | None:
    """Returns why the episodes had to be started again, if they had to."""
    for group, policy in trainer.policies.items():
        _, spec, weights = saved_policy(saved, "The checkpoint", group)
        require_same_spaces(spec, source.groups[group], source.name)
        policy.load_state_dict(weights)
    reason = trainer.load_state_dict(saved["trainer"])
    if reason:
        warn(
            f"The environments' state cannot be restored: {reason}. Their episodes start "
            "again, with new wrappers, so the result will differ from an unbroken run's."
        )
        trainer.restart_episodes()
    return reason


def _run(
    trainer: Trainer,
    evaluator: Evaluator | None,
    folder: RunFolder,
    saved: State | None,
    stop: StopRequest,
    until: int,
) -> Summary:
    config, history = trainer.config, History()
    if saved:
        history.load_state_dict(saved["history"])
    title = (
        f"{config.algo.upper()} on {config.num_processes} x {config.env_name}: {config.engine} "
        f"engine on {config.device}, {trainer.collector.envs.workers} worker(s), into {folder.path}"
    )
    try:
        with ExitStack() as stack:
            recorder = Recorder(
                trainer, folder, history, evaluator, saved and saved["records"], stack
            )
            display = stack.enter_context(closing(Display(title, config.total_steps, history)))
            for report in trainer.run():
                stopping = stop.signal is not None or report.env_steps >= until
                recorder.record(report, stopping)
                display.show(report.env_steps)
                if stopping:
                    break
            recorder.wait()
            history.stop_clock()
    except Exception as error:
        with suppress(RunError):  # the disk may be what failed
            _conclude(trainer, folder, history, "failed", str(error))
        raise
    if trainer.env_steps >= config.total_steps:
        return _conclude(trainer, folder, history, "finished")
    if stop.signal is not None:
        warn(f"Stopped at {trainer.env_steps:,} steps. To go on: a2c-ppo resume {folder.path}")
    return _conclude(trainer, folder, history, "interrupted")


def _conclude(
    trainer: Trainer, folder: RunFolder, history: History, status: Status, error: str | None = None
) -> Summary:
    config = trainer.config
    facts: dict[str, Any] = {
        "status": status,
        "env_steps": trainer.env_steps,
        "steps_per_second": history.steps_per_second,
        "mean_return": history.mean_return,
        "weights_sha256": None if status == "failed" else weights_sha256(trainer.policies),
        "engine": config.engine,
        "device": config.device,
        "error": error,
    }
    if status != "failed":
        with writing(folder.curve):
            title = f"{config.algo.upper()} on {config.env_name}"
            draw_learning_curve(folder.monitor, folder.curve, title)
    write_json(folder.summary, facts)
    return Summary(run_dir=folder.path, **facts)


def _finished_summary(folder: RunFolder) -> Summary | None:
    with suppress(UsageError, TypeError):  # a lost or mangled one is simply written again
        summary = Summary(run_dir=folder.path, **read_json(folder.summary))
        if summary.status == "finished":
            return summary
    return None
