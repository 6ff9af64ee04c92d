"""Takes a suite from where it stands to its end."""

from collections import deque
from collections.abc import Sequence

from a2c_ppo_acktr.analysis.runs import TRIAL, read_run
from a2c_ppo_acktr.analysis.scores import gist
from a2c_ppo_acktr.core.errors import UsageError, eprint
from a2c_ppo_acktr.experiments import grid
from a2c_ppo_acktr.experiments.grid import Suite, Trial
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
) -> tuple[str, int]:
    """Run the chosen trials. Returns the report of the whole suite, and how many of them failed."""
    with launching(suite.out, ray, suite.evaluation_episodes) as launcher:
        require_free_results(suite.out, SUITE_FILES, SUITE_OWNER)
        stale = stale_trials(chosen, overwrite)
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
    """Take each to its end. Returns how many failed."""
    waiting = deque((trial, None) for trial in trials)
    errors: list[str | None] = []

    def conclude(trial: Trial, error: str | None) -> None:
        errors.append(error)
        eprint(f"[{len(errors)}/{len(trials)}] {trial}: {_outcome(trial, error)}")

    launcher.run(lambda: waiting.popleft() if waiting else None, conclude, jobs)
    return len(errors) - errors.count(None)


def stale_trials(trials: Sequence[Trial], overwrite: bool) -> list[Trial]:
    for trial in trials:
        if (log := trial.folder / grid.OUTPUT).exists() and not (trial.folder / TRIAL).exists():
            raise UsageError(f"{log} is in the way, and no suite wrote it. Move it away.")
    stale = [(trial, found) for trial in trials if (found := grid.differences(trial))]
    if stale and not overwrite:
        listed = [f"  {trial.folder}: {'; '.join(found)}" for trial, found in stale[:_MOST_LISTED]]
        listed += ["  ..."] * (len(stale) > _MOST_LISTED)
        advice = "Put the settings back, choose another --out, or replace those with --overwrite."
        top = f"{len(stale)} run(s) there had other settings than the suite has now:"
        raise UsageError("\n".join([top, *listed, advice]))
    return [trial for trial, _ in stale]


def _outcome(trial: Trial, error: str | None) -> str:
    if error is not None:
        return f"failed. {gist(error)} See {trial.folder / grid.OUTPUT}"
    run = read_run(trial.folder)
    scores = {"return": run.summary.get("mean_return")} if run else {}
    scores |= {"evaluation": run.score("evaluation")} if run else {}
    shown = (f"{name} {score:.5g}" for name, score in scores.items() if score is not None)
    return ", ".join(["finished", *shown])
