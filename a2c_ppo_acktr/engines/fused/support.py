"""What the fused engine supports. It gains speed, but no features."""

import torch

from a2c_ppo_acktr.algo.optimiser import MOMENTS
from a2c_ppo_acktr.config.schema import Config
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.types import GroupSpec


def why_not_fused(config: Config, spec: GroupSpec, device: torch.device) -> str | None:
    """Return why the fused engine cannot run this, or None if it can."""
    requirements = {
        "it runs only on the CPU": device.type == "cpu",
        "it has only PPO and A2C": config.traits.optimiser_kind in MOMENTS,
        "it cannot run your own --algo or --network": ":" not in config.algo and not config.network,
        "it has no other --optimiser": config.optimiser in (None, config.traits.optimiser_kind),
        "it has no --weight-decay": not config.weight_decay,
        "it has no other --surrogate": config.surrogate == "clip",
        "it has no --layer-norm": not config.layer_norm,
        "it has no --critic-hidden-sizes": config.critic_hidden_sizes
        in (None, config.hidden_sizes),
        "it has no other --distribution": (
            config.distribution == "gaussian" or not spec.actions.continuous
        ),
        "it has only tanh and ReLU": config.activation in ("tanh", "relu"),
        "it has no networks for images": not spec.has_images,
        "it has no recurrent policies": not config.recurrent_policy,
        "it has no bf16": config.precision != "bf16",
        "it cannot share its gradients with other ranks": distributed.world_size() == 1,
        "it has no groups of agents": not config.multi_agent,
        "it cannot run a custom --encoder": config.encoder is None,
    }
    return next((reason for reason, met in requirements.items() if not met), None)
