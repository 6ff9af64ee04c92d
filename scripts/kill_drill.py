"""A fault drill: runs are killed again and again, and must end as unbroken ones do.

Each life of a run is forked from this process, which has paid for the imports once.
"""

import csv
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from a2c_ppo_acktr.core.errors import RunError
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.policy.actor_critic import torch_threads
from a2c_ppo_acktr.runs.folder import RunFolder

# Starts a run, or goes on with it, given its folder and its number of workers.
Scenario = Callable[[Path, int], object]

_WORKER_ODDS = {0: 7, 1: 2, 2: 1}
_MOST_CHECKPOINTS_IN_A_LIFE = 3
_MOST_SECONDS_OF_SILENCE = 900  # compiling may take minutes on a busy machine
_COLUMNS = {
    "kills": "Kills",
    "in_a_write": "In a write",
    "same": "Ended the same",
    "runs": "Runs",
    "resumes": "Resumes",
    "exact": "Shown exact",
    "unknown": "Not known",
}


class _Outcome(NamedTuple):
    weights: str
    episodes: list[dict[str, str]]
    progress: list[dict[str, str]]


def kill_and_resume(
    scenarios: Mapping[str, Scenario], kills: int, seed: int, warm_up: Callable[[Path], object]
) -> bool:
    """Share the kills out in order. ``warm_up`` runs here, so that no life imports or compiles."""
    totals: Counter[str] = Counter()
    width = max(map(len, [*scenarios, "All"]))

    def show(name: str, cells: Mapping[str, Any]) -> None:
        row = (f"{cells[key]:>{len(title)}}" for key, title in _COLUMNS.items())
        print(name.ljust(width), *row, sep="  ", flush=True)

    parent = Path(tempfile.mkdtemp(prefix="kills-"))
    with torch_threads(1):  # OpenMP's threads, once started, would hang a fork
        warm_up(parent / "warm-up")
    show("", _COLUMNS)
    failed = False
    for index, (name, scenario) in enumerate(list(scenarios.items())[:kills]):
        counts: Counter[str] = Counter()
        quota, generator = len(range(index, kills, len(scenarios))), random.Random(f"{seed} {name}")
        try:
            _Drill(scenario, parent / name, generator, counts).run(quota)
        except RunError as error:
            failed = True
            print(f"{name} FAILED: {error}", flush=True)
        show(name, counts)
        totals += counts
    show("All", totals)
    print(
        f"{totals['same']} of {totals['kills']} kills ended as the unbroken run did; "
        f"{totals['in_a_write']} were inside a checkpoint write."
    )
    if failed:
        print(f"The runs are kept in {parent}.")
    else:
        shutil.rmtree(parent)
    return not failed


