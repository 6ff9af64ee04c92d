"""Converts the JSON files of format 1: ``run.json``, ``cell.json`` and ``search.json``."""

from typing import Any

from a2c_ppo_acktr.core.secrets import hide_secrets
from a2c_ppo_acktr.migrations.v1_settings import convert_config, convert_settings

_REPLACED_ENGINES = {"fused": "fused", "compiled": "Inductor"}


def _complete_run(run: dict[str, Any]) -> None:
    """Add the keys that the earliest runs did not record."""
    run["resumes"] = run.get("resumes") or []
    run.setdefault("unused_settings", [])
    run.setdefault("driven_by_script", False)
    run |= {"id": str(run.get("started")), "final_updates": [], "signatures": []}
    for process in (run, *run["resumes"]):
        process.setdefault("ranks", 1)
        process.setdefault("callbacks", [])
        process.setdefault("code", {})


def _name_replaced_engines(run: dict[str, Any]) -> None:
    """Mark each process that trained on an engine whose rounding can no longer be repeated."""
    engine = run["config"].get("engine")
    for process in reversed((run, *run["resumes"])):
        if engine in _REPLACED_ENGINES:
            process["replaced_engine"] = _REPLACED_ENGINES[engine]
        engine = process.get("changes", {}).get("engine", [engine])[0]


def _convert_changes(run: dict[str, Any]) -> None:
    """Convert the old and the new value of each setting that a resume changed."""
    for resume in run["resumes"]:
        old, new = (
            {name: pair[side] for name, pair in resume["changes"].items()} for side in (0, 1)
        )
        convert_settings(old)
        convert_settings(new)
        resume["changes"] = {name: [old[name], new[name]] for name in old}


def _hide_recorded_secrets(run: dict[str, Any]) -> None:
    """Hide the secrets in the run's history. Those in ``config`` stay, for a resume to use."""
    for process in (run, *run["resumes"]):
        for name in process.keys() & {"command", "changes"}:
            process[name] = hide_secrets(process[name])


def _convert_plan(search: dict[str, Any]) -> None:
    """Convert the settings of the suite file that a search began with."""
    plan = search["plan"] = hide_secrets(search["plan"])
    for settings in (plan["settings"], *plan["overrides"].values()):
        convert_settings(settings)


def _complete_cell(cell: dict[str, Any]) -> None:
    """Let the suite that this cell belongs to go on with the defaults that it began with."""
    cell["has_former_defaults"] = True
    cell.setdefault("code", {})  # no fingerprints were recorded, so no edit makes it stale


RUN = [
    _complete_run,
    _name_replaced_engines,
    _convert_changes,
    _hide_recorded_secrets,
    convert_config,
]
CELL = [_complete_cell, convert_config]
SEARCH = [_convert_plan]
