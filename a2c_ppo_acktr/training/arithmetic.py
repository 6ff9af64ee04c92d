"""Torch's and BLAS's global settings, while a run lasts."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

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
            # Or pinning memory would open a context on GPU 0.
            stack.enter_context(torch.cuda.device(config.device))
            cudnn: Any = torch.backends.cudnn
            stack.enter_context(_tf32(tf32))
            _set(stack, cudnn, enabled=True, benchmark=not exact, deterministic=exact)
            if exact:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                before = torch.are_deterministic_algorithms_enabled()
                stack.callback(torch.use_deterministic_algorithms, before)
                torch.use_deterministic_algorithms(True)
        yield


@contextmanager
def _tf32(is_allowed: bool) -> Iterator[None]:
    """Set torch's older flags, which set the newer too. Otherwise reading the older would raise."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        for owner in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        for owner, before in ((backends.cuda.matmul, False), (backends.cudnn, True)):
            with suppress(RuntimeError):  # a simulator has used the newer ones
                before = owner.allow_tf32
            stack.callback(setattr, owner, "allow_tf32", before)
            owner.allow_tf32 = is_allowed
        yield


def _set(stack: ExitStack, owner: object, **settings: object) -> None:
    for name, value in settings.items():
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
