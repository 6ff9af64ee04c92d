"""Runs whatever a suite still lacks, and refuses runs that no longer fit it."""

from collections import deque
from collections.abc import Sequence

from a2c_ppo_acktr.analysis.runs import read_run
from a2c_ppo_acktr.analysis.scores import gist
from a2c_ppo_acktr.core.errors import UsageError, eprint
from a2c_ppo_acktr.experiments import grid
from a2c_ppo_acktr.experiments.grid import Suite, Trial
from a2c_ppo_acktr.experiments.jobs import Outcome
from a2c_ppo_acktr.experiments.launcher import Launcher, launching
from a2c_ppo_acktr.experiments.results import (
    SUITE_FILES,
    SUITE_OWNER,
    require_free_results,
    write_results,
)

_MOST_LISTED = 5


def run_suite(
    suite: Suite,
    chosen: Sequence[Trial],
    jobs: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    same_code: bool = False,
) -> tuple[str, int]:
    """Run the chosen trials. Return the report of the whole suite, and how many failed."""
    with launching(suite.out, ray, suite.evaluation_episodes) as launcher:
        require_free_results(suite.out, SUITE_FILES, SUITE_OWNER)
        for trial in chosen if same_code else ():
            grid.accept_edits(trial)
        stale = [trial for trial in chosen if why_stale(trial)]
        if not overwrite:
            refuse_stale(stale, "choose another --out, or replace those with --overwrite")
        due = [t for t in chosen if t in stale or not grid.is_done(t, suite.evaluation_episodes)]
        failed = 0
        if due:
            launcher.check({f"{t.config.env_name}, {t.variant}": [t.config] for t in due})
            for trial in stale:
                grid.clear(trial)
            jobs = min(len(due), jobs or (len(due) if ray else launcher.capacity(due)))
            where = "on Ray" if ray else f"{jobs} at a time"
            eprint(f"Running {len(due)} of {len(chosen)} runs, {where}, into {suite.out}")
            failed = run_trials(due, launcher, jobs)
        else:
            eprint(f"All {len(chosen)} runs have finished already.")
        return write_results(suite), failed


def run_trials(trials: Sequence[Trial], launcher: Launcher, jobs: int) -> int:
    """Take each to its end, and return how many failed."""
    waiting = deque((trial, None) for trial in trials)
    errors: list[str | None] = []

    def conclude(trial: Trial, outcome: Outcome) -> None:
        errors.append(outcome.error)
        eprint(f"[{len(errors)}/{len(trials)}] {trial}: {_describe(trial, outcome.error)}")

    launcher.run(lambda: waiting.popleft() if waiting else None, conclude, jobs)
    return len(errors) - errors.count(None)


def why_stale(trial: Trial) -> list[str]:
    """Return what has changed since the run began. An edit may have mended a run that failed."""
    run = read_run(trial.folder)
    return grid.differences(trial) + (grid.edits(trial) if run and run.status != "failed" else [])


def refuse_stale(trials: Sequence[Trial], remedy: str) -> None:
    if stale := [trial for trial in trials if why_stale(trial)]:
        lines = [f"{len(stale)} run(s) there do not fit the suite as it is now:"]
        lines += [f"  {t.folder}: {'; '.join(why_stale(t))}" for t in stale[:_MOST_LISTED]]
        lines += ["  ..."] * (len(stale) > _MOST_LISTED)
        lines += [f"Undo the change, {remedy}."]
        if any(map(grid.edits, stale)):
            lines += ["If your edits cannot change those runs' results, add --same-code."]
        raise UsageError("\n".join(lines))


def _describe(trial: Trial, error: str | None) -> str:
    if error is not None:
        return f"failed. {gist(error)} See {trial.folder / grid.OUTPUT}"
    run = read_run(trial.folder)
    scores = {"return": run.summary.get("mean_return")} if run else {}
    scores |= {"evaluation": run.score("evaluation")} if run else {}
    shown = (f"{name} {score:.5g}" for name, score in scores.items() if score is not None)
    return ", ".join(["finished", *shown])
