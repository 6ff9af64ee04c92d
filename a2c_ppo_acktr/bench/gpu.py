"""Speed and transfers on a GPU, with CUDA graphs and without."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from a2c_ppo_acktr.bench.workloads import WORKLOADS
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.types import MAIN_GROUP
from a2c_ppo_acktr.training.build import assemble
from a2c_ppo_acktr.training.plan import plan
from a2c_ppo_acktr.training.trainer import Trainer


def measure(names: Sequence[str], device: str, seconds: float) -> Iterator[dict[str, Any]]:
    """Yield a row for each workload and mode. A workload whose simulator is missing is skipped."""
    for name in names:
        for graphs in (True, False):
            config = WORKLOADS[name].config(device=device, cuda_graphs=graphs)
            try:
                planned = plan(config)
            except UsageError as error:
                yield {"workload": name, "skipped": str(error)}
                break
            with ExitStack() as stack:
                row = _time(assemble(planned, stack), seconds)
            yield {"workload": name, "cuda_graphs": graphs} | row


def _time(trainer: Trainer, seconds: float) -> dict[str, Any]:
    trainer.start()
    trainer.update()  # captures the graphs
    steps, transfers, start = trainer.env_steps, _transfers(trainer), time.perf_counter()
    trainer.update()
    while (elapsed := time.perf_counter() - start) < seconds:
        trainer.update()
    steps = trainer.env_steps - steps
    engine = trainer.learners[MAIN_GROUP].engine
    on_gpu = engine.device.type == "cuda"
    return {
        "steps_per_second": steps / elapsed,
        **{
            f"{name}_per_step": (count - transfers[name]) * trainer.config.num_processes / steps
            for name, count in _transfers(trainer).items()
        },
        "graphed": sorted(engine.recorded - engine.failures.keys()) if on_gpu else [],
    }


def _transfers(trainer: Trainer) -> dict[str, float]:
    """Those of the packets and of a bridge, but not what is read once in a rollout."""
    link, bridge = trainer.learners[MAIN_GROUP].player.link, trainer.collector.envs.counters()
    return {name: getattr(link, name, 0) + bridge.get(name, 0) for name in ("uploads", "downloads")}
