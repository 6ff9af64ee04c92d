"""The tables of a report, as data."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np

from a2c_ppo_acktr.analysis import bootstrap
from a2c_ppo_acktr.analysis.groups import Group
from a2c_ppo_acktr.analysis.scores import (
    Methods,
    Reference,
    Scored,
    by_method,
    caveats,
    describe_metric,
    normalised,
    score_groups,
)

Row = dict[str, Any]

_THRESHOLDS = np.array([0.0, 0.25, 0.5, 0.75, 1.0])
_MOST_PAIRED = 6  # with more methods, only the best is paired with each of the others


class Column(NamedTuple):
    """A printed column: one key of a row, or an estimate with its spread or its interval's ends."""

    heading: str
    keys: tuple[str, ...]
    is_text: bool = False
    is_series: bool = False  # its heading is a group's label, which a row may list as "best"


class Section(NamedTuple):
    title: str
    columns: list[Column]
    rows: list[Row]


class Report(NamedTuple):
    sections: list[Section]
    notes: list[str]


_ENVIRONMENT = Column("Environment", ("env_name",), is_text=True)
_GROUP = Column("Group", ("label",), is_text=True)
_RUNS = Column("Runs", ("runs",))
_ESTIMATES = [
    Column("Mean [95% CI]", ("mean", "mean_ci_low", "mean_ci_high")),
    Column("IQM [95% CI]", ("iqm", "ci_low", "ci_high")),
]


def build_report(
    groups: Sequence[Group],
    metric: str = "training",
    table: str | None = None,
    reference: Reference | None = None,
    statistic: str = "mean",
) -> Report:
    """Build the table of this name, or else every table that applies to these runs."""
    scored = score_groups(groups, metric)
    methods = by_method(scored)
    what = describe_metric(metric, groups)
    scale = "by the reference" if reference else "from the worst run (0) to the best (1)"
    scaled_title = f"{what}, scaled in each environment {scale}"
    sections = []
    if table in (None, "scores"):
        sections.append(_scores(scored, what))
    if table == "wide":
        sections.append(_wide(scored, what, statistic))
    compares = table is None and (len(methods) > 1 or reference is not None)
    scaled = normalised(methods, reference) if compares or table in ("overall", "profile") else {}
    has_many = any(len(envs) > 1 for envs in scaled.values())
    if table == "overall" or (compares and has_many):
        sections.append(_overall(scaled, scaled_title, any(g.place for g in groups)))
    if table == "improvement" or compares:
        sections.append(_improvement(methods, what))
    if table == "profile" or (compares and has_many):
        sections.append(_profile(scaled, scaled_title))
    return Report([each for each in sections if each.rows or table], caveats(scored))


def _scores(scored: Sequence[Scored], what: str) -> Section:
    envs = list(dict.fromkeys(each.group.env_name for each in scored))

    def rank(each: Scored) -> tuple[float, ...]:
        iqm = each.sign * float(bootstrap.iqm([each.scores])) if each.runs else -np.inf
        return envs.index(each.group.env_name), each.group.place, -iqm

    rows: list[Row] = []
    for group, runs, scores, _ in sorted(scored, key=rank):
        steps = [run.steps for run in runs]
        rows.append(
            {"env_name": group.env_name, "label": group.label, "runs": len(runs)}
            | _mean_and_iqm([scores] if runs else [])
            | {
                "failed": sum(run.status == "failed" for run in group.runs),
                "unfinished": sum(r.status not in ("finished", "failed", None) for r in group.runs),
                "min_steps": min(steps, default=None),
                "max_steps": max(steps, default=None),
                "settings": group.settings,
                "scores": scores.tolist(),
                "folders": [str(run.folder) for run in runs],
            }
        )
    troubles = [
        Column(key.capitalize(), (key,))
        for key in ("failed", "unfinished")
        if any(row[key] for row in rows)
    ]
    columns = [_ENVIRONMENT, _GROUP, _RUNS, *troubles, Column("Steps", ("min_steps",))]
    return Section(what[0].upper() + what[1:], columns + _ESTIMATES, rows)


