"""Measures what a run costs beside its speed.

python scripts/measure_costs.py [start] [growth] [sharing] [memory]
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from a2c_ppo_acktr.bench.speed import Timing, run_trial
from a2c_ppo_acktr.bench.workloads import WORKLOADS
from a2c_ppo_acktr.config.files import to_toml
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.runs.folder import RunFolder

COMMAND = [sys.executable, "-m", "a2c_ppo_acktr"]
REPEATS, SECONDS = 3, 3.0
FAILED = "The CartPole run failed. Run `a2c-ppo train --preset cartpole`."


def start() -> None:
    def to_help() -> float:
        began = time.perf_counter()
        subprocess.run([*COMMAND, "train", "--help"], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began

    def to_first_update() -> float:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--preset", "cartpole", "--log-interval", "1", "--log-dir", "run"]
            began = time.perf_counter()
            log, quiet = RunFolder(Path(folder, "run")).progress, subprocess.DEVNULL
            with subprocess.Popen(
                [*COMMAND, "train", *flags], cwd=folder, stdout=quiet, stderr=quiet
            ) as process:
                while not log.exists() or log.read_text().count("\n") < 2:
                    if process.poll():
                        sys.exit(FAILED)
                    time.sleep(0.02)
                process.kill()
            return time.perf_counter() - began

    print(f"--help: {median(to_help() for _ in range(REPEATS)):.2f} s")
    print(f"First update: {median(to_first_update() for _ in range(REPEATS)):.1f} s")


def growth() -> None:
    """Time ever more environments. Minibatches keep their size, so a step costs the same."""
    larger = {"num_mini_batch": 40}
    sizes = {"W1": {}, "10x the environments": larger | {"num_processes": 80}}
    sizes["10x the rollout"] = larger | {"num_steps": 1280}
    trials: dict[str, list[Timing]] = {name: [] for name in sizes}
    for _ in range(REPEATS):
        for name, settings in sizes.items():
            trials[name].append(run_trial("ours", WORKLOADS["W1"].config(**settings), SECONDS))
    for name, results in trials.items():
        rate, peak = (
            median(each.rate for each in results),
            max(max(each.memory) for each in results),
        )
        print(f"{name}: {1e6 / rate:.1f} us a step, {peak / 1e6:.0f} MB")


def sharing() -> None:
    def rate(config: Config) -> float:
        return run_trial("ours", config, SECONDS).rate

    for name in ("W1", "W2", "W3"):
        config, kept = WORKLOADS[name].config(), []
        for _ in range(REPEATS):
            alone = rate(config)
            with ThreadPoolExecutor(2) as threads:
                kept.append(min(threads.map(rate, [config, config])) / alone)
        print(f"{name}: the slower of two runs at once keeps {median(kept):.0%} of its speed")


def memory() -> None:
    """Measure memory without mapped files, whose share changes with what else is running."""
    config, held = WORKLOADS["W1"].config(19_532, num_workers=0), []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "long.toml").write_text(to_toml(config))
        command, quiet = [*COMMAND, "train", "--config", "long.toml"], subprocess.DEVNULL
        with psutil.Popen(command, cwd=folder, stdout=quiet, stderr=quiet) as process:
            while process.poll() is None:
                usage = process.memory_info()
                held.append(usage.rss - usage.shared)
                time.sleep(1)
    if process.returncode:
        sys.exit(FAILED)
    marks = ", ".join(f"{held[len(held) * tenth // 10] / 1e6:.1f}" for tenth in range(1, 10))
    print(f"MB after each tenth of {config.total_steps:,} steps: {marks}")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (start, growth, sharing, memory)}
    if not set(sys.argv[1:]) <= set(measures):
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or measures:
        measures[chosen]()
