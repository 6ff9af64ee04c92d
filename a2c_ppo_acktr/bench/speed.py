"""Times us and a peer in turn, so that a machine's changing moods fall on both."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import psutil

from a2c_ppo_acktr.bench.workloads import WORKLOADS
from a2c_ppo_acktr.config.files import to_toml
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core.errors import RunError

POOL = "pool"
_SECONDS_BETWEEN_SAMPLES = 1.0
_RUN_BY_SBX = ("W1", "W2", "W3")  # it has no A2C, and no PPO on images


@dataclass
class Comparison:
    workload: str
    title: str
    peer: str | None
    our_rates: list[float] = field(default_factory=list)
    peer_rates: list[float] = field(default_factory=list)
    sbx_rates: list[float] = field(default_factory=list)
    limit: float | None = None  # see limit.py
    peak_bytes: int = 0  # ours, over all processes

    @property
    def ratio(self) -> float | None:
        if not self.peer_rates:
            return None
        return statistics.median(self.our_rates) / statistics.median(self.peer_rates)


def compare(
    names: Sequence[str], repeats: int, length: float, device: str, with_peer: bool
) -> Iterator[Comparison]:
    for name in names:
        workload = WORKLOADS["W3" if name == POOL else name]
        if name == POOL:
            result = Comparison(name, "16 HalfCheetahs, no learning", "AsyncVectorEnv")
            kinds, updates = ("pool", "async_vector_env"), (workload.our_updates, 15)
        else:
            result = Comparison(name, workload.title, "Stable-Baselines3")
            kinds = ("ours", "stable_baselines3")
            updates = (workload.our_updates, workload.peer_updates)
        result.peer = result.peer if with_peer else None
        for repeat in range(repeats):
            print(f"{name}: round {repeat + 1} of {repeats}", file=sys.stderr, flush=True)
            our_config, peer_config = (
                workload.config(max(2, round(count * length)), seed=repeat + 1, device=device)
                for count in updates
            )
            rate, memory = run_trial(kinds[0], our_config)
            result.our_rates.append(rate)
            result.peak_bytes = max([result.peak_bytes, *memory])
            if with_peer:
                result.peer_rates.append(run_trial(kinds[1], peer_config)[0])
            if with_peer and name in _RUN_BY_SBX and find_spec("sbx"):
                result.sbx_rates.append(run_trial("sbx", peer_config)[0])
        if name != POOL and device == "cpu":
            result.limit = run_trial("limit", our_config)[0]
        yield result


def run_trial(kind: str, config: Config) -> tuple[float, list[int]]:
    """Return the steps per second, and the memory that the processes held, second by second."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.toml").write_text(to_toml(config))
        command = [sys.executable, "-m", f"{__package__}.trials", kind, "trial.toml"]
        pipe, memory = subprocess.PIPE, []
        with subprocess.Popen(command, cwd=folder, stdout=pipe, stderr=pipe, text=True) as process:
            try:
                while True:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        output, errors = process.communicate(timeout=_SECONDS_BETWEEN_SAMPLES)
                        break
                    memory.append(_memory_of_family(process.pid))
            finally:
                process.kill()
    if process.returncode:
        last_line = errors.strip().rpartition("\n")[2]
        raise RunError(f"The {kind} run on {config.env_name} failed: {last_line}")
    return float(output.split()[-1]), memory


def _memory_of_family(pid: int) -> int:
    """Proportional set size, which counts a shared page once; without it, unique set size."""
    total = 0
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total
