"""Takes a suite from where it stands to its end."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from a2c_ppo_acktr.analysis.runs import read_run
from a2c_ppo_acktr.analysis.scores import gist
from a2c_ppo_acktr.core.errors import UsageError, eprint
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.experiments import grid
from a2c_ppo_acktr.experiments.grid import Suite, Trial
from a2c_ppo_acktr.experiments.jobs import (
    POLL_SECONDS,
    Job,
    JobSpec,
    LocalJob,
    Outcome,
    ray_jobs,
    stop_all,
    wait_for,
)
from a2c_ppo_acktr.experiments.results import write_results
from a2c_ppo_acktr.runs.folder import require_writable

_MOST_LISTED = 5


def run_suite(
    suite: Suite,
    chosen: Sequence[Trial],
    jobs: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
) -> tuple[str, int]:
    """Run the chosen trials. Returns the report of the whole suite, and how many of them failed."""
    require_writable(suite.out, "--out")
    with ExitStack() as stack:
        start = stack.enter_context(ray_jobs(ray)) if ray else LocalJob
        lock = stack.enter_context(_locked(suite.out))
        stale = _stale(chosen, overwrite)
        due = [c for c in chosen if c in stale or not grid.is_done(c, suite.evaluation_episodes)]
        failed = 0
        if due:
            _check(due, start, lock)
            for trial in stale:
                grid.clear(trial)
            cores = max(map(_cores, due))
            jobs = min(len(due), jobs or (len(due) if ray else max(usable_cores() // cores, 1)))
            where = "on Ray" if ray else f"{jobs} at a time"
            eprint(f"Running {len(due)} of {len(chosen)} runs, {where}, into {suite.out}")
            is_alone = jobs == 1 and not ray  # then its workers may have the other cores
            specs = [(trial, _job_spec(trial, suite, is_alone)) for trial in due]
            failed = _run_all(deque(specs), start, jobs)
        else:
            eprint(f"All {len(chosen)} runs have finished already.")
        return write_results(suite), failed


@contextmanager
def _locked(out: Path) -> Iterator[Path]:
    """A suite that is refused leaves no folder."""
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    out.mkdir(parents=True, exist_ok=True)
    path = out / ".suite.lock"
    lock = filelock.FileLock(path, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(
            f"Another suite is running in {out}. Wait for it, stop it, or choose another --out."
        ) from None
    try:
        yield path
    finally:
        if made and list(out.iterdir()) == [path]:
            path.unlink()
            for folder in made:
                if not any(folder.iterdir()):
                    folder.rmdir()
        lock.release()


def _stale(trials: Sequence[Trial], overwrite: bool) -> list[Trial]:
    stale = [(trial, found) for trial in trials if (found := grid.differences(trial))]
    if stale and not overwrite:
        listed = [f"  {trial.folder}: {'; '.join(found)}" for trial, found in stale[:_MOST_LISTED]]
        listed += ["  ..."] * (len(stale) > _MOST_LISTED)
        advice = "Put the settings back, choose another --out, or replace those with --overwrite."
        top = f"{len(stale)} run(s) there had other settings than the suite has now:"
        raise UsageError("\n".join([top, *listed, advice]))
    return [trial for trial, _ in stale]


def _check(trials: Sequence[Trial], start: Callable[[JobSpec], Job], marker: Path) -> None:
    """Where the runs will be, since the simulators may be only there. A crash is left to them."""
    configs = {
        f"{trial.config.env_name}, {trial.variant}": dataclasses.asdict(trial.config)
        | {"num_workers": 0}
        for trial in trials
    }
    eprint(f"Checking {len(configs)} configuration(s)")
    arguments = {"configs": configs, "marker": str(marker.absolute())}
    gpus = max(map(_gpus, trials))
    outcome = wait_for(
        start(JobSpec("check", arguments, gpus=gpus, working_folder=str(Path.cwd())))
    )
    if outcome.status == 2:
        raise UsageError(outcome.error)


def _job_spec(trial: Trial, suite: Suite, is_alone: bool) -> JobSpec:
    folder, run = trial.folder.absolute(), read_run(trial.folder)
    workers = trial.config.num_workers if is_alone else trial.config.num_workers or 0
    config = dataclasses.replace(
        trial.config, log_dir=str(folder), resume=True, num_workers=workers
    )
    arguments = {
        "settings": dataclasses.asdict(config),
        "needs_training": run is None or run.summary.get("status") != "finished",
        "episodes": suite.evaluation_episodes,
    }
    log, threads = str(folder / grid.OUTPUT), config.num_threads or 1
    return JobSpec("run", arguments, log, threads, _cores(trial), _gpus(trial), str(Path.cwd()))


def _cores(trial: Trial) -> int:
    return max(trial.config.num_threads or 1, trial.config.num_workers or 0)


def _gpus(trial: Trial) -> int:
    return int(trial.config.device.startswith("cuda"))


def _run_all(
    waiting: deque[tuple[Trial, JobSpec]], start: Callable[[JobSpec], Job], jobs: int
) -> int:
    total, ended, failed = len(waiting), 0, 0
    running: dict[Job, Trial] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                trial, spec = waiting.popleft()
                grid.record(trial)
                running[start(spec)] = trial
            time.sleep(POLL_SECONDS)
            for job in list(running):
                if outcome := job.poll():
                    trial = running.pop(job)
                    ended, failed = ended + 1, failed + bool(outcome.status)
                    eprint(f"[{ended}/{total}] {trial}: {_conclude(trial, outcome)}")
    except KeyboardInterrupt:
        eprint("\nStopping; the same command goes on from here. Ctrl-C again stops at once.")
        raise
    finally:
        stop_all(running)
    return failed


def _conclude(trial: Trial, outcome: Outcome) -> str:
    if outcome.error is not None:
        grid.record(trial, outcome.error)
        return f"failed. {gist(outcome.error)} See {trial.folder / grid.OUTPUT}"
    run = read_run(trial.folder)
    scores = {"return": run.summary.get("mean_return")} if run else {}
    scores |= {"evaluation": run.score("evaluation")} if run else {}
    shown = (f"{name} {score:.5g}" for name, score in scores.items() if score is not None)
    return ", ".join(["finished", *shown])
