"""Where a run's files lie, and who may write them."""

import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.runs.files import PARTIAL_SUFFIX

_DEFAULT_PARENT = Path("runs")
_RUN_FILES = (
    "run.json",  # first, so that a half-cleared folder is never taken for a run to resume
    "summary.json",
    "progress.csv",
    "evaluation.json",
    "[0-9]*.monitor.csv",
    "monitor.csv",
    "curve.png",
    "checkpoints/update-*",
    "checkpoints/best.pt",
    "events.out.tfevents.*",
)


def file_name(env_name: str) -> str:
    return re.sub(r"[^\w.+-]", "_", env_name)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / "run.json"
        self.summary = self.path / "summary.json"
        self.progress = self.path / "progress.csv"
        self.monitor = self.path / "0.monitor.csv"
        self.curve = self.path / "curve.png"
        self.checkpoints = self.path / "checkpoints"

    @classmethod
    def create_new(cls, config: Config) -> "RunFolder":
        name = f"{file_name(config.env_name)}-{file_name(config.algo)}-seed{config.seed}"
        name += time.strftime("-%Y%m%d-%H%M%S")
        _DEFAULT_PARENT.mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            path = _DEFAULT_PARENT / (name if attempt == 1 else f"{name}-{attempt}")
            try:
                path.mkdir()
                break
            except FileExistsError:
                continue
        return cls(path)

    def run_files(self) -> list[Path]:
        return [path for pattern in _RUN_FILES for path in sorted(self.path.glob(pattern))]

    def require_no_run(self) -> None:
        if found := self.run_files():
            raise UsageError(
                f"--log-dir {self.path} already holds a run ({found[0].name}). Choose another "
                "folder, go on with it with --resume, or replace it with --overwrite."
            )

    def remove_run(self) -> None:
        """Only the files that a run writes: whatever else is in the folder stays."""
        for path in self.run_files():
            path.unlink()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, however it ends."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"Another process is running in {self.path} and holds its lock. "
                "Wait for it, stop it, or choose another --log-dir."
            ) from None
        except OSError as error:
            raise UsageError(f"--log-dir: cannot write in {self.path}: {error.strerror}.") from None
        try:
            for folder in (self.path, self.checkpoints):
                for left_by_a_crash in folder.glob(f".*{PARTIAL_SUFFIX}"):
                    left_by_a_crash.unlink()
            yield
        finally:
            lock.release()


def latest_policy_path(config: Config) -> Path | None:
    if not config.save_dir:
        return None
    return (
        Path(config.save_dir).expanduser()
        / file_name(config.algo)
        / f"{file_name(config.env_name)}.pt"
    )


def require_writable_folders(config: Config) -> None:
    """Find out now, and not after the training."""
    policy = latest_policy_path(config)
    folders = {"--log-dir": Path(config.log_dir or _DEFAULT_PARENT).expanduser()}
    for flag, folder in (folders | ({"--save-dir": policy.parent} if policy else {})).items():
        require_writable(folder, flag)


def require_writable(folder: Path, flag: str) -> None:
    """The folder, or the place where it would be made."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"{flag}: {existing} is not a folder that can be written. Choose another.")
