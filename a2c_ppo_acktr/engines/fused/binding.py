"""Makes the kernels' arrays out of a policy and a storage, which go on sharing their memory."""

import numpy as np
import torch
from torch import Tensor, nn

from a2c_ppo_acktr.algo.optimiser import trainable
from a2c_ppo_acktr.core.errors import RunError
from a2c_ppo_acktr.engines.fused.arrays import BLOCK, Moments, Network, Rollout
from a2c_ppo_acktr.maths.moments import RunningMeanStd
from a2c_ppo_acktr.policy.actor_critic import ActorCritic
from a2c_ppo_acktr.rollout.storage import RolloutStorage


def aligned_zeros(*shape: int) -> np.ndarray:
    """Torch aligns to cache lines, so no kernel's path depends on where its array fell."""
    return torch.zeros(shape).numpy()


def named_views(flat: np.ndarray, policy: nn.Module) -> dict[str, Tensor]:
    """Cut an array with one entry per parameter into tensors shaped like the policy's."""
    parameters = trainable(policy)
    pieces = torch.from_numpy(flat).split([each.numel() for each in parameters.values()])
    return {
        name: piece.view_as(parameter)
        for (name, parameter), piece in zip(parameters.items(), pieces, strict=True)
    }


class Binding:
    """Notices when a policy stops being the network that the kernels train."""

    def __init__(self, policy: ActorCritic) -> None:
        # The modules' own tables: walking them anew would cost a short update several percent.
        self._members = [
            (f"{path}.{name}".lstrip("."), table, name, member)
            for path, module in policy.named_modules()
            for table in (module._modules, module._parameters)
            for name, member in table.items()
        ]
        self._bound = [(name, each, each.data_ptr()) for name, each in trainable(policy).items()]

    def check(self) -> None:
        changed = [path for path, table, name, was in self._members if table.get(name) is not was]
        changed += [n for n, p, at in self._bound if not p.requires_grad or p.data_ptr() != at]
        if changed:
            raise RunError(
                f"The policy's {changed[0]} was frozen or replaced, which the fused engine cannot "
                "follow. Change its values in place, with copy_() or mul_(), or use --engine torch."
            )


def bind_network(policy: ActorCritic) -> Network:
    """Move the policy's parameters into one flat array, of which they become views."""
    parameters = trainable(policy)
    flat = aligned_zeros(sum(each.numel() for each in parameters.values()))
    for name, view in named_views(flat, policy).items():
        parameters[name].data = view.copy_(parameters[name].data)
    layers = np.array(
        [
            [
                (layer.in_features, layer.out_features, layer.weight.storage_offset())
                for layer in tower.modules()
                if isinstance(layer, nn.Linear)
            ]
            for tower in (policy.actor, policy.critic)
        ],
        np.int64,
    )
    return Network(
        parameters=flat,
        layers=layers,
        activations=aligned_zeros(layers.shape[1] + 1, BLOCK * int(layers[..., :2].max())),
        choices=np.array(policy.layout.choices, np.int64),
        log_std=int(policy.log_std.storage_offset()),
        continuous=policy.layout.continuous,
        masked=policy.layout.masked,
        relu=any(isinstance(layer, nn.ReLU) for layer in policy.actor.modules()),
    )


def bind_rollout(storage: RolloutStorage, features: int) -> Rollout:
    def rows(tensor: Tensor) -> np.ndarray:
        return tensor.flatten(0, 1).numpy()

    records = rows(storage.records[storage.history :])
    return Rollout(
        flags=records,
        floats=records.view(np.float32),
        inputs=aligned_zeros(len(records), features),
        actions=rows(storage.actions),
        log_probs=rows(storage.log_probs),
        values=rows(storage.values),
        final_values=rows(storage.final_values),
        returns=rows(storage.returns),
        advantages=rows(storage.advantages),
        slots=storage.slots,
    )


def bind_moments(moments: RunningMeanStd) -> Moments:
    return Moments(moments.mean.numpy(), moments.variance.numpy(), moments.count.numpy())
