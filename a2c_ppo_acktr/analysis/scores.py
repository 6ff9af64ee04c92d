"""One number per run, and those numbers on a scale that environments share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from a2c_ppo_acktr.analysis.csv_reader import read_table
from a2c_ppo_acktr.analysis.groups import Group, labels_in_order
from a2c_ppo_acktr.analysis.runs import EVALUATION, INFO, StoredRun, is_final
from a2c_ppo_acktr.config.sections import RECENT_EPISODES
from a2c_ppo_acktr.core.errors import UsageError, did_you_mean, warn

Reference = Mapping[str, tuple[float, float]]
Methods = dict[str, dict[str, np.ndarray]]  # by label, then by environment

SIMILAR_LENGTH = 0.9
_CUT_SHORT = 0.5  # of the longest in its group; for runs that do not say whether they finished


class Scored(NamedTuple):
    group: Group
    runs: list[StoredRun]  # those that count
    scores: np.ndarray
    sign: int  # -1 where less is better


def split_metric(metric: str) -> tuple[str, int]:
    """Return a metric's name, and -1 if it ends in ``:min``, since less is then better, or 1."""
    name, _, goal = metric.rpartition(":")
    return (name, -1 if goal == "min" else 1) if goal in ("min", "max") else (metric, 1)


def describe_metric(metric: str, groups: Sequence[Group]) -> str:
    name, sign = split_metric(metric)
    columns = (run.column_for(name) for group in groups for run in group.runs)
    if name == "training":
        what = f"training return, last {RECENT_EPISODES} episodes"
    elif is_final(name):
        what = f"{name.partition('/')[2] or 'return'} in the final evaluation"
    elif (column := next(filter(None, columns), name)).startswith(INFO):
        what = f"mean {column.removeprefix(INFO)}, last {RECENT_EPISODES} episodes"
    else:
        what = f"last {name}"
    return what + " (less is better)" * (sign < 0)


def score_groups(groups: Sequence[Group], metric: str) -> list[Scored]:
    """Score each seed once, and leave out the runs that failed or stopped early."""
    name, sign = split_metric(metric)
    scored = []
    for group in groups:
        rivals = [r for g in groups if g.env_name == group.env_name for r in g.distinct_runs]
        runs = [run for run in group.distinct_runs if _is_whole(run, group, rivals)]
        scores = {run: score for run in runs if (score := run.score(name)) is not None}
        scored.append(Scored(group, list(scores), np.array(list(scores.values())), sign))
    return scored


def _is_whole(run: StoredRun, group: Group, rivals: Sequence[StoredRun]) -> bool:
    """Return whether a run has come far enough to count, beside the others on its environment."""
    if run.status is None:
        return run.steps >= _CUT_SHORT * max(each.steps for each in group.runs)
    if any(each.status == "finished" for each in rivals):
        return run.status == "finished"
    return run.steps >= SIMILAR_LENGTH * max(each.steps for each in rivals)


def require_metric(runs: Sequence[StoredRun], metric: str) -> None:
    name, _ = split_metric(metric)
    if is_final(name) and not any(run.evaluation for run in runs):
        raise UsageError(
            f"--metric {name}: no run has an {EVALUATION} of its final weights. A suite with "
            "final_evaluation_episodes writes it."
        )
    if name != "training" and name not in (known := [m for run in runs for m in run.metrics]):
        raise UsageError(
            "--metric must be training, evaluation, a logged info or a column of progress.csv, "
            f"not {name!r}.{did_you_mean(name, known)}"
        )


def failures(groups: Sequence[Group]) -> list[str]:
    """Return a note for each run that failed, or repeats another's seed."""
    return [
        f"{run.folder} failed, and is left out: {gist(run.error or 'no reason was recorded')}"
        if run.status == "failed"
        else f"{run.folder} is left out: another run of {group.title} has its seed, "
        f"{run.config['seed']}. Give each run its own --seed, or keep them apart with --labels."
        for group in groups
        for run in group.runs
        if run not in group.distinct_runs
    ]


