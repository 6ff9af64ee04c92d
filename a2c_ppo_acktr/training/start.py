"""Opens a run in its folder: new, or from where it stopped."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.config.schema import Config, stored_settings
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.plugins import is_local, load_reference
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.envs.base import EnvSource
from a2c_ppo_acktr.envs.spaces import require_same_spaces
from a2c_ppo_acktr.runs.changes import (
    CHANGE_METRICS,
    announce_changes,
    keep_machine_choices,
    list_changes,
    measure_of_best,
)
from a2c_ppo_acktr.runs.checkpoints import LAST, Checkpoints
from a2c_ppo_acktr.runs.files import set_aside, write_json
from a2c_ppo_acktr.runs.folder import RunFolder, require_writable_folders
from a2c_ppo_acktr.runs.manifest import (
    describe_process,
    machine_changes,
    new_manifest,
    read_manifest,
    stored_config,
)
from a2c_ppo_acktr.runs.policies import checkpoint_sha256, saved_policy
from a2c_ppo_acktr.runs.secrets import revealed, store_secrets
from a2c_ppo_acktr.runs.stopping import StopRequest
from a2c_ppo_acktr.runs.trust import require_own_calls, settle_state_claims, signatures
from a2c_ppo_acktr.state.digests import OUR_CODE
from a2c_ppo_acktr.state.user_code import UserCode
from a2c_ppo_acktr.training.callbacks import UserCallbacks
from a2c_ppo_acktr.training.evaluation import Evaluator
from a2c_ppo_acktr.training.exactness import Verdict
from a2c_ppo_acktr.training.plan import RunPlan, plan
from a2c_ppo_acktr.training.plugins import code_fingerprints, edits, warn_if_local, without_state
from a2c_ppo_acktr.training.summary import Summary, read_summary
from a2c_ppo_acktr.training.trainer import Trainer
from a2c_ppo_acktr.training.transfer import read_source, require_source_kept, with_network_of

Opener = Callable[[RunPlan, ExitStack], Trainer]


class Session(NamedTuple):
    """What the calling program supplies to a run: its callbacks, its loop and its cleanup."""

    stack: ExitStack  # closes all that it opens
    assemble: Opener
    callbacks: UserCallbacks
    has_own_loop: bool  # the user's code runs between its updates


class Opened(NamedTuple):
    """A run that is ready for its next update."""

    trainer: Trainer
    evaluator: Evaluator | None
    folder: RunFolder
    stop: StopRequest
    manifest: dict[str, Any]
    has_own_loop: bool
    verdict: Verdict | None = None  # on how exact the resume is
    saved: State | None = None  # the checkpoint that it goes on from
    has_stopped: bool = False  # ``run.stop`` or ``--stop-at`` ended it at that checkpoint


def open_run(config: Config, session: Session) -> Opened | Summary:
    """Start the run or resume it. For one that has finished already, return its summary."""
    require_writable_folders(config)
    folder = RunFolder(config.log_dir) if config.log_dir else None
    is_locked = folder is not None and folder.path.exists()
    if folder and is_locked:
        session.stack.enter_context(folder.locked())
        if config.resume and folder.manifest.exists():
            return _resume(config, folder, session)
        if config.overwrite:
            require_source_kept(config, folder.require_replaceable())
        else:
            folder.require_no_run()
    return _start(config, folder, is_locked, session)


def _start(
    requested: Config, folder: RunFolder | None, is_locked: bool, session: Session
) -> Opened:
    unbuilt = code_fingerprints(requested, session.callbacks.objects)
    planned = plan(requested)
    warn_if_local(planned.config)
    trainer, evaluator = _assemble(planned, session)
    config = trainer.config
    trainer.start()
    stop = session.stack.enter_context(StopRequest())
    # Only now, so that a run that cannot start leaves no folder and replaces no run.
    folder = folder or RunFolder.create_new(config)
    if not is_locked:
        session.stack.enter_context(folder.locked())
    inherited = _id_to_inherit(config, folder)
    if config.overwrite:
        folder.remove_run()
    folder.require_no_run()
    trainer.config = dataclasses.replace(config, log_dir=str(folder.path))
    manifest = new_manifest(trainer.config, str(requested.env_name), trainer.collector.envs.workers)
    manifest |= (
        {"unused_settings": sorted(planned.unused)}
        | _own_code(config, session, unbuilt)
        | inherited
    )
    if is_local(config.env_name):  # one closure may build many tasks, so say which this is
        env_code = UserCode([load_reference(config.env_name, "--env-name")]).fingerprints()
        manifest |= {"env_id": planned.source.name, "env_code": env_code}
    if config.init_from:
        manifest["init_from_sha256"] = checkpoint_sha256(read_source(config))
    write_json(folder.manifest, manifest)
    store_secrets(folder, config)
    return Opened(trainer, evaluator, folder, stop, manifest, session.has_own_loop)


def _id_to_inherit(config: Config, folder: RunFolder) -> dict[str, str]:
    """Return the id of the run that ``--overwrite`` replaces, which owns a file in ``--save-dir``.

    A run that reads other policies gets a new id, since that file may be one of them.
    """
    if config.overwrite and not (config.init_from or config.group_policy):
        with suppress(UsageError):
            return {"id": read_manifest(folder)[0]["id"]}
    return {}


def _resume(requested: Config, folder: RunFolder, session: Session) -> Opened | Summary:
    manifest, stored = read_manifest(folder)
    if requested.init_from:
        requested = with_network_of(requested, stored)
    unbuilt = code_fingerprints(requested, session.callbacks.objects)
    planned = plan(keep_machine_choices(requested, stored), is_new=False)
    config, summary = planned.config, read_summary(folder)
    saved = Checkpoints(folder.checkpoints).latest(set_aside=True)
    if saved and "trainer" not in saved:
        raise UsageError(
            f"{folder.path} holds an imported policy, which has no training to resume."
        )
    # The checkpoint's settings are those that were trained with; run.json may have been edited.
    trained = stored_config(saved, "The checkpoint") if saved else stored
    changes = list_changes(trained, config)
    latest = (manifest["resumes"] or [manifest])[-1]
    ends_alike = not changes.keys() & {"stop_at", "num_env_steps", "callback_kwargs"}
    ends_alike &= latest["callbacks"] == session.callbacks.names
    is_finished = summary is not None and summary.status == "finished"
    if summary and is_finished and (summary.env_steps >= config.total_steps or ends_alike):
        warn("This run has finished. To extend it, give a larger --num-env-steps.")
        return summary
    folder.require_resumable()
    _require_checkpoint(saved, summary, folder)
    if saved and not config.trust:
        require_own_calls(saved, folder.path)
    if saved:
        settle_state_claims(saved, config.trust)
    saved = saved and revealed(saved, config)
    if not config.drop_callbacks:
        _require_script(latest["callbacks"][len(stored.callback) :], saved, session)
    elif saved and not session.has_own_loop:
        saved["steered_updates"] = 0
    trainer, evaluator = _assemble(planned, session)
    config, changes = trainer.config, list_changes(trained, trainer.config)
    learners = saved["trainer"]["learners"].values() if saved else ()
    is_portable = bool(saved) and all(each["engine"]["is_portable"] for each in learners)
    verdict, restarted = Verdict(announce_changes(trained, config, changes, is_portable)), None
    code = _own_code(config, session, unbuilt)
    process = describe_process(config, trainer.collector.envs.workers)
    if saved:
        restarted = _restore(trainer, saved, planned.source)
        verdict.differences += [f"the episodes started again: {restarted}"] * bool(restarted)
        verdict.doubts += session.callbacks.load_state_dict(saved["callbacks"])
        verdict.doubts += edits(saved["code"], code["code"]) + trainer.why_inexact()
        verdict.rounding += machine_changes(manifest, trainer.env_steps, process, is_portable)
        # Our arithmetic may be the same here, but only an update can show that the task's is.
        has_moved = bool(machine_changes(manifest, trainer.env_steps, process))
        has_own_loop = session.has_own_loop or saved["has_own_loop"] or manifest["driven_by_script"]
        # A loop's variables are in no checkpoint, and their loss shows only after its body has run.
        verdict.matches_needed = (
            2 if has_own_loop else int(has_moved or code["code"].keys() != {OUR_CODE})
        )
        if session.callbacks.objects or has_own_loop:
            verdict.doubts += [
                f"{flag(name)} changes the metrics, which your loop or callback may act on"
                for name in sorted(changes.keys() & CHANGE_METRICS)
            ]
    else:
        warn("The run has no checkpoint yet, so it starts from its beginning.")
        trainer.start()
    for reason in verdict.doubts + verdict.rounding:
        warn(f"The result may differ from an unbroken run's: {reason}.")
    stop = session.stack.enter_context(StopRequest())
    _keep_earlier_results(folder, saved, measure_of_best(config) != measure_of_best(trained))
    if saved and is_finished:
        manifest["final_updates"].append(trainer.updates)
    store_secrets(folder, config)
    manifest["config"] = stored_settings(config)
    manifest["signatures"] = sorted({*manifest["signatures"], *signatures(config)})
    manifest["resumes"].append(
        {"env_steps": trainer.env_steps, "changes": changes, "episodes_restarted": restarted}
        | verdict.record()
        | process
        | code
    )
    write_json(folder.manifest, manifest)
    folder.summary.unlink(missing_ok=True)
    has_stopped = bool(saved and saved["stopped"] and ends_alike)
    return Opened(
        trainer,
        evaluator,
        folder,
        stop,
        manifest,
        session.has_own_loop,
        verdict,
        saved,
        has_stopped,
    )


def _require_checkpoint(saved: State | None, summary: Summary | None, folder: RunFolder) -> None:
    """Refuse a run whose checkpoints have been removed, or that needs other ranks."""
    is_lost = saved is None and not (folder.checkpoints / LAST).exists()
    if is_lost and summary and summary.env_steps and summary.has_saved:
        raise UsageError(
            f"{folder.path} trained for {summary.env_steps:,} steps, but its checkpoints are gone. "
            "Its logs were left as they are. Put a checkpoint back, or train again in another "
            "--log-dir or with --overwrite."
        )
    launched = distributed.world_size()
    if saved and (count := 1 + len(saved["trainer"].get("other_ranks", ()))) != launched:
        raise UsageError(
            f"This run has {count} rank(s), each with its own environments, and {launched} "
            f"were launched. Go on with {count}" + (", under torchrun." if count > 1 else ".")
        )


def _require_script(given: list[str], saved: State | None, session: Session) -> None:
    """Refuse to go on without the callbacks that a script had ``given``, or without its loop."""
    missing = [f"the callback {name}" for name in Counter(given) - Counter(session.callbacks.names)]
    # What a loop has set just once is in the checkpoint. More than that is a schedule.
    if saved and saved["steered_updates"] > 1 and not session.has_own_loop:
        missing.append("a loop that kept changing the environments")
    if missing:
        raise UsageError(
            f"A script gave this run {' and '.join(missing)}, so it would now go on as another "
            "method. Resume it from that script, or say that this is meant with --drop-callbacks."
        )


def _keep_earlier_results(folder: RunFolder, saved: State | None, has_new_measure: bool) -> None:
    """Keep the logs of a run that starts again, and the best checkpoint by an earlier measure."""
    if saved is None:
        for log, header_lines in ((folder.monitor, 2), (folder.progress, 1)):
            if log.exists() and len(log.read_bytes().splitlines()) > header_lines:
                set_aside(log, "is of training that no checkpoint holds")
    elif has_new_measure:
        Checkpoints(folder.checkpoints).copy_best()
        saved["records"]["best"] = {}


def _own_code(config: Config, session: Session, unbuilt: dict[str, str]) -> dict[str, Any]:
    """Return the record of the user's code. ``unbuilt`` is its fingerprint before anything ran."""
    code = without_state(code_fingerprints(config, session.callbacks.objects), unbuilt)
    return {"callbacks": session.callbacks.names, "code": code}


def _assemble(planned: RunPlan, session: Session) -> tuple[Trainer, Evaluator | None]:
    trainer = session.assemble(planned, session.stack)
    session.callbacks.start(list(trainer.learners.values()))
    if not trainer.config.eval_interval:
        return trainer, None
    evaluator = Evaluator(trainer.config, trainer.policies)
    return trainer, session.stack.enter_context(closing(evaluator))


def _restore(trainer: Trainer, saved: State, source: EnvSource) -> str | None:
    """Load the checkpoint. Returns why the episodes had to start again, if they had to."""
    for group, policy in trainer.policies.items():
        _, spec, weights, policy.wrapper_statistics = saved_policy(saved, "The checkpoint", group)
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