class _Drill:
    def __init__(
        self, scenario: Scenario, parent: Path, generator: random.Random, counts: Counter[str]
    ) -> None:
        self._scenario, self._parent, self._random = scenario, parent, generator
        self._counts, self._workers = counts, 0
        parent.mkdir()

    def run(self, quota: int) -> None:
        """Spend the quota of kills. A run that ends before that is compared, and another begins."""
        unbroken, counts = RunFolder(self._parent / "unbroken"), self._counts
        with self._life(unbroken) as life:
            times = [time.monotonic() for _ in life.milestones()]
            life.require_success()
        if len(times) <= _MOST_CHECKPOINTS_IN_A_LIFE + 2:
            raise RunError("The run has too few checkpoints. Raise --num-env-steps.")
        interval = statistics.median(later - earlier for earlier, later in pairwise(times))
        expected = _outcome(unbroken)
        while counts["kills"] < quota:
            counts["runs"] += 1
            broken = RunFolder(self._parent / f"broken-{counts['runs']}")
            while counts["kills"] < quota and self._kill(broken, interval):
                counts["kills"] += 1
            if not broken.summary.exists():
                with self._life(broken) as life:
                    list(life.milestones())
                    life.require_success()
            resumes = read_json(broken.manifest)["resumes"]
            verdicts = Counter(each["exact"] for each in resumes)
            counts.update(resumes=len(resumes), exact=verdicts[True], unknown=verdicts[None])
            found = _outcome(broken)
            if differing := [
                k for k in _Outcome._fields if getattr(found, k) != getattr(expected, k)
            ]:
                raise RunError(f"{broken.path} differs in its {' and '.join(differing)}.")
            if verdicts[False]:
                raise RunError(f"{broken.path} ended the same, but calls a resume inexact.")
            counts["same"] = counts["kills"]

    def _kill(self, folder: RunFolder, interval: float) -> bool:
        """Return whether the kill landed: on a living process, and before the run had ended."""
        checkpoints = self._random.randint(0, _MOST_CHECKPOINTS_IN_A_LIFE)
        in_a_write = self._random.random() < 1 / 3
        with self._life(folder, 1 + checkpoints if in_a_write else 0) as life:
            for passed, _ in enumerate(life.milestones()):
                if passed == checkpoints and not in_a_write:
                    time.sleep(self._random.uniform(0, interval))
                    life.process.kill()
                    break
            life.process.join()
            if life.process.exitcode != -signal.SIGKILL:
                life.require_success()
        if folder.summary.exists():
            return False
        self._counts["in_a_write"] += any(folder.checkpoints.glob(".*"))
        return True

    @contextmanager
    def _life(self, folder: RunFolder, fatal_write: int = 0) -> Iterator["_Life"]:
        """Start the run's next process. Few have workers, which cost more than all the rest."""
        life = _Life(self._scenario, folder, self._workers, fatal_write)
        (self._workers,) = self._random.choices(list(_WORKER_ODDS), list(_WORKER_ODDS.values()))
        try:
            yield life
        finally:
            life.close()


class _Life:
    """One process of a run. It kills itself in its ``fatal_write``-th write of a checkpoint."""

    def __init__(
        self, scenario: Scenario, folder: RunFolder, workers: int, fatal_write: int
    ) -> None:
        self._folder, self._log = folder, folder.path.with_suffix(".log")
        self._fatal_write, self._writes = fatal_write, 0
        context = multiprocessing.get_context("fork")
        self._news, report = context.Pipe(duplex=False)
        self.process = context.Process(target=self._live, args=(scenario, workers, report))
        self.process.start()
        report.close()

    def milestones(self) -> Iterator[None]:
        """Yield when the run has begun, and then at each checkpoint, until the process ends."""
        with suppress(EOFError):
            while self._news.poll(_MOST_SECONDS_OF_SILENCE):
                self._news.recv_bytes()
                yield
            raise RunError(f"A run hangs. Its output is in {self._log}.")

    def require_success(self) -> None:
        self.process.join()
        if self.process.exitcode:
            output = self._log.read_text(errors="replace")[-2000:]
            raise RunError(
                f"A run failed by itself, with status {self.process.exitcode}:\n{output}"
            )

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.process.close()
        self._news.close()

    def _live(self, scenario: Scenario, workers: int, report: Connection) -> None:
        with self._log.open("w") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        # What a fork shares and a new process would not, and so might hide a fault.
        random.seed()
        np.random.seed()
        torch.seed()
        for _ in range(random.randrange(8)):
            os.open(os.devnull, os.O_RDONLY)  # shifts the descriptors that the run will get

        def watch(event: str, arguments: tuple[Any, ...]) -> None:
            if event != "os.rename":
                return
            target = Path(os.fsdecode(arguments[1]))
            if target.parent == self._folder.checkpoints:
                self._writes += 1
                if self._writes == self._fatal_write:  # the file is written, and not yet in place
                    os.kill(os.getpid(), signal.SIGKILL)
            if target == self._folder.manifest or target.match("checkpoints/update-*"):
                report.send_bytes(b"")

        sys.addaudithook(watch)
        scenario(self._folder.path, workers)


def _outcome(folder: RunFolder) -> _Outcome:
    def without_times(path: Path, skipped: int) -> list[dict[str, str]]:
        rows = csv.DictReader(path.read_text().splitlines()[skipped:])
        return [{k: v for k, v in row.items() if k != "t" and "second" not in k} for row in rows]

    weights = read_json(folder.summary)["weights_sha256"]
    return _Outcome(weights, without_times(folder.monitor, 1), without_times(folder.progress, 0))
