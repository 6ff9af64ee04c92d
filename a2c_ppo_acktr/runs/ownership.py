"""Tells the files that a run wrote from other programs' files of the same names.

One rule holds for every writer in the package: a file is replaced or removed only by the owner
that provably wrote it. A name proves nothing, since ``progress.csv`` and ``best.pt`` are
everybody's. In a run folder the proof is in the file. Elsewhere it is a receipt: see
``outputs.py``.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.files import WRITER, read_json, read_text
from a2c_ppo_acktr.migrations.v1_files import is_unsigned_run_file
from a2c_ppo_acktr.runs.files import PARTIAL_SUFFIX

SIGNATURE = {"writer": WRITER}  # in the Monitor file's first line, and in some JSON files
EVENTS, EVENTS_SUFFIX = "events.out.tfevents.*", f".{WRITER}"
DIGESTS_HEADER = f"{WRITER} digests\n".encode()
NUMBERED = "update-" + "[0-9]" * 12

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


def _is_monitor(path: Path, _: _Manifest) -> bool:
    return bool(re.search(rf"writer\W+{WRITER}", read_text(path).partition("\n")[0]))


def _is_curve(path: Path, manifest: _Manifest) -> bool:
    return bool(manifest) and f"Software\0{WRITER}".encode() in _head(path)


def _is_checkpoint(path: Path, _: _Manifest) -> bool:
    """Torch stores the pickle first and uncompressed, and these keys lead it."""
    return bool(re.search(rb"(?s)data\.pkl.{,200}format_version.{,40}config", _head(path)))


def _is_numbered(path: Path, manifest: _Manifest) -> bool:
    """Beside our run.json the name will do, since a damaged one has nothing else to show."""
    return bool(manifest) or _is_checkpoint(path, manifest)


_PROOFS: dict[str, Callable[[Path, _Manifest], bool]] = {
    # First, so that a half-cleared folder is never taken for a run to resume.
    "run.json": lambda _, manifest: bool(manifest),
    "summary.json": partial(_has_keys, {"status", "env_steps", "weights_sha256", "engine"}),
    "progress.csv": _is_progress,
    "evaluation.json": partial(_has_keys, {"returns", "weights_sha256"}),
    "trackers.json": _is_signed,
    "digests.bin": lambda path, _: _head(path).startswith(DIGESTS_HEADER),
    "secrets.json": _is_signed,
    "[0-9]*.monitor.csv": _is_monitor,
    "monitor.csv": _is_monitor,
    "curve.png": _is_curve,
    f"checkpoints/{NUMBERED}.pt": _is_numbered,
    f"checkpoints/{NUMBERED}.damaged": _is_numbered,
    "checkpoints/best.pt": _is_checkpoint,
    "checkpoints/last.pt": _is_checkpoint,
    f"checkpoints/best-{NUMBERED}.pt": _is_checkpoint,
    EVENTS: lambda path, _: path.name.endswith(EVENTS_SUFFIX),
}
_UNREADABLE = (UsageError, OSError, LookupError, TypeError, ValueError)


def sort_run_files(folder: Path, names: Iterable[str] = _PROOFS) -> tuple[list[Path], list[Path]]:
    """Of the files that bear these names of a run's files, return ours, and the others."""
    manifest: _Manifest = {}
    with suppress(*_UNREADABLE):
        found = read_json(folder / "run.json")
        if "format_version" in found and WRITER in found["versions"]:
            manifest = found
    ours: list[Path] = []
    foreign: list[Path] = []
    for pattern in names:
        for path in sorted(folder.glob(pattern)):
            is_ours = False
            with suppress(*_UNREADABLE):
                is_ours = _needs_no_proof(path, manifest) or _PROOFS[pattern](path, manifest)
            (ours if is_ours else foreign).append(path)
    return ours, foreign


def _needs_no_proof(path: Path, manifest: _Manifest) -> bool:
    """Return whether a crash of our run left the file empty, or an earlier release wrote it."""
    head = _head(path)
    return bool(manifest) and (not head or is_unsigned_run_file(path.name, head, manifest))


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
