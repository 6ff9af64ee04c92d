"""Tells the files that a run wrote from other programs' files of the same names.

A name proves nothing: Monitor files, ``progress.csv`` and ``best.pt`` are everybody's.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.files import WRITER, read_json, read_text
from a2c_ppo_acktr.runs.files import PARTIAL_SUFFIX

SIGNATURE = {"writer": WRITER}  # in the Monitor file's first line, and in trackers.json
EVENTS, EVENTS_SUFFIX = "events.out.tfevents.*", f".{WRITER}"
NUMBERED = "update-" + "[0-9]" * 12

_UNSIGNED_MONITOR = re.compile(rb'#(\{"t_start": [\d.]+, "env_id": ".*"\})\nr,l,t[,\n]')
_SECONDS_TO_OPEN_THE_LOGS = 30
_Manifest = dict[str, Any]  # empty unless run.json is ours


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16_384)


def _has_keys(keys: set[str], path: Path, _: _Manifest) -> bool:
    return keys <= read_json(path).keys()


def _is_signed(path: Path, _: _Manifest) -> bool:
    return SIGNATURE.items() <= read_json(path).items()


def _is_progress(path: Path, _: _Manifest) -> bool:
    names = set(re.findall(r"\w+", read_text(path).partition("\n")[0]))
    return {"update", "env_steps", "wall_seconds", "collect_seconds", "update_seconds"} <= names


def _is_monitor(path: Path, manifest: _Manifest) -> bool:
    """One without the signature must be untouched, and have begun when the run did."""
    found = _UNSIGNED_MONITOR.match(_head(path))
    if found and manifest and path.name == "0.monitor.csv" and WRITER.encode() not in found[1]:
        about, processes = json.loads(found[1]), [manifest, *manifest.get("resumes", ())]
        starts = (datetime.fromisoformat(each["started"]).timestamp() for each in processes)
        return about["env_id"] == manifest["config"]["env_name"] and any(
            0 <= about["t_start"] - start < _SECONDS_TO_OPEN_THE_LOGS for start in starts
        )
    return bool(re.search(rf"writer\W+{WRITER}", read_text(path).partition("\n")[0]))


def _is_curve(path: Path, manifest: _Manifest) -> bool:
    """Runs whose manifest lacks ``code`` did not sign it."""
    software = WRITER if "code" in manifest else "Matplotlib"
    signs = (f"Software\0{each}".encode() for each in (WRITER, software))
    return bool(manifest) and any(each in _head(path) for each in signs)


def _is_checkpoint(path: Path, _: _Manifest) -> bool:
    """Torch stores the pickle first and uncompressed, and these keys lead it."""
    return bool(re.search(rb"(?s)data\.pkl.{,200}format_version.{,40}config", _head(path)))


def _is_numbered(path: Path, manifest: _Manifest) -> bool:
    """Beside our run.json the name will do, since a damaged one has nothing else to show."""
    return bool(manifest) or _is_checkpoint(path, manifest)


def _is_events(path: Path, manifest: _Manifest) -> bool:
    tags = (b"env_steps", b"wall_seconds", b"collect_seconds")
    return path.name.endswith(EVENTS_SUFFIX) or (
        bool(manifest) and all(tag in _head(path) for tag in tags)
    )


_PROOFS: dict[str, Callable[[Path, _Manifest], bool]] = {
    # First, so that a half-cleared folder is never taken for a run to resume.
    "run.json": lambda _, manifest: bool(manifest),
    "summary.json": partial(_has_keys, {"status", "env_steps", "weights_sha256", "engine"}),
    "progress.csv": _is_progress,
    "evaluation.json": partial(_has_keys, {"returns", "weights_sha256"}),
    "trackers.json": _is_signed,
    "[0-9]*.monitor.csv": _is_monitor,
    "monitor.csv": _is_monitor,
    "curve.png": _is_curve,
    f"checkpoints/{NUMBERED}.pt": _is_numbered,
    f"checkpoints/{NUMBERED}.damaged": _is_numbered,
    "checkpoints/best.pt": _is_checkpoint,
    EVENTS: _is_events,
}
_UNREADABLE = (UsageError, OSError, LookupError, TypeError, ValueError)


def sort_run_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """Of the files that bear a run's names, return ours, and the others."""
    manifest: _Manifest = {}
    with suppress(*_UNREADABLE):
        found = read_json(folder / "run.json")
        if "format_version" in found and WRITER in found["versions"]:
            manifest = found
    ours: list[Path] = []
    foreign: list[Path] = []
    for pattern, proof in _PROOFS.items():
        for path in sorted(folder.glob(pattern)):
            is_ours = False
            with suppress(*_UNREADABLE):
                left_empty = bool(manifest) and path.stat().st_size == 0  # by a crash
                is_ours = path.is_file() and (left_empty or proof(path, manifest))
            (ours if is_ours else foreign).append(path)
    return ours, foreign


def crash_leftovers(folder: Path) -> list[Path]:
    """What ``staged`` was writing, when its process was killed, to become one of a run's files."""
    return [
        path
        for pattern in map(Path, _PROOFS)
        for path in (folder / pattern.parent).glob(f".{pattern.name}.*{PARTIAL_SUFFIX}")
        if (staged := re.fullmatch(rf"\.(.+)\.\d+{PARTIAL_SUFFIX}", path.name))
        and Path(staged[1]).match(pattern.name)
        and path.is_file()
    ]
