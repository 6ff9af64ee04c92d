"""Times us and our peers in turn, so that a machine's changing moods fall on all."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from a2c_ppo_acktr.bench.workloads import WORKLOADS, Workload
from a2c_ppo_acktr.config.files import to_toml
from a2c_ppo_acktr.config.schema import Config, stored_settings
from a2c_ppo_acktr.core.errors import RunError
from a2c_ppo_acktr.core.machine import usable_cores

POOL = "pool"
ROWS = WORKLOADS | {
    POOL: Workload("16 HalfCheetahs, no learning", WORKLOADS["W3"].settings, ("async",))
}
JAX_PEERS = ("sbx", "rejax")
_TITLES = {"sb3": "Stable-Baselines3", "no-workers": "--num-workers 0", "async": "AsyncVectorEnv"}
_SECONDS_BETWEEN_SAMPLES = 1.0
# It ends when its parent does, however that ends.
_ENDLESS_LOOP = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


class Options(NamedTuple):
    repeats: int
    seconds: float  # of each run, after its first update
    device: str
    peers: Sequence[str]
    jax_python: str
    with_limit: bool


class Timing(NamedTuple):
    rate: float  # steps per second
    engine: str | None
    memory: list[int]  # that its processes held, second by second


@dataclass
class Comparison:
    workload: str
    title: str
    peer: str | None = None
    engine: str | None = None
    our_rates: list[float] = field(default_factory=list)
    peer_rates: list[float] = field(default_factory=list)
    sbx_rates: list[float] = field(default_factory=list)
    rejax_rates: list[float] = field(default_factory=list)
    limit: float | None = None  # see limit.py
    peak_bytes: int = 0  # ours, over all processes, in the last round: the first may compile

    def ratio(self, theirs: Sequence[float]) -> float | None:
        return statistics.median(self.our_rates) / statistics.median(theirs) if theirs else None

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {
            "ratio": self.ratio(self.peer_rates),
            "sbx_ratio": self.ratio(self.sbx_rates),
            "rejax_ratio": self.ratio(self.rejax_rates),
        }


def compare(names: Sequence[str], options: Options) -> Iterator[Comparison]:
    """Rows whose peers run the same workload take their turns together, and share those runs."""
    chosen = [name for name in ROWS if name in names]
    for base, rows in groupby(chosen, lambda name: ROWS[name].peers_run or name):
        results = [Comparison(name, ROWS[name].title) for name in rows]
        with _busy_cores() if ROWS[base].busy else nullcontext():
            for repeat in range(options.repeats):
                print(f"{base}: round {repeat + 1} of {options.repeats}", file=sys.stderr)
                _play_round(results, ROWS[base], options, seed=repeat + 1)
        for result in results:
            config = ROWS[result.workload].config(device=options.device)
            has_limit = not ROWS[base].busy and base != POOL and config.precision == "float32"
            if options.with_limit and has_limit and options.device == "cpu":
                result.limit = run_trial("limit", config, options.seconds).rate
            yield result


def _play_round(results: list[Comparison], base: Workload, options: Options, seed: int) -> None:
    rates: dict[str, float] = {}
    for result in results:
        config = ROWS[result.workload].config(seed=seed, device=options.device)
        trial = run_trial("pool" if result.workload == POOL else "ours", config, options.seconds)
        result.our_rates.append(trial.rate)
        result.engine, result.peak_bytes = trial.engine, max(trial.memory, default=0)
        for peer in (each for each in ROWS[result.workload].peers if each in options.peers):
            if peer not in rates:
                config = base.config(seed=seed, device=options.device)
                python = options.jax_python if peer in JAX_PEERS else sys.executable
                rates[peer] = run_trial(peer, config, options.seconds, python).rate
            if peer in JAX_PEERS:
                getattr(result, f"{peer}_rates").append(rates[peer])
            else:
                result.peer = "sb3-contrib" if base.config().recurrent_policy else _TITLES[peer]
                result.peer_rates.append(rates[peer])


def peer_settings(config: Config) -> dict[str, Any]:
    """For ``peer.py``, with nothing left automatic that it reads."""
    settled = {"gae_lambda": config.effective_gae_lambda, "cores": usable_cores()}
    return stored_settings(config) | settled | {"hidden_sizes": config.hidden_sizes or (64, 64)}


def run_trial(kind: str, config: Config, seconds: float, python: str = sys.executable) -> Timing:
    """One timed run, in a fresh process."""
    variables = os.environ | {"JAX_TRACEBACK_FILTERING": "off"}  # so that an error comes last
    if kind in ("sb3", *JAX_PEERS):
        program, settings = ["-P", str(Path(__file__).with_name("peer.py"))], "trial.json"
        text = json.dumps(peer_settings(config))
        del variables["GOMP_SPINCOUNT"]  # ours; a peer runs as it would without this package
    else:
        program, settings, text = ["-m", f"{__package__}.trials"], "trial.toml", to_toml(config)
    command, pipe, memory = [python, *program, kind, settings, str(seconds)], subprocess.PIPE, []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, settings).write_text(text)
        with subprocess.Popen(
            command, cwd=folder, env=variables, stdout=pipe, stderr=pipe, text=True
        ) as process:
            try:
                while True:
                    with suppress(subprocess.TimeoutExpired):
                        output, errors = process.communicate(timeout=_SECONDS_BETWEEN_SAMPLES)
                        break
                    memory.append(_memory_of_family(process.pid))
            finally:
                process.kill()
    if process.returncode:
        last_line = errors.strip().rpartition("\n")[2]
        raise RunError(f"The {kind} run on {config.env_name} failed: {last_line}")
    result = json.loads(output.splitlines()[-1])
    return Timing(result["rate"], result.get("engine"), memory)


@contextmanager
def _busy_cores() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(usable_cores()):
            command = [sys.executable, "-c", _ENDLESS_LOOP, str(os.getpid())]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        yield


def _memory_of_family(pid: int) -> int:
    """Proportional set size, which counts a shared page once; without it, unique set size."""
    total = 0
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total
