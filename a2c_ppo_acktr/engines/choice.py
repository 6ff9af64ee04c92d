"""Makes the engine that the settings ask for."""

from functools import partial

import torch

from a2c_ppo_acktr.core.machine import usable_cores
from a2c_ppo_acktr.engines.cuda_graphs import CudaGraphs
from a2c_ppo_acktr.engines.jit import Engine


def make_engine(name: str, device: torch.device, threads: int = 1) -> Engine:
    """On the CPU it takes ``threads``, and a second one wherever there is a core for it."""
    if name == "torch" or device.type not in ("cpu", "cuda"):
        return Engine(device)
    if device.type == "cuda":
        return Engine(device, CudaGraphs(device))
    from a2c_ppo_acktr.engines.cpu.helpers import MOST_THREADS  # LLVM takes a moment to load
    from a2c_ppo_acktr.engines.cpu.program import Program

    count = min(max(threads, 2), usable_cores(), MOST_THREADS)
    return Engine(device, partial(Program, threads=count))