def _wide(scored: Sequence[Scored], what: str, statistic: str) -> Section:
    """Build a table with a row for each environment, and a column for each group."""
    parts = ("mean", "std") if statistic == "mean" else ("iqm", "ci_low", "ci_high")
    keys = {label: tuple(f"{label} {part}" for part in parts) for label in by_method(scored)}
    scored = [each for each in scored if each.runs]
    rows = []
    for env_name in dict.fromkeys(each.group.env_name for each in scored):
        row: Row = {"env_name": env_name} | dict.fromkeys(chain(*keys.values()))
        merits = {}
        for group, runs, scores, sign in scored:
            if group.env_name == env_name:
                own = keys[group.label]
                if statistic == "mean":
                    spread = float(scores.std(ddof=1)) if len(runs) > 1 else None
                    row |= zip(own, (float(scores.mean()), spread), strict=True)
                else:
                    row |= _estimate(own, bootstrap.iqm, [scores])
                merits[group.label] = sign * row[own[0]]
        best = [label for label, merit in merits.items() if merit == max(merits.values())]
        rows.append(row | {"best": best if len(merits) > 1 else []})
    counts = sorted({len(each.runs) for each in scored})
    span = " to ".join(map(str, dict.fromkeys(counts[:1] + counts[-1:])))
    how = "mean and standard deviation" if statistic == "mean" else "IQM and 95% CI"
    columns = [_ENVIRONMENT, *(Column(label, own, is_series=True) for label, own in keys.items())]
    return Section(f"{what[0].upper()}{what[1:]}: {how} of {span} run(s)", columns, rows)


def _overall(scaled: Methods, what: str, is_ordered: bool) -> Section:
    rows = [
        {"label": label, "environments": len(envs), "runs": sum(map(len, envs.values()))}
        | _mean_and_iqm(list(envs.values()))
        for label, envs in scaled.items()
    ]
    columns = [_GROUP, Column("Environments", ("environments",)), _RUNS, *_ESTIMATES]
    return Section(
        f"Overall: {what}", columns, sorted(rows, key=lambda row: 0 if is_ordered else -row["iqm"])
    )


def _improvement(methods: Methods, what: str) -> Section:
    def strata(first: str, second: str) -> list[np.ndarray]:
        shared = sorted(methods[first].keys() & methods[second].keys())
        return [methods[label][env_name] for label in (first, second) for env_name in shared]

    pairs = [pair for pair in combinations(methods, 2) if strata(*pair)]
    pairs = [pair if bootstrap.improvement(strata(*pair)) >= 0.5 else pair[::-1] for pair in pairs]
    if len(methods) > _MOST_PAIRED:
        best = max(methods, key=[winner for winner, _ in pairs].count)
        pairs = [pair for pair in pairs if best in pair]
    keys = ("probability", "ci_low", "ci_high")
    rows = [
        {"label": first, "other": second, "environments": len(strata(first, second)) // 2}
        | _estimate(keys, bootstrap.improvement, strata(first, second))
        for first, second in pairs
    ]
    columns = [
        _GROUP,
        Column("Beats", ("other",), is_text=True),
        Column("Environments", ("environments",)),
        Column("Probability [95% CI]", keys),
    ]
    return Section(f"Probability of improvement: {what}", columns, rows)


def _profile(scaled: Methods, what: str) -> Section:
    def share(threshold: float, strata: bootstrap.Strata) -> np.ndarray:
        return bootstrap.profile(strata, np.array([threshold]))[..., 0]

    keys = ("fraction", "ci_low", "ci_high")
    rows = [
        {"label": label, "threshold": threshold}
        | _estimate(keys, partial(share, threshold), list(envs.values()))
        for label, envs in scaled.items()
        for threshold in _THRESHOLDS.tolist()
    ]
    columns = [_GROUP, Column("Above", ("threshold",)), Column("Share of runs [95% CI]", keys)]
    return Section(f"Performance profile: {what}", columns, rows)


def _mean_and_iqm(strata: bootstrap.Strata) -> Row:
    means, iqms = (column.keys for column in _ESTIMATES)
    return _estimate(means, bootstrap.mean, strata) | _estimate(iqms, bootstrap.iqm, strata)


def _estimate(
    keys: Sequence[str],
    statistic: Callable[[bootstrap.Strata], np.ndarray],
    strata: bootstrap.Strata,
) -> Row:
    if not strata:
        return dict.fromkeys(keys)
    ends = bootstrap.interval(statistic, strata)
    values = [float(statistic(strata)), *([None, None] if ends is None else ends.tolist())]
    return dict(zip(keys, values, strict=True))
