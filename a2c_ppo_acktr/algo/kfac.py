"""K-FAC: natural-gradient steps within a trust region. It never rewrites the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.algo.optimiser import trainable
from a2c_ppo_acktr.config.views import AlgorithmConfig
from a2c_ppo_acktr.core import distributed
from a2c_ppo_acktr.core.errors import UsageError, warn
from a2c_ppo_acktr.core.types import State
from a2c_ppo_acktr.maths.kronecker import Spectrum, decompose, precondition, second_moment

_LOG_STD = "log_std"
_LOG_STD_FISHER = 2.0  # exact for a Gaussian, whatever its mean
_IMAGES_AT_ONCE = 32  # a convolution's patches are many times larger than its input
_WAYS_OUT = "Change the --encoder or --network, leave out --layer-norm, or use --algo a2c or ppo."

_Layer = nn.Linear | nn.Conv2d


class _Block:
    """Holds one layer's two running factors, and their latest eigendecompositions.

    A is the second moment of the layer's inputs, and G that of the gradients at its outputs.
    """

    def __init__(self, name: str, layer: _Layer) -> None:
        self.name, self.layer = name, layer
        self.parameters = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
        sizes = (layer.weight[0].numel() + (layer.bias is not None), len(layer.weight))
        self.factors = [torch.eye(size, device=layer.weight.device) for size in sizes]
        self.spectra = [Spectrum(each.diagonal().clone(), each.clone()) for each in self.factors]

    def observe(self, inputs: Tensor, deltas: Tensor, weights: Tensor, share: float) -> None:
        """Move the factors ``share`` of the way to this batch's.

        ``inputs`` and ``deltas`` are ``[B, ...]``. The ``[B]`` weights of all ranks sum to 1.
        A convolution is a linear layer at many places: A sums over them, and G averages.
        """
        if isinstance(self.layer, nn.Conv2d):
            pieces = zip(inputs.split(_IMAGES_AT_ONCE), weights.split(_IMAGES_AT_ONCE), strict=True)
            deltas = deltas.flatten(2).mT
        else:
            pieces = zip([inputs], [weights], strict=True)
            deltas = deltas.reshape(len(weights), -1, deltas.shape[-1])
        moment = torch.zeros_like(self.factors[0])
        for piece, piece_weights in pieces:
            moment += second_moment(self._patches(piece), piece_weights)
        self.factors[0].lerp_(distributed.all_reduce_sum(moment), share)
        self.factors[1].lerp_(
            distributed.all_reduce_sum(second_moment(deltas, weights)) / deltas.shape[1], share
        )

    def refresh(self) -> None:
        """Decompose both factors again."""
        for side, factor in enumerate(self.factors):
            if spectrum := decompose(factor):
                self.spectra[side] = spectrum
            else:
                warn(f"K-FAC could not decompose a factor of {self.name}, and kept the old one.")

    def natural(self, gradients: list[Tensor], damping: float) -> list[Tensor]:
        """Turn the gradients of the weight and the bias into natural gradients."""
        joined = torch.cat([each.reshape(len(each), -1) for each in gradients], 1)
        steps = precondition(joined, self.spectra[0], self.spectra[1], damping)
        pieces = steps.split([each[0].numel() for each in gradients], 1)
        return [piece.reshape(each.shape) for piece, each in zip(pieces, gradients, strict=True)]

    def _patches(self, inputs: Tensor) -> Tensor:
        """Return ``[B, places, features]``: what the weight and the bias multiply."""
        layer = self.layer
        if isinstance(layer, nn.Conv2d):
            rows = _windows(inputs, layer)
        else:
            rows = inputs.reshape(len(inputs), -1, inputs.shape[-1])
        return rows if layer.bias is None else nn.functional.pad(rows, (0, 1), value=1.0)


class KFAC:
    """An optimiser that takes each layer's Fisher matrix to be a Kronecker product."""

    def __init__(self, policy: nn.Module, config: AlgorithmConfig) -> None:
        self._config = config
        self._parameters = trainable(policy)
        self.blocks = [
            _Block(name, layer)
            for name, layer in policy.named_modules()
            if isinstance(layer, _Layer) and _is_supported(layer)
        ]
        covered = {parameter for block in self.blocks for parameter in block.parameters}
        for name, parameter in self._parameters.items():
            if parameter not in covered and name != _LOG_STD:
                raise UsageError(
                    f"ACKTR has no curvature for {name}: K-FAC covers Linear layers and plain "
                    f"Conv2d ones. {_WAYS_OUT}"
                )
        self._velocities = {name: torch.zeros_like(p) for name, p in self._parameters.items()}
        self._seen: dict[_Block, tuple[Tensor, Tensor]] = {}
        self._steps = 0
        # CUDA loads its solver at the first call, which two groups' threads must not make at once.
        decompose(torch.eye(2, device=next(policy.parameters()).device))

    @contextmanager
    def watching(self, rows: int) -> Iterator[None]:
        """Keep each layer's input and output from the forward pass in this block."""
        by_layer: dict[nn.Module, _Block] = {block.layer: block for block in self.blocks}

        def keep(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if by_layer[layer] in self._seen or len(output) != rows:
                raise UsageError(
                    f"ACKTR needs {by_layer[layer].name} to be used once in a pass, with the batch "
                    f"as its first axis. {_WAYS_OUT}"
                )
            self._seen[by_layer[layer]] = inputs[0].detach(), output
            return output.clone()  # the next layer may work in place

        self._seen.clear()
        with ExitStack() as hooks:
            for layer in by_layer:
                hooks.enter_context(layer.register_forward_hook(keep))
            yield

    def observe(self, log_likelihoods: Tensor, weights: Tensor) -> None:
        """Update the factors, from each row's log-likelihood of the model's own samples."""
        outputs = [output for _, output in self._seen.values()]
        deltas = torch.autograd.grad(
            (log_likelihoods * weights).sum(), outputs, retain_graph=True, materialize_grads=True
        )
        # A plain mean at first, or the very first batch would outweigh the next hundred.
        share = max(1 - self._config.kfac_decay, 1 / (self._steps + 1))
        count = distributed.all_reduce_sum(weights.sum()).clamp(min=1)
        for (block, (inputs, _)), delta in zip(self._seen.items(), deltas, strict=True):
            block.observe(inputs, delta, weights / count, share)
            if self._steps % self._config.kfac_interval == 0:
                block.refresh()
        self._seen.clear()

    def step(self, loss: Tensor, lr: Any) -> Tensor:
        """Optimise the loss, and return the plain gradient's norm."""
        config, parameters = self._config, list(self._parameters.values())
        plain = torch.autograd.grad(loss, parameters, materialize_grads=True)
        distributed.average_in_place(plain)
        gradients: dict[Tensor, Tensor] = dict(zip(parameters, plain, strict=True))
        natural: dict[Tensor, Tensor] = {}
        if (log_std := self._parameters.get(_LOG_STD)) is not None:
            natural[log_std] = gradients[log_std] / (_LOG_STD_FISHER + config.kfac_damping)
        for block in self.blocks:
            steps = block.natural([gradients[p] for p in block.parameters], config.kfac_damping)
            natural |= zip(block.parameters, steps, strict=True)
        # The step's squared length in the Fisher metric may not exceed the clip (Wu et al. 2017).
        # It is measured at the full rate: otherwise the clip would undo a decaying one.
        curvature = torch.stack([(natural[p] * gradients[p]).sum() for p in parameters]).sum()
        shrink = (config.kfac_kl_clip / (config.lr**2 * curvature.abs())).sqrt().clamp(max=1)
        for name, parameter in self._parameters.items():
            velocity = self._velocities[name]
            velocity.lerp_(natural[parameter] * shrink, 1 - config.kfac_momentum)
            parameter.detach().sub_(velocity, alpha=lr)
        self._steps += 1
        return nn.utils.get_total_norm(plain)

    def state_dict(self) -> State:
        blocks = {b.name: [b.factors, list(map(list, b.spectra))] for b in self.blocks}
        return {"steps": self._steps, "velocities": self._velocities, "blocks": blocks}

    def load_state_dict(self, state: State) -> None:
        self._steps = state["steps"]
        for name, velocity in self._velocities.items():
            velocity.copy_(state["velocities"][name])
        for block in self.blocks:
            factors, spectra = state["blocks"][block.name]
            device = block.layer.weight.device
            block.factors = [factor.to(device) for factor in factors]
            block.spectra = [Spectrum(*(each.to(device) for each in pair)) for pair in spectra]


def factor_bytes(policy: nn.Module) -> int:
    """Return the bytes of the factors and their eigenvectors, doubled for working copies."""
    weights = [layer.weight for layer in policy.modules() if isinstance(layer, _Layer)]
    return sum(16 * ((each[0].numel() + 1) ** 2 + len(each) ** 2) for each in weights)


def _windows(images: Tensor, layer: nn.Conv2d) -> Tensor:
    """Return the layer's patches of ``[B, C, H, W]`` images, as ``[B, places, C * kernel]``."""
    # On CUDA, functional.unfold would launch a kernel for each image.
    assert not isinstance(layer.padding, str)
    above, beside = layer.padding
    if above or beside:
        images = nn.functional.pad(images, (beside, beside, above, above))
    for axis, size, gap, stride in zip(
        (2, 3), layer.kernel_size, layer.dilation, layer.stride, strict=True
    ):
        images = images.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    return images.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


def _is_supported(layer: _Layer) -> bool:
    is_plain = type(layer) is nn.Linear or (  # a subclass may compute anything
        type(layer) is nn.Conv2d
        and layer.groups == 1
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )
    return is_plain and all(parameter.requires_grad for parameter in layer.parameters())
