"""Times pursuit at many sizes, each in a fresh process that runs this module."""

import json
import math
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from a2c_ppo_acktr.config.files import load_config, override
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.config.views import env_view
from a2c_ppo_acktr.core.errors import RunError, UsageError
from a2c_ppo_acktr.envs.magent.backend import make_magent
from a2c_ppo_acktr.envs.magent.games import GAMES

if TYPE_CHECKING:
    from a2c_ppo_acktr.training.trainer import Trainer

SIZES = (1_000, 10_000, 100_000, 1_000_000)
_MINIBATCH_ROWS = 4096
_SECONDS = 3.0  # that a trial is timed for, at least
_LONG_SECONDS = 10.0  # a first round of work this long needs no warming up, so it is the trial

Work = Callable[[], int]  # takes some steps of every agent, and returns how many


class Case(NamedTuple):
    mode: str
    agents: int
    gpus: int = 0


class AgentSpeed(NamedTuple):
    mode: str
    agents: int
    gpus: int
    steps_per_second: float
    peak_bytes: int  # resident, on the host
    peak_gpu_bytes: int  # allocated, over all the GPUs


def simulator(config: Config, stack: ExitStack) -> Work:
    """Random actions in, packets out."""
    envs = stack.enter_context(closing(make_magent(env_view(config)).open(config.seed, 1)))
    envs.reset()
    generator = np.random.default_rng(config.seed)

    def work() -> int:
        actions = {
            name: generator.integers(spec.actions.logits, size=(spec.slots, 1)).astype(np.float32)
            for name, spec in envs.groups.items()
        }
        envs.send(0, actions)
        envs.recv(0)
        return sum(map(len, actions.values()))  # nobody dies in pursuit

    return work


def acting(config: Config, stack: ExitStack) -> Work:
    """Both groups' policies choose the actions, and the steps are stored."""
    trainer = _start_trainer(config, stack)

    def work() -> int:
        steps = trainer.collector.collect(config.num_steps).steps
        for learner in trainer.learners.values():
            learner.player.storage.after_update()
        return steps

    return work


def training(config: Config, stack: ExitStack) -> Work:
    """Both groups also learn from each rollout."""
    trainer = _start_trainer(config, stack)

    def work() -> int:
        before = trainer.env_steps
        return trainer.update().env_steps - before

    return work


def _start_trainer(config: Config, stack: ExitStack) -> "Trainer":
    from a2c_ppo_acktr.training.build import assemble
    from a2c_ppo_acktr.training.plan import plan

    trainer = assemble(plan(config), stack)
    trainer.start()
    return trainer


MODES = {mode.__name__: mode for mode in (simulator, acting, training)}


def case_config(case: Case) -> Config:
    """One world of the preset, at its densities, with minibatches of the same size throughout."""
    density = sum(kind.density for kind in GAMES["pursuit"].kinds)
    config = load_config(
        preset="magent-pursuit",
        num_processes=1,
        env_kwargs={"map_size": round(math.sqrt(case.agents / density))},
        num_env_steps=10**12,
        device="cuda" if case.gpus else "cpu",
    )
    slots = min(
        max(spec.slots for spec in make_magent(env_view(config)).groups.values()),
        config.learn_slots,
    )
    return override(config, {"num_mini_batch": -(-slots * config.num_steps // _MINIBATCH_ROWS)})


def list_cases(sizes: Sequence[int], modes: Sequence[str], gpus: int) -> Iterator[Case]:
    for count in range(gpus + 1):
        for agents in sizes:
            yield from (
                Case(mode, agents, count) for mode in modes if not count or mode != "simulator"
            )


def measure(case: Case) -> AgentSpeed:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible.split(",") if visible else [str(index) for index in range(case.gpus)]
    process = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps(case)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(devices[: case.gpus])},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2]
        if process.returncode < 0:
            cause = f"signal {-process.returncode} ended it, perhaps for lack of memory."
        raise RunError(f"The {case.mode} trial of {case.agents:,} agents failed: {cause}")
    return AgentSpeed(*json.loads(process.stdout.splitlines()[-1]))


def _run_here(case: Case) -> AgentSpeed:
    with ExitStack() as stack:
        work = MODES[case.mode](case_config(case), stack)
        steps, seconds = _repeat(work, 0)
        if seconds < _LONG_SECONDS:
            steps, seconds = _repeat(work, _SECONDS)
    on_gpus = 0
    if case.gpus:
        import torch

        on_gpus = sum(torch.cuda.max_memory_allocated(index) for index in range(case.gpus))
    return AgentSpeed(*case, steps / seconds, _peak_bytes(), on_gpus)


def _repeat(work: Work, at_least: float) -> tuple[int, float]:
    started, steps = time.perf_counter(), 0
    while True:
        steps += work()
        if (seconds := time.perf_counter() - started) >= at_least:
            return steps, seconds


def _peak_bytes() -> int:
    """On Linux, ``getrusage`` would count the parent's peak too."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


if __name__ == "__main__":
    try:
        print(json.dumps(_run_here(Case(*json.loads(sys.argv[1])))))
    except UsageError as error:
        sys.exit(" ".join(str(error).split()))
