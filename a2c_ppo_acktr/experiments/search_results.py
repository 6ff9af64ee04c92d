"""Writes a search's results: the best settings, its tables, and a plot of what mattered."""

import json
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tomli_w
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from a2c_ppo_acktr.analysis.formats import render, to_csv
from a2c_ppo_acktr.analysis.report import Column, Report, Row, Section
from a2c_ppo_acktr.analysis.settings import show_setting
from a2c_ppo_acktr.analysis.style import COLOURS, Look, Page, Style, picture
from a2c_ppo_acktr.core.errors import eprint
from a2c_ppo_acktr.core.secrets import hide_secrets
from a2c_ppo_acktr.experiments.grid import folder_name
from a2c_ppo_acktr.experiments.search import Search
from a2c_ppo_acktr.experiments.study import Scores, Study, Trial
from a2c_ppo_acktr.experiments.suite_file import SuiteFile
from a2c_ppo_acktr.runs.outputs import Output

_MARKS: dict[str, Style] = {
    "best on fresh seeds": {"marker": "*", "color": COLOURS[1], "markersize": 11},
    "complete": {"marker": "o", "color": COLOURS[0], "markersize": 4},
    "pruned": {"marker": "o", "color": "#999999", "markersize": 4, "fillstyle": "none"},
    "failed": {"marker": "x", "color": "#000000", "markersize": 4},
}
SEARCH_OWNER = "tune"
_FEW_TRIALS = 20  # of which importances say little


class Finalist(NamedTuple):
    trial: Trial
    scores: Scores | None  # on the fresh seeds; None if one of those runs failed
    scaled: float | None


class Final(NamedTuple):
    """Trials that have run again on fresh seeds, best first."""

    seeds: list[int]
    finalists: list[Finalist]


def search_files(file: SuiteFile) -> list[str]:
    """Return the names of the results that a search of this file writes."""
    return [*_best_names(file), "trials.csv", "report.md", "importance.png", "importance.pdf"]


def write_trials(search: Search) -> None:
    """Write ``trials.csv``, best first. A pruned trial has the scores that it was pruned with."""
    shares, study, rows = [*search.plan.prune_at, 1.0], search.study, []
    scaled = [study.scaled_at(stage) for stage in range(len(shares))]
    for each in study.ranked():
        stage = None if each.state == "failed" else len(each.stages) - 1
        row: Row = {"trial": each.number, "state": each.state}
        row["budget_share"] = None if stage is None else shares[stage]
        row["score"] = None if stage is None else round(scaled[stage][each.number], 4)
        row |= _means(search, None if stage is None else each.stages[stage])
        for key, value in each.settings.items():
            row[key] = json.dumps(value) if isinstance(value, list | dict) else value
        rows.append(row | {"error": each.error})
    Output(search.out / "trials.csv", SEARCH_OWNER).write(to_csv(rows).encode())


def write_search_results(search: Search, finals: Sequence[Final]) -> str:
    """Write the results, and return the report. The first of ``finals`` has the winner alone."""
    best, importances = finals[0].finalists[0].trial, search.study.importances()
    report = _report(search, finals, importances)
    figure = _draw(search.study, best, importances)
    files = _best_files(search, best) | {"report.md": render(report, "markdown").encode()}
    files |= {f"importance.{kind}": picture(figure, kind) for kind in ("png", "pdf")}
    for name, data in files.items():
        Output(search.out / name, SEARCH_OWNER).write(data)
    eprint(f"Wrote {', '.join(files)}, trials.csv in {search.out}")
    return render(report, "text")


def _best_names(file: SuiteFile) -> dict[str, str | None]:
    """Return each file of best settings with its task. With several, ``best.toml`` names none."""
    if len(file.environments) == 1:
        return {"best.toml": file.environments[0]}
    return {"best.toml": None} | {f"best-{folder_name(env)}.toml": env for env in file.overrides}


def _best_files(search: Search, best: Trial) -> dict[str, bytes]:
    file, files = search.plan.file, {}
    for name, env_name in _best_names(file).items():
        settings = ({"env_name": env_name} if env_name else {}) | file.layered(
            env_name, best.settings
        )
        files[name] = (
            f"# The settings of {best.name}.\n{tomli_w.dumps(hide_secrets(settings))}".encode()
        )
    return files


