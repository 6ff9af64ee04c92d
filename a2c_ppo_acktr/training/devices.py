"""Chooses the device: a GPU where it should be faster, if this torch can use it."""

import re

import torch

from a2c_ppo_acktr.config.defaults import suits_a_gpu
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError, warn


def pick_device(config: Config, has_screens: bool = False) -> torch.device:
    """Return the device that ``--device`` names, or the one that ``auto`` stands for."""
    if config.device == "auto":
        # Ranks must agree on a device before any of them has seen the environment.
        is_wanted = suits_a_gpu(config, has_screens or distributed.launched()[1] > 1)
        if not (is_wanted and torch.cuda.is_available()):
            return torch.device("cpu")
        if reason := _why_unusable(0):
            warn(f"{reason} Training on the CPU.")
        return torch.device("cpu" if reason else "cuda")
    device = torch.device(config.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"--device {config.device}: torch {torch.__version__} finds "
            f"{torch.cuda.device_count() or 'no'} CUDA GPU(s) here. Use --device cpu, or auto."
        )
    if device.type == "cuda" and (reason := _why_unusable(device.index or 0)):
        raise UsageError(f"{reason} Install a torch that has, or use --device cpu.")
    return device


def usable_gpus() -> int:
    """Return the number of GPUs, if this torch can use the first."""
    return torch.cuda.device_count() if torch.cuda.is_available() and not _why_unusable(0) else 0


def _why_unusable(index: int) -> str | None:
    """Return why this build of torch cannot run on a GPU, or None if it can.

    ``sm_80`` runs on GPUs from 8.0 to 8.9, and ``compute_80`` on any from 8.0 up.
    """
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # a build for another maker's GPUs
        return None
    own = torch.cuda.get_device_capability(index)
    for kind, major, minor in built:
        if (int(major), int(minor)) <= own and (kind == "compute" or int(major) == own[0]):
            return None
    return f"torch {torch.__version__} has no kernels for GPU {index}, an sm_{own[0]}{own[1]}."
