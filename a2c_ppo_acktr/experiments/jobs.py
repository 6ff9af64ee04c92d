"""Runs each job in a process of its own, here or on Ray, so that a crash ends nothing else."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from a2c_ppo_acktr.core.errors import UsageError, missing_extra, warn

GRACE_SECONDS = 60.0  # for a run to end its update and leave a checkpoint
POLL_SECONDS = 0.1
SURVEY = ".suite.gpus"  # the file in which the check tells the suite about GPUs
ERROR_MARK = "\nerror: "
# Exit statuses of a job. Success is not 0, which an environment may exit with halfway.
DONE, REFUSED, DIVERGED = 100, 2, 101
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_TAIL_BYTES = 20_000
_CONNECT_SECONDS = 10


class JobSpec(NamedTuple):
    task: str  # "check" or "run"; see work.py
    arguments: dict[str, Any]
    log: str | None = None
    threads: int = 1
    cores: int = 1
    gpus: int = 0
    gpu_number: int | None = None  # on this machine, among the visible ones: the one to use
    working_folder: str | None = None
    module_folders: tuple[str, ...] = ()  # where the suite itself would find the user's modules


class JobResult(NamedTuple):
    status: int
    error: str | None


class Job(Protocol):
    def poll(self) -> JobResult | None:
        """Return how the job ended, or None while it runs."""

    def stop(self) -> None:
        """Ask it to leave a checkpoint and end."""

    def kill(self) -> None: ...


class LocalJob:
    def __init__(self, spec: JobSpec, hide_gpus: bool = False) -> None:
        self._log = Path(spec.log).open("a+b") if spec.log else tempfile.TemporaryFile()  # noqa: SIM115
        self._start = self._log.tell()
        self._outcome: JobResult | None = None
        folder = spec.working_folder
        variables = dict.fromkeys(_THREAD_VARIABLES, str(spec.threads))
        # With -P, the very modules that we see.
        variables["PYTHONPATH"] = os.pathsep.join([*sys.path, *spec.module_folders])
        if hide_gpus:
            variables[_VISIBLE_GPUS] = ""
        elif (number := spec.gpu_number) is not None:
            visible = os.environ.get(_VISIBLE_GPUS)
            variables[_VISIBLE_GPUS] = visible.split(",")[number] if visible else str(number)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.work"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            cwd=folder if folder and Path(folder).is_dir() else None,
            env=os.environ | variables,
            start_new_session=True,  # Ctrl-C reaches only the suite, which stops each run once
        )
        assert self._process.stdin is not None
        self._input = self._process.stdin
        with suppress(BrokenPipeError):  # it has died already, and poll will say how
            self._input.write(json.dumps(spec._asdict()).encode() + b"\n")

    def poll(self) -> JobResult | None:
        if self._outcome is None and self._process.poll() is not None:
            self.kill()  # whatever it left behind
        return self._outcome

    def stop(self) -> None:
        self._input.close()

    def kill(self) -> None:
        if self._outcome is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            status = self._process.wait()
            self._outcome = JobResult(status, None if status == DONE else self._explain(status))
            self._input.close()
            self._log.close()

    def _explain(self, status: int) -> str:
        self._log.seek(max(self._start, self._log.seek(0, os.SEEK_END) - _TAIL_BYTES))
        _, mark, message = self._log.read().decode(errors="replace").rpartition(ERROR_MARK)
        if mark and status > 0:
            return message.strip()
        if status < 0:
            return f"Its process was ended by signal {-status} ({signal.strsignal(-status)})."
        return f"Its process exited with status {status} before its work was done."


def wait_for(job: Job) -> JobResult:
    try:
        while (result := job.poll()) is None:
            time.sleep(POLL_SECONDS)
        return result
    finally:
        stop_all([job])


def stop_all(jobs: Collection[Job]) -> None:
    """Stop the jobs. Kill those that are left after the grace period, or another Ctrl-C."""
    deadline = time.monotonic() + GRACE_SECONDS
    try:
        for job in jobs:
            job.stop()
        while any(job.poll() is None for job in jobs) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
    finally:
        for job in jobs:
            job.kill()


@contextmanager
def ray_jobs(address: str) -> Iterator[Callable[[JobSpec], Job]]:
    """Join a cluster that is already running, and yield what starts a job on it."""
    if not find_spec("ray"):
        raise missing_extra("--ray", "ray")
    if address != "auto":
        _require_listener(address)
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise UsageError(f"--ray {address}: {error}") from None
    signal.signal(signal.SIGTERM, handler)  # Ray puts in its own, which would not stop the runs
    try:
        yield _RayJob
    finally:
        ray.shutdown()


def ray_gpus() -> int:
    """Return the number of GPUs in the cluster."""
    import ray

    return int(ray.cluster_resources().get("GPU", 0))


def ray_capacity(cores: int, gpus: int) -> int:
    """Return how many jobs of this size the cluster can run at once."""
    import ray

    has = ray.cluster_resources()
    return int(min(has.get(kind, 0) // n for kind, n in (("CPU", cores), ("GPU", gpus)) if n))


class _RayJob:
    def __init__(self, spec: JobSpec) -> None:
        import ray

        self._outcome: JobResult | None = None
        if not any(
            node["Resources"].get("CPU", 0) >= spec.cores
            and node["Resources"].get("GPU", 0) >= spec.gpus
            for node in ray.nodes()
        ):
            warn(f"No node has {spec.cores} CPU(s) and {spec.gpus} GPU(s). Waiting for one.")
        self._task = ray.remote(num_cpus=spec.cores, num_gpus=spec.gpus)(_on_node).remote(spec)

    def poll(self) -> JobResult | None:
        import ray

        if self._outcome is None and ray.wait([self._task], timeout=0)[0]:
            try:
                self._outcome = ray.get(self._task)
            except ray.exceptions.RayError as error:
                self._outcome = JobResult(1, f"Ray could not run it.\n{error}")
        return self._outcome

    def stop(self) -> None:
        self._cancel(force=False)

    def kill(self) -> None:
        self._cancel(force=True)

    def _cancel(self, force: bool) -> None:
        import ray

        if self.poll() is None:
            ray.cancel(self._task, force=force)


def _on_node(spec: JobSpec) -> JobResult:
    try:
        # Ray shows every GPU to a task that reserved none, and --device auto would take the first.
        job = LocalJob(spec, hide_gpus=not spec.gpus)
    except OSError as error:
        return JobResult(
            1, f"{socket.gethostname()}: {error}. Choose an --out that all nodes share."
        )
    return wait_for(job)  # a cancellation arrives in there as KeyboardInterrupt


def _require_listener(address: str) -> None:
    """Refuse an address where nothing answers, which Ray would keep trying for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise UsageError(
            f"--ray must be HOST:PORT, ray://HOST:PORT or auto, not {address!r}."
        ) from None
    except OSError as error:
        raise UsageError(
            f"--ray {address}: nothing answers there ({error}). Start it with `ray start --head`."
        ) from None
