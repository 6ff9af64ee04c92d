"""Runs whatever a suite still lacks, and refuses runs that no longer fit it."""

from collections import deque
from collections.abc import Sequence

from a2c_ppo_acktr.analysis.runs import read_run
from a2c_ppo_acktr.analysis.scores import gist
from a2c_ppo_acktr.core.errors import UsageError, eprint
from a2c_ppo_acktr.experiments import grid
from a2c_ppo_acktr.experiments.grid import Cell, Suite
from a2c_ppo_acktr.experiments.jobs import JobResult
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
    chosen: Sequence[Cell],
    jobs: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    same_code: bool = False,
) -> tuple[str, int]:
    """Run the chosen cells. Return the report of the whole suite, and how many failed."""
    with launching(suite.out, ray, suite.evaluation_episodes) as launcher:
        require_free_results(suite.out, SUITE_FILES, SUITE_OWNER)
        for cell in chosen if same_code else ():
            grid.accept_edits(cell)
        stale = [cell for cell in chosen if why_stale(cell)]
        if not overwrite:
            refuse_stale(stale, "choose another --out, or replace those with --overwrite")
        due = [
            each
            for each in chosen
            if each in stale or not grid.is_done(each, suite.evaluation_episodes)
        ]
        failed = 0
        if due:
            launcher.check(
                {f"{each.config.env_name}, {each.variant}": [each.config] for each in due}
            )
            for cell in stale:
                grid.clear(cell)
            jobs = min(len(due), jobs or (len(due) if ray else launcher.capacity(due)))
            where = "on Ray" if ray else f"{jobs} at a time"
            eprint(f"Running {len(due)} of {len(chosen)} runs, {where}, into {suite.out}")
            failed = run_cells(due, launcher, jobs)
        else:
            eprint(f"All {len(chosen)} runs have finished already.")
        return write_results(suite), failed


def run_cells(cells: Sequence[Cell], launcher: Launcher, jobs: int) -> int:
    """Take each to its end, and return how many failed."""
    waiting = deque((cell, None) for cell in cells)
    errors: list[str | None] = []

    def conclude(cell: Cell, result: JobResult) -> None:
        errors.append(result.error)
        eprint(f"[{len(errors)}/{len(cells)}] {cell}: {_describe(cell, result.error)}")

    launcher.run(lambda: waiting.popleft() if waiting else None, conclude, jobs)
    return len(errors) - errors.count(None)


def why_stale(cell: Cell) -> list[str]:
    """Return what has changed since the run began. An edit may have mended a run that failed."""
    run = read_run(cell.folder)
    return grid.differences(cell) + (grid.edits(cell) if run and run.status != "failed" else [])


def refuse_stale(cells: Sequence[Cell], remedy: str) -> None:
    if stale := [cell for cell in cells if why_stale(cell)]:
        lines = [f"{len(stale)} run(s) there do not fit the suite as it is now:"]
        lines += [f"  {each.folder}: {'; '.join(why_stale(each))}" for each in stale[:_MOST_LISTED]]
        lines += ["  ..."] * (len(stale) > _MOST_LISTED)
        lines += [f"Undo the change, {remedy}."]
        if any(map(grid.edits, stale)):
            lines += ["If your edits cannot change those runs' results, add --same-code."]
        raise UsageError("\n".join(lines))


def _describe(cell: Cell, error: str | None) -> str:
    if error is not None:
        return f"failed. {gist(error)} See {cell.folder / grid.OUTPUT}"
    run = read_run(cell.folder)
    scores = {"return": run.summary.get("mean_return")} if run else {}
    scores |= {"evaluation": run.score("evaluation")} if run else {}
    shown = (f"{name} {score:.5g}" for name, score in scores.items() if score is not None)
    return ", ".join(["finished", *shown])
