"""Turns cells into jobs, and keeps a number of them running, for a suite or a search."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.config.defaults import suits_a_gpu
from a2c_ppo_acktr.config.schema import Config, settings_of
from a2c_ppo_acktr.core.errors import UsageError, eprint, warn
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.core.secrets import find_secrets, replace_secrets
from a2c_ppo_acktr.experiments import grid
from a2c_ppo_acktr.experiments.grid import Cell
from a2c_ppo_acktr.experiments.jobs import (
    POLL_SECONDS,
    REFUSED,
    SURVEY,
    Job,
    JobResult,
    JobSpec,
    LocalJob,
    ray_capacity,
    ray_gpus,
    ray_jobs,
    stop_all,
    wait_for,
)
from a2c_ppo_acktr.runs.folder import require_writable, take_lock

Stretch = tuple[Cell, int | None]  # and the steps at which it pauses, if before its end


@dataclass
class Launcher:
    start: Callable[[JobSpec], Job]
    marker: Path  # a file that every node must see
    is_local: bool
    evaluation_episodes: int | None
    gpus: int = 0  # that the runs can use; ``check`` finds this and the next
    screens: Sequence[str] = ()  # the environments that have them

    def capacity(self, cells: Sequence[Cell]) -> int:
        """Return how many runs like these fill the cores, or the GPUs if they take one each."""
        cores = max(_cores(cell.config) for cell in cells)
        gpus = max(self._takes_gpu(cell.config) for cell in cells)
        if not self.is_local:
            return max(ray_capacity(cores, gpus), 1)
        most = usable_cores() // cores
        return max(min(most, self.gpus) if gpus else most, 1)

    def check(self, configs: Mapping[str, Sequence[Config]]) -> None:
        """Refuse a name if none of its configurations would start.

        This is done where the runs will be, since the simulators may be only there. A crash is
        left to the runs.
        """
        eprint(f"Checking {len(configs)} configuration(s)")
        settings = {
            name: [_job_settings(config, num_workers=0) for config in alternatives]
            for name, alternatives in configs.items()
        }
        arguments: dict[str, Any] = {"configs": settings, "marker": str(self.marker.absolute())}
        arguments["gpus"] = None if self.is_local else ray_gpus()
        gpus = max(self._takes_gpu(config) for each in configs.values() for config in each)
        result = wait_for(self.start(_spec("check", arguments, gpus=gpus)))
        if result.status == REFUSED:
            raise UsageError(result.error)
        survey = self.marker.with_name(SURVEY)
        if found := read_json(survey, missing_ok=True):
            self.gpus, self.screens = found["gpus"], found["screens"]
            survey.unlink()

    def run(
        self,
        next_stretch: Callable[[], Stretch | None],
        conclude: Callable[[Cell, JobResult], None],
        jobs: int,
    ) -> None:
        """Keep ``jobs`` running until nothing is next, and tell ``conclude`` how each ends."""
        running: dict[Job, Cell] = {}
        numbers: dict[Job, int | None] = {}  # of the GPU that each was given
        is_alone = jobs == 1 and self.is_local  # then its workers may have the other cores
        try:
            while True:
                while len(running) < jobs and (stretch := next_stretch()):
                    grid.record(stretch[0])
                    taken = [numbers[job] for job in running]
                    spec = self._run_spec(*stretch, is_alone, taken)
                    job = self.start(spec)
                    running[job], numbers[job] = stretch[0], spec.gpu_number
                if not running:
                    return
                ended = [(job, result) for job in running if (result := job.poll())]
                for job, result in ended:
                    cell = running.pop(job)
                    if result.error is not None:
                        grid.record(cell, result.error)
                    conclude(cell, result)
                if not ended:
                    time.sleep(POLL_SECONDS)
        except KeyboardInterrupt:
            eprint("\nStopping; the same command goes on from here. Ctrl-C again stops at once.")
            raise
        finally:
            stop_all(running)

    def _run_spec(
        self, cell: Cell, until: int | None, is_alone: bool, taken: list[int | None]
    ) -> JobSpec:
        config, folder = cell.config, cell.folder.absolute()
        workers = config.num_workers if is_alone else config.num_workers or 0
        settings = _job_settings(config, log_dir=str(folder), resume=True, num_workers=workers)
        is_dealt = self.is_local and self._takes_gpu(config) and ":" not in config.device
        number = min(range(self.gpus), key=taken.count, default=None) if is_dealt else None
        return _spec(
            "run",
            {"settings": settings, "until": until, "episodes": self.evaluation_episodes},
            log=str(folder / grid.OUTPUT),
            threads=config.num_threads or 1,
            cores=_cores(config),
            gpus=self._takes_gpu(config),
            gpu_number=number,
        )

    def _takes_gpu(self, config: Config) -> int:
        if config.device != "auto":
            return int(config.device.startswith("cuda"))
        return int(self.gpus > 0 and suits_a_gpu(config, config.env_name in self.screens))


@contextmanager
def launching(out: Path, ray: str | None, evaluation_episodes: int | None) -> Iterator[Launcher]:
    """Hold the folder, and the connection to Ray if it has an address."""
    require_writable(out, "--out")
    if ray == "":
        warn("--ray has an empty address, so the runs stay on this machine.")
    with ExitStack() as stack:
        start = stack.enter_context(ray_jobs(ray)) if ray else LocalJob
        yield Launcher(start, stack.enter_context(_locked(out)), not ray, evaluation_episodes)


@contextmanager
def _locked(out: Path) -> Iterator[Path]:
    """Lock the folder, and remove it afterwards if it is new and nothing was written."""
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    path = out / ".suite.lock"
    with take_lock(path, "suite", "--out"):
        try:
            yield path
        finally:
            if made and list(out.iterdir()) == [path]:
                path.unlink()
                for folder in made:
                    if not any(folder.iterdir()):
                        folder.rmdir()


def _job_settings(config: Config, **changes: Any) -> dict[str, Any]:
    chosen = {k: v for k, v in grid.as_asked(config).items() if k not in config.automatic}
    chosen = replace_secrets(chosen, find_secrets(settings_of(config)).get)  # they go by a pipe
    return chosen | changes | {"given": sorted(config.given)}


def _spec(task: str, arguments: dict[str, Any], **needs: Any) -> JobSpec:
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = tuple(str(Path(each).absolute()) for each in given)
    return JobSpec(task, arguments, working_folder=str(Path.cwd()), module_folders=folders, **needs)


def _cores(config: Config) -> int:
    return max(config.num_threads or 1, config.num_workers or 0)
