"""Checks a network's settings against the task and the machine, before anything is built."""

import dataclasses
import math
from itertools import pairwise
from typing import Any

from a2c_ppo_acktr.config.fields import flag
from a2c_ppo_acktr.config.views import PolicyConfig
from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.machine import format_bytes, usable_memory
from a2c_ppo_acktr.core.types import GroupSpec

_BYTES_PER_WEIGHT = 16  # with its gradient and the optimiser's two moments
_FIRST_FILTERS = 16 * 3 * 3  # the fewest weights that any of the CNNs has for each channel
_SMALLEST: dict[str, Any] = {
    "hidden_sizes": (),
    "critic_hidden_sizes": (),
    "recurrent_size": 1,
    "frame_stack": 1,
    "cnn_features": 1,
}


def require_room(config: PolicyConfig, spec: GroupSpec, rows: int) -> None:
    """Refuse a network that cannot fit, and name the setting that costs the most."""
    needed, available = _least_bytes(config, spec, rows), usable_memory()
    if needed <= available:
        return
    without = {
        name: _least_bytes(dataclasses.replace(config, **{name: smallest}), spec, rows)
        for name, smallest in _SMALLEST.items()
    }
    name = min(without, key=without.__getitem__)
    what, fix = "The network", f"Lower {flag(name)}"
    if _least_bytes(config, spec, 1) <= available:
        what += f", on minibatches of {rows:,} rows,"
        fix += ", or the size of a minibatch: --num-steps x --num-processes / --num-mini-batch"
    raise UsageError(
        f"{what} needs at least {format_bytes(needed)} of memory, but "
        f"{format_bytes(available)} is available. {fix}."
    )


def _least_bytes(config: PolicyConfig, spec: GroupSpec, rows: int) -> int:
    """Return a lower bound on the bytes of the weights, and of the activations of ``rows``."""
    weights = activations = 0
    widths = {False: 0, True: 0}  # of what both see, and of what only the critic does
    for part in spec.parts:
        size = config.frame_stack * math.prod(part.shape)
        activations += size
        if config.encoder and not part.critic_only:
            size = 1
        elif part.is_image and config.cnn != "none":
            size = config.cnn_features or 128
            weights += (config.frame_stack * part.shape[-1] + size) * _FIRST_FILTERS
        widths[part.critic_only] += size
    width = widths[False]
    if size := config.recurrent_size or 0:
        weights += (3 if config.recurrent_cell == "gru" else 4) * (width + size) * size
        width = size
    actor = config.hidden_sizes or ()
    critic = actor if config.critic_hidden_sizes is None else config.critic_hidden_sizes
    for chain in ([width, *actor, spec.actions.outputs], [width + widths[True], *critic, 1]):
        weights += sum((before + 1) * after for before, after in pairwise(chain))
        activations += sum(chain[1:])
    return _BYTES_PER_WEIGHT * weights + 4 * rows * activations
