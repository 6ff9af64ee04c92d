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
    """Run the chosen cells. Returns the report of the whole suite, and how many of them failed."""
    require_writable(suite.out, "--out")
    with ExitStack() as stack:
        start = stack.enter_context(ray_jobs(ray)) if ray else LocalJob
        lock = stack.enter_context(_locked(suite.out))
        stale = _stale(chosen, overwrite)
        due = [c for c in chosen if c in stale or not grid.is_done(c, suite.evaluation_episodes)]
        failed = 0
        if due:
            _check(due, start, lock)
            for cell in stale:
                grid.clear(cell)
            cores = max(map(_cores, due))
            jobs = min(len(due), jobs or (len(due) if ray else max(usable_cores() // cores, 1)))
            where = "on Ray" if ray else f"{jobs} at a time"
            eprint(f"Running {len(due)} of {len(chosen)} runs, {where}, into {suite.out}")
            is_alone = jobs == 1 and not ray  # then its workers may have the other cores
            orders = [(cell, _order(cell, suite, is_alone)) for cell in due]
            failed = _run_all(deque(orders), start, jobs)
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


def _stale(cells: Sequence[Trial], overwrite: bool) -> list[Trial]:
    stale = [(cell, found) for cell in cells if (found := grid.differences(cell))]
    if stale and not overwrite:
        listed = [f"  {cell.folder}: {'; '.join(found)}" for cell, found in stale[:_MOST_LISTED]]
        listed += ["  ..."] * (len(stale) > _MOST_LISTED)
        advice = "Put the settings back, choose another --out, or replace those with --overwrite."
        top = f"{len(stale)} run(s) there had other settings than the suite has now:"
        raise UsageError("\n".join([top, *listed, advice]))
    return [cell for cell, _ in stale]


def _check(cells: Sequence[Trial], start: Callable[[JobSpec], Job], marker: Path) -> None:
    """Where the runs will be, since the simulators may be only there. A crash is left to them."""
    configs = {
        f"{cell.config.env_name}, {cell.variant}": dataclasses.asdict(cell.config)
        | {"num_workers": 0}
        for cell in cells
    }
    eprint(f"Checking {len(configs)} configuration(s)")
    arguments = {"configs": configs, "marker": str(marker.absolute())}
    gpus = max(map(_gpus, cells))
    outcome = wait_for(
        start(JobSpec("check", arguments, gpus=gpus, working_folder=str(Path.cwd())))
    )
    if outcome.status == 2:
        raise UsageError(outcome.error)


def _order(cell: Trial, suite: Suite, is_alone: bool) -> JobSpec:
    folder, run = cell.folder.absolute(), read_run(cell.folder)
    workers = cell.config.num_workers if is_alone else cell.config.num_workers or 0
    config = dataclasses.replace(cell.config, log_dir=str(folder), resume=True, num_workers=workers)
    arguments = {
        "settings": dataclasses.asdict(config),
        "needs_training": run is None or run.summary.get("status") != "finished",
        "episodes": suite.evaluation_episodes,
    }
    log, threads = str(folder / grid.OUTPUT), config.num_threads or 1
    return JobSpec("run", arguments, log, threads, _cores(cell), _gpus(cell), str(Path.cwd()))


def _cores(cell: Trial) -> int:
    return max(cell.config.num_threads or 1, cell.config.num_workers or 0)


def _gpus(cell: Trial) -> int:
    return int(cell.config.device.startswith("cuda"))


def _run_all(
    waiting: deque[tuple[Trial, JobSpec]], start: Callable[[JobSpec], Job], jobs: int
) -> int:
    total, ended, failed = len(waiting), 0, 0
    running: dict[Job, Trial] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                cell, order = waiting.popleft()
                grid.record(cell)
                running[start(order)] = cell
            time.sleep(POLL_SECONDS)
            for job in list(running):
                if outcome := job.poll():
                    cell = running.pop(job)
                    ended, failed = ended + 1, failed + bool(outcome.status)
                    eprint(f"[{ended}/{total}] {cell}: {_conclude(cell, outcome)}")
    except KeyboardInterrupt:
        eprint("\nStopping; the same command goes on from here. Ctrl-C again stops at once.")
        raise
    finally:
        stop_all(running)
    return failed


def _conclude(cell: Trial, outcome: Outcome) -> str:
    if outcome.error is not None:
        grid.record(cell, outcome.error)
        return f"failed. {gist(outcome.error)} See {cell.folder / grid.OUTPUT}"
    run = read_run(cell.folder)
    scores = {"return": run.summary.get("mean_return")} if run else {}
    scores |= {"evaluation": run.score("evaluation")} if run else {}
    shown = (f"{name} {score:.5g}" for name, score in scores.items() if score is not None)
    return ", ".join(["finished", *shown])
