"""Recognises the files that releases of format 1 wrote without signing them."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.core.files import read_json

_MONITOR = re.compile(rb'#(\{"t_start": [\d.]+, "env_id": "[^"]*"\})\nr,l,t[,\n]')
_SECONDS_TO_OPEN_THE_LOGS = 30


def is_unsigned_run_file(name: str, head: bytes, manifest: dict[str, Any]) -> bool:
    """Return whether the earliest release wrote this file, beside the ``run.json`` that is given.

    ``head`` is the start of the file. Later releases sign these files, and record ``code``.
    """
    if name == "0.monitor.csv" and (found := _MONITOR.match(head)):
        about, processes = json.loads(found[1]), [manifest, *manifest.get("resumes", ())]
        starts = (datetime.fromisoformat(each["started"]).timestamp() for each in processes)
        return about["env_id"] == manifest["config"]["env_name"] and any(
            0 <= about["t_start"] - start < _SECONDS_TO_OPEN_THE_LOGS for start in starts
        )
    if name == "curve.png":
        return not manifest.get("code") and b"Software\0Matplotlib" in head
    tags = (b"env_steps", b"wall_seconds", b"collect_seconds")
    return name.startswith("events.out.") and all(tag in head for tag in tags)


def has_results_without_receipts(out: Path) -> bool:
    """Return whether a suite or a search of format 1 ran in ``out``."""
    return any("format_version" not in read_json(path) for path in out.rglob("cell.json"))
