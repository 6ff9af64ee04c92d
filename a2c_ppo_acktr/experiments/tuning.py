"""Runs ``tune``: the checks, the search, the best few on fresh seeds, and the winner on others."""

from functools import partial
from pathlib import Path

from a2c_ppo_acktr.analysis.runs import is_final
from a2c_ppo_acktr.analysis.scores import split_metric
from a2c_ppo_acktr.config.goals import Goal
from a2c_ppo_acktr.core.errors import RunError, UsageError, eprint, naming
from a2c_ppo_acktr.experiments import grid
from a2c_ppo_acktr.experiments.grid import Cell
from a2c_ppo_acktr.experiments.launcher import Launcher, launching
from a2c_ppo_acktr.experiments.results import require_free_results
from a2c_ppo_acktr.experiments.runner import refuse_stale, run_cells
from a2c_ppo_acktr.experiments.search import Search, SearchPlan
from a2c_ppo_acktr.experiments.search_results import (
    SEARCH_OWNER,
    Final,
    Finalist,
    search_files,
    write_search_results,
    write_trials,
)
from a2c_ppo_acktr.experiments.space import Space, read_space
from a2c_ppo_acktr.experiments.study import Study, Trial, scaled_scores

_SAMPLES = 30  # drawn to find settings that do not contradict each other
_MOST_CHECKED = 5
_LEAST_FINAL_SEEDS = 3


def tune(
    plan: SearchPlan,
    source: Path,
    out: Path,
    trials: int,
    finalists: int,
    final_seeds: int | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    same_code: bool = False,
) -> str:
    """Take the search in ``out`` to this many trials. Return its report."""
    file = plan.file
    with naming(source):
        space = read_space(file)
        samples = _samples(plan, space, out)
    _require_evaluations(plan, samples)
    with launching(out, ray, file.evaluation_episodes) as launcher:
        search = Search(plan, space, out, trials)
        require_free_results(out, search_files(file), SEARCH_OWNER)
        search.reopen(same_code)
        if search.has_work:
            firsts = [cell.config for cell in samples if cell.config.seed == samples[0].config.seed]
            launcher.check(
                {env: [c for c in firsts if c.env_name == env] for env in file.environments}
            )
            jobs = jobs or launcher.capacity(samples)
            runs = len(file.environments) * len(file.seeds)
            eprint(
                f"Searching: {trials} trials of {runs} run(s), {jobs} run(s) at a time, in {out}"
            )
            launcher.run(search.next_stretch, search.conclude, jobs)
        write_trials(search)
        best = [each for each in search.study.ranked() if each.state == "complete"][:finalists]
        if not best:
            error = next(each.error for each in search.study.trials if each.error)
            raise RunError(
                f"No trial came to its end; see {out / 'trials.csv'}. The first failure: {error}"
            )
        first = 1 + max(cell.config.seed for cell in samples)
        count = final_seeds or max(len(file.seeds), _LEAST_FINAL_SEEDS)
        seeds = list(range(first, first + count))
        run = partial(
            _run_on_seeds, search, launcher, jobs or launcher.capacity(samples), same_code
        )
        finals = [run(best, seeds, "final")]
        if len(best) > 1 and finals[0].finalists[0].scores:  # which flatter it, since they chose it
            winner = finals[0].finalists[0].trial
            finals.insert(0, run([winner], [seed + count for seed in seeds], "winner"))
        return write_search_results(search, finals)


def _samples(plan: SearchPlan, space: Space, out: Path) -> list[Cell]:
    """Return the runs of a few points to check. A fault that all of them have is the file's."""
    study = Study(space, 1, plan.seed, [])
    refusals: list[UsageError] = []
    found: list[list[Cell]] = []
    while len(found) < _MOST_CHECKED and len(refusals) < _SAMPLES and (settings := study.suggest()):
        study.trials.append(Trial(len(study.trials), settings))
        try:
            found.append(grid.cells_of(plan.file, [("", settings)], plan.file.seeds, out))
        except UsageError as error:
            refusals.append(error)
    if not found:
        raise refusals[0]
    return [cell for cells in found for cell in cells]


def _require_evaluations(plan: SearchPlan, samples: list[Cell]) -> None:
    name, _ = split_metric(plan.metric)
    if is_final(name) and not plan.file.evaluation_episodes:
        raise UsageError(f"--metric {name} needs final_evaluation_episodes in the suite. Add it.")
    if Goal(name).is_evaluated and not any(cell.config.eval_interval for cell in samples):
        raise UsageError(f"--metric {name} needs eval_interval under [settings]. Add it.")


def _run_on_seeds(
    search: Search,
    launcher: Launcher,
    jobs: int,
    same_code: bool,
    best: list[Trial],
    seeds: list[int],
    folder: str,
) -> Final:
    """Run these trials on seeds that took no part in choosing them, and rank them by those."""
    file, study = search.plan.file, search.study
    variants = [(each.name, each.settings) for each in best]
    cells = grid.cells_of(file, variants, seeds, search.out / folder)
    for cell in cells if same_code else ():
        grid.accept_edits(cell)
    refuse_stale([cell for cell in cells if grid.differences(cell)], "or choose another --out")
    if due := [cell for cell in cells if not grid.is_done(cell, file.evaluation_episodes)]:
        eprint(f"Running the best {len(best)} on {len(seeds)} fresh seed(s)")
        run_cells(due, launcher, jobs)
    scores = {
        each.number: found
        for each in best
        if (found := search.scores_of([cell for cell in cells if cell.variant == each.name]))
    }
    searched = study.scores_at(len(search.plan.prune_at)).values()
    scaled = scaled_scores(scores, study.sign, searched)
    finalists = [Finalist(each, scores.get(each.number), scaled.get(each.number)) for each in best]
    finalists.sort(key=lambda each: (each.scaled is None, -(each.scaled or 0)))
    return Final(seeds, finalists)
