"""Torch's and BLAS's global settings, while a run lasts."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from threadpoolctl import threadpool_limits

from a2c_ppo_acktr.config.fields import resolved
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.policy.actor_critic import torch_threads


@contextmanager
def repeatable_arithmetic(config: Config) -> Iterator[None]:
    """Fix what else decides the rounding, and put it all back afterwards."""
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, "blas"))
        stack.enter_context(torch_threads(resolved(config.num_threads)))
        if config.device.startswith("cuda"):
            exact, tf32 = config.cuda_deterministic, config.precision != "float32"
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
            stack.enter_context(
                torch.backends.cudnn.flags(
                    enabled=True, benchmark=not exact, deterministic=exact, allow_tf32=tf32
                )
            )
            if exact:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                before = torch.are_deterministic_algorithms_enabled()
                stack.callback(torch.use_deterministic_algorithms, before)
                torch.use_deterministic_algorithms(True)
        yield
