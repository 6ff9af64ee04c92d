"""What the compiled engine can run, and when it is worth it. No timing has a say."""

import os
import shutil
import sys

import torch

from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.types import GroupSpec

# Roughly what one compiled call saves, in seconds. It is dispatch, so sizes hardly matter.
_SAVED_BY_ACTING = 2e-4
_SAVED_BY_A_STEP = 2e-3
_SAVED_BY_A_RECURRENT_ROW = 2e-4
_SHORT_UPDATE = 7e-3
_SECONDS_TO_COMPILE = 45


def why_not_compiled(config: Config, device: torch.device) -> str | None:
    compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    requirements = {
        "it runs only on the CPU": device.type == "cpu",
        "it has no bf16": config.precision != "bf16",
        "ranks exchange gradients in mid-step, which a compiled step cannot wait for": (
            distributed.world_size() == 1
        ),
        f"it needs a C++ compiler, and there is no {compiler} (install one, or name it in CXX)": (
            shutil.which(compiler)
        ),
    }
    return next((reason for reason, met in requirements.items() if not met), None)


def compiles_steps(config: Config) -> bool:
    """K-FAC decides in Python when to invert its factors, so under it only acting is compiled."""
    return config.traits.optimiser_kind != "kfac"


def compiles_bookkeeping(config: Config) -> bool:
    """The last values, the returns and the scaling of rewards matter only in short updates."""
    return _saved_by_an_update(config) < _SHORT_UPDATE


def _saved_by_an_update(config: Config) -> float:
    steps = config.traits.epochs(config) * config.minibatches * compiles_steps(config)
    per_step = _SAVED_BY_A_STEP + _SAVED_BY_A_RECURRENT_ROW * (config.chunk_length or 0)
    return config.num_steps * _SAVED_BY_ACTING + steps * per_step


def why_not_worth_compiling(config: Config, spec: GroupSpec) -> str | None:
    if spec.has_images:
        return "the time of a network for images goes into torch's own kernels"
    least = round(_SECONDS_TO_COMPILE / _saved_by_an_update(config)) * config.num_steps * spec.slots
    if config.num_env_steps < least:
        return f"under {least:,} steps would not repay a compile"
    return None
