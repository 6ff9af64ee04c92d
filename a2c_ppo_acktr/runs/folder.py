"""Where a run's files lie, and who may write them."""

import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.runs.files import set_aside
from a2c_ppo_acktr.runs.ownership import EVENTS, crash_leftovers, sort_run_files

_DEFAULT_PARENT = Path("runs")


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
        self.digests = self.path / "digests.bin"
        self.secrets = self.path / "secrets.json"
        self.trackers = self.path / "trackers.json"

    @classmethod
    def create_new(cls, config: Config) -> "RunFolder":
        name = f"{file_name(config.env_name)}-{file_name(config.algo)}-seed{config.seed}"
        name += time.strftime("-%Y%m%d-%H%M%S")
        _DEFAULT_PARENT.mkdir(exist_ok=True)
        for attempt in itertools.count(1):
            path = _DEFAULT_PARENT / (name if attempt == 1 else f"{name}-{attempt}")
            with suppress(FileExistsError):
                path.mkdir()
                break
        return cls(path)

    def run_files(self) -> list[Path]:
        """Ours, and other programs' that would be taken for a run's."""
        ours, foreign = sort_run_files(self.path)
        return ours + foreign

    def require_replaceable(self) -> list[Path]:
        """Return the files of our own run here. Refuse if another program's are in the way."""
        ours, foreign = sort_run_files(self.path)
        # Nothing writes over event files, and nothing of ours reads them.
        if in_the_way := [path for path in foreign if not path.match(EVENTS)]:
            names = [str(path.relative_to(self.path)) for path in in_the_way]
            listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
            raise UsageError(
                f"--log-dir {self.path} already holds a run's files that a2c-ppo cannot tell are "
                f"its own: {listed}. Not even --overwrite removes those. Move them away, or "
                "choose another folder."
            )
        return ours

    def require_resumable(self) -> None:
        """Refuse if another program's file has taken the place of one that a resume writes."""
        names = ("summary.json", "curve.png", "trackers.json", "digests.bin", "checkpoints/best.pt")
        for path in sort_run_files(self.path, names)[1]:
            raise UsageError(
                f"{path} is in the way: this run did not write it, or it is damaged. Move it away."
            )

    def make_way(self, *names: str) -> None:
        """Rename what another program has put under these names while the run was training."""
        for path in sort_run_files(self.path, names)[1]:
            set_aside(path, "is not this run's")

    def require_no_run(self) -> None:
        if found := self.require_replaceable():
            raise UsageError(
                f"--log-dir {self.path} already holds a run ({found[0].name}). Choose another "
                "folder, go on with it with --resume, or replace it with --overwrite."
            )

    def remove_run(self) -> None:
        """Only what a run provably wrote: whatever else is in the folder stays."""
        for path in self.require_replaceable():
            path.unlink()
        if events := sorted(self.path.glob(EVENTS)):
            warn(
                f"{events[0]} is another program's, so it stays, and TensorBoard will mix it "
                "with this run. Move it away to keep them apart."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, and remove what a crash left half written."""
        with take_lock(self.path / ".lock", "process", "--log-dir"):
            for path in crash_leftovers(self.path):
                path.unlink()
            yield


def take_lock(path: Path, rival: str, flag: str) -> AbstractContextManager[object]:
    """Lock a file without waiting, in the folder that ``flag`` names. A ``rival`` may hold it.

    The system drops the lock when its process ends, however it ends. Taking it would empty a
    file, so that is refused.
    """
    if path.is_file() and path.stat().st_size:
        raise UsageError(f"{path} is in the way, and a2c-ppo did not write it. Move it away.")
    try:
        return filelock.FileLock(path, timeout=0).acquire()  # which makes the folder
    except filelock.Timeout:
        raise UsageError(
            f"Another {rival} is running in {path.parent} and holds its lock. "
            f"Wait for it, stop it, or choose another {flag}."
        ) from None
    except OSError as error:
        raise UsageError(f"{flag}: cannot write in {path.parent}: {error.strerror}.") from None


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
