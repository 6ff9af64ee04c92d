"""Writes a suite's results: the table of its runs, the report and the plots."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.analysis.formats import render, to_csv
from a2c_ppo_acktr.analysis.groups import Group, group_runs
from a2c_ppo_acktr.analysis.report import Report, build_report
from a2c_ppo_acktr.analysis.runs import INFO, StoredRun, read_run
from a2c_ppo_acktr.analysis.scores import by_method, normalised, score_groups
from a2c_ppo_acktr.core.errors import eprint
from a2c_ppo_acktr.experiments import grid
from a2c_ppo_acktr.experiments.grid import Cell, Suite
from a2c_ppo_acktr.migrations.v1_files import has_results_without_receipts
from a2c_ppo_acktr.runs.files import set_aside
from a2c_ppo_acktr.runs.outputs import Output

_INFOS = (INFO, "evaluation/")
_PICTURES = [f"{name}.{kind}" for name in ("curves", "profile") for kind in ("png", "pdf")]
SUITE_FILES, SUITE_OWNER = ["results.csv", "report.md", *_PICTURES], "bench run"


def require_free_results(out: Path, names: Iterable[str], owner: str) -> None:
    """Refuse a folder in which a suite's or a search's results would replace another file."""
    for output in (Output(out / name, owner) for name in names):
        if not output.is_free() and has_results_without_receipts(out):
            set_aside(output.path, "may have been edited since an earlier release wrote it")
        output.require_free()


def write_results(suite: Suite) -> str:
    """Write the results of every run that fits the present suite, and return the report."""
    found = [
        None if grid.differences(each) or grid.edits(each) else read_run(each.folder)
        for each in suite.cells
    ]
    for cell, run in zip(suite.cells, found, strict=True):
        if run and not grid.is_evaluated(run, cell, suite.evaluation_episodes or 0):
            run.evaluation = {}  # by an earlier form of the suite
    groups = group_runs([run for run in found if run], same_code=True)
    report = _report(suite, groups, found.count(None))
    infos = [name for run in found if run for name in run.metrics if name.startswith(_INFOS)]
    rows = [
        _row(cell, run, dict.fromkeys(infos)) for cell, run in zip(suite.cells, found, strict=True)
    ]
    rows.sort(key=lambda row: (row["env_name"], row["variant"], row["seed"]))
    files = {"results.csv": to_csv(rows).encode(), "report.md": render(report, "markdown").encode()}
    files |= _pictures(groups)
    for name in _PICTURES:  # of an earlier form of the suite
        Output(suite.out / name, SUITE_OWNER).remove()
    for name, data in files.items():
        Output(suite.out / name, SUITE_OWNER).write(data)
    eprint(f"Wrote {', '.join(files)} in {suite.out}")
    return render(report, "text")


def _report(suite: Suite, groups: list[Group], missing: int) -> Report:
    metrics = ["training", "evaluation"] if suite.evaluation_episodes else ["training"]
    reports = [build_report(groups, metric) for metric in metrics]
    notes = [note for report in reports for note in report.notes]
    if missing:
        notes.append(f"{missing} of the suite's {len(suite.cells)} runs are still to come.")
    return Report([s for report in reports for s in report.sections], list(dict.fromkeys(notes)))


def _row(cell: Cell, run: StoredRun | None, infos: Iterable[str]) -> dict[str, Any]:
    summary = run.summary if run else {}
    kinds = ("training", "evaluation")
    scored = run if run and run.status != "failed" else None
    scores = {f"{kind}_return": scored.score(kind) if scored else None for kind in kinds}
    return {
        "env_name": cell.config.env_name,
        "variant": cell.variant,
        "seed": cell.config.seed,
        "status": run.status if run else "pending",
        "env_steps": run.steps if run else None,
        **{name: None if score is None else round(score, 4) for name, score in scores.items()},
        "weights_sha256": summary.get("weights_sha256"),
        **{name: scored.score(name) if scored else None for name in infos},
    }


def _pictures(groups: list[Group]) -> dict[str, bytes]:
    from a2c_ppo_acktr.analysis.figures import draw_curves, draw_profile
    from a2c_ppo_acktr.analysis.style import picture

    methods = by_method(score_groups(groups, "training"))
    figures = {"curves": draw_curves(groups)} if methods else {}
    if len(methods) > 1 and (scaled := normalised(methods, None)):
        figures["profile"] = draw_profile(scaled)
    parts = (name.split(".") for name in _PICTURES)
    return {
        f"{stem}.{kind}": picture(figures[stem], kind) for stem, kind in parts if stem in figures
    }