def _final_section(search: Search, final: Final) -> Section:
    rows = [
        {"trial": trial.name, "score": scaled}
        | _means(search, scores)
        | {key: _shown(value) for key, value in trial.settings.items()}
        for trial, scores, scaled in final.finalists
    ]
    columns = [Column("Trial", ("trial",), is_text=True), Column("Score", ("score",))]
    columns += [Column(env, (env,)) for env in search.plan.file.environments]
    columns += [Column(key, (key,), is_text=True) for key in search.study.space]
    what = "The winner on fresh seeds" if len(rows) == 1 else "The finalists on the deciding seeds"
    title = f"{what} ({', '.join(map(str, final.seeds))}), by {search.plan.metric}"
    return Section(title, columns, rows)


def _report(search: Search, finals: Sequence[Final], importances: Mapping[str, float]) -> Report:
    study, sections = search.study, [_final_section(search, final) for final in finals]
    states: Counter[str] = Counter(each.state for each in study.trials)
    counts = ", ".join(f"{states[state]} {state}" for state in _MARKS if states[state])
    notes = [f"Of {len(study.trials)} trial(s): {counts}."]
    if importances:
        columns = [
            Column("Setting", ("setting",), is_text=True),
            Column("Importance (%)", ("share",)),
        ]
        shares = [
            {"setting": key, "share": round(100 * float(share))}
            for key, share in importances.items()
        ]
        sections.append(Section("What mattered", columns, shares))
        if len(study.trials) < _FEW_TRIALS:
            notes.append(f"With fewer than {_FEW_TRIALS} trials, the importances are mostly noise.")
    for trial, scores, _ in (each for final in finals for each in final.finalists):
        if scores is None:
            notes.append(f"{trial.name} has no score: a run on a fresh seed failed or had none.")
    if finals[-1].finalists[0].scores is None:
        notes.append("So best.toml rests on the search's own seeds alone.")
    return Report(sections, notes)


def _means(search: Search, scores: Scores | None) -> Row:
    envs = search.plan.file.environments
    return {env: round(statistics.fmean(scores[env]), 6) if scores else None for env in envs}


def _shown(value: Any) -> str:
    return show_setting("", value)[1:]


def _draw(study: Study, best: Trial, importances: Mapping[str, float]) -> Figure:
    """Draw each setting against the ranks, since scores from different stages do not compare."""
    ranked, keys = study.ranked(), list({**importances, **study.space})
    kinds = [next(iter(_MARKS)) if each is best else each.state for each in ranked]
    styles: dict[str, Style] = {
        kind: _MARKS[kind] | {"linestyle": ""} for kind in _MARKS if kind in kinds
    }
    with Page(Look(), bool(importances) + len(keys)) as page:
        panels = iter(page.axes)
        if importances:
            axes = next(panels)
            axes.barh(range(len(importances)), list(importances.values()), color=COLOURS[0])
            axes.set_yticks(range(len(importances)), list(importances))
            axes.invert_yaxis()
            axes.yaxis.grid(False)
            page.describe(axes, "What mattered", "importance", "")
        for key, axes in zip(keys, panels, strict=True):
            dimension = study.space[key]
            for rank, (each, kind) in enumerate(zip(ranked, kinds, strict=True), 1):
                axes.plot(dimension.sampled(each.settings[key]), rank, **styles[kind])
            _scale(axes, dimension.choices, getattr(dimension.distribution, "log", False))
            page.describe(axes, key, "", "rank in the search")
        page.finish(styles)
    return page.figure


def _scale(axes: Axes, choices: list[Any] | None, is_log: bool) -> None:
    axes.invert_yaxis()
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    if choices:
        labels = [_shown(choice) for choice in choices]
        slant: Style = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 30 else {}
        axes.set_xticks(range(len(choices)), labels, **slant)
        axes.set_xlim(-0.5, len(choices) - 0.5)
    elif is_log:
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        if high < 30 * low:  # too few powers of ten to label
            axes.xaxis.set_major_locator(
                LogLocator(subs=(1, 2, 5)) if high > 4 * low else MaxNLocator(3)
            )
        axes.xaxis.set_major_formatter("{x:g}")  # the usual one writes TeX, which is off
        axes.tick_params(axis="x", which="minor", labelbottom=False)