def gist(error: str) -> str:
    """Return an error's first line, and the last line of its traceback."""
    lines = error.strip().splitlines() or [""]
    return lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1].strip()}"


def caveats(scored: Sequence[Scored]) -> list[str]:
    """Return what a reader must know before comparing these scores."""
    notes = failures([each.group for each in scored])
    for group, runs, *_ in scored:
        notes += [
            f"{run.folder} is left out: it has no score by this metric."
            if run.status == "finished"
            else f"{run.folder} is left out: it has only {run.steps:,} steps, or no score yet."
            for run in group.distinct_runs
            if run not in runs
        ]
        if early := sum(run.status not in ("finished", None) for run in runs):
            notes.append(f"{group.title}: {early} unfinished run(s) count as they stand.")
    lengths = defaultdict(list)
    sides: dict[str, set[str | None]] = defaultdict(set)
    for group, runs, *_ in scored:
        for run in runs:
            lengths[group.env_name].append(run.steps)
            sides[group.env_name] |= {run.scored_group} - {None}
    notes += [
        f"The runs on {env_name} have the returns of different sides "
        f"({', '.join(sorted(map(str, names)))}), which cannot be compared. "
        "Use --metric GROUP/mean_return."
        for env_name, names in sides.items()
        if len(names) > 1
    ]
    for env_name, steps in lengths.items():
        if min(steps) < SIMILAR_LENGTH * max(steps):
            notes.append(
                f"The runs on {env_name} differ in length, from {min(steps):,} to "
                f"{max(steps):,} steps. Each is scored at its own end."
            )
    return notes


def by_method(scored: Sequence[Scored]) -> Methods:
    """Return the scores by label and environment, negated where less is better."""
    methods: Methods = {label: {} for label in labels_in_order([each.group for each in scored])}
    for group, _, scores, sign in scored:
        if len(scores):
            methods[group.label][group.env_name] = sign * scores
    return {label: envs for label, envs in methods.items() if envs}


def normalised(methods: Methods, reference: Reference | None) -> Methods:
    """Scale the scores of the environments that every method has.

    0 and 1 are the reference's two scores, or else the worst and the best run.
    """
    shared = sorted(set.intersection(*map(set, methods.values()))) if methods else []
    scaled: Methods = {label: {} for label in methods} if shared else {}
    for env_name in shared:
        pooled = np.concatenate([envs[env_name] for envs in methods.values()])
        if reference is not None and env_name not in reference:
            raise UsageError(
                f"--reference has no row for {env_name}.{did_you_mean(env_name, reference)}"
            )
        low, high = (pooled.min(), pooled.max()) if reference is None else reference[env_name]
        for label, envs in methods.items():
            scores = envs[env_name]
            scaled[label][env_name] = (scores - low) / (high - low) if high != low else scores**0
    if left_out := sorted({name for envs in methods.values() for name in envs} - set(shared)):
        warn(f"Normalised scores leave out {', '.join(left_out)}: not every group ran there.")
    return scaled


def read_reference(path: Path, metric: str) -> Reference:
    """Read each environment's low and high score, negated where less is better."""
    _, sign = split_metric(metric)
    table = read_table(path.expanduser(), ("env_name", "low", "high"))
    table.names = [name.lower() for name in table.names]
    if not table.names:
        raise UsageError(f"--reference: {path} must have the header env_name,low,high.")
    reference = {}
    rows = zip(table.texts("env_name"), table.numbers("low"), table.numbers("high"), strict=True)
    for row, (env_name, low, high) in enumerate(rows):
        if not np.isfinite(high - low) or high == low:
            raise table.fault(row, "low and high must be two different numbers.")
        if env_name in reference:
            raise table.fault(row, f"a second row for {env_name}. Keep one.")
        reference[env_name] = (sign * float(low), sign * float(high))
    return reference
