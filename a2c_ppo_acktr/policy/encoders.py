"""Networks that turn the scaled parts of an observation into one row of features."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.plugins import load_reference, user_traceback
from a2c_ppo_acktr.core.types import SMALLEST_SCREEN, ObservationPart
from a2c_ppo_acktr.policy.layers import dense, orthogonal
from a2c_ppo_acktr.policy.raw import Observations

Shapes = Mapping[str, tuple[int, ...]]

# Channels, kernel and stride of each convolution; then the width of the linear layer.
_SCREEN_NETWORKS = {
    "upstream": ([(32, 8, 4), (64, 4, 2), (32, 3, 1)], 512),
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512),
}
_GRID_NETWORK = ([(16, 3, 1), (32, 3, 1)], 128)
_LARGEST_FINE_GRID = 16
_IMPALA_CHANNELS, _IMPALA_FEATURES = (16, 32, 32), 256
_RESIDUAL_GAIN = 0.5  # at the usual gain, each of the six blocks would double the variance


def _image_network(
    shape: tuple[int, ...], cnn: str, features: int | None, layer_norm: bool
) -> nn.Module:
    """Build the network that turns ``[B, channels, height, width]`` into ``[B, features]``."""
    if cnn == "none":
        return nn.Flatten()
    layers, outputs, usual = _impala(*shape) if cnn == "impala" else _convolutions(cnn, *shape)
    last = dense(outputs, features or usual, layer_norm)
    network = nn.Sequential(*layers, nn.Flatten(), *last, nn.ReLU(inplace=True))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _convolutions(
    cnn: str, channels: int, height: int, width: int
) -> tuple[list[nn.Module], int, int]:
    """Return the layers, the size of their output, and the usual width of the next layer."""
    convolutions, features = _SCREEN_NETWORKS[cnn]
    if min(height, width) < SMALLEST_SCREEN:  # small grids keep every cell
        convolutions, features = _GRID_NETWORK
        if min(height, width) > _LARGEST_FINE_GRID:
            convolutions = [*convolutions, (32, 3, 2)]
    layers: list[nn.Module] = []
    for filters, kernel, stride in convolutions:
        layers += [orthogonal(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU(inplace=True)]
        channels = filters
        height, width = ((side - kernel) // stride + 1 for side in (height, width))
    return layers, channels * height * width, features


def _impala(channels: int, height: int, width: int) -> tuple[list[nn.Module], int, int]:
    """Return what ``_convolutions`` does, for the residual network of Espeholt et al. 2018."""
    layers: list[nn.Module] = []
    for filters in _IMPALA_CHANNELS:
        layers += [
            orthogonal(nn.Conv2d(channels, filters, 3, padding=1), 1),
            nn.MaxPool2d(3, stride=2, padding=1),
            _ResidualBlock(filters),
            _ResidualBlock(filters),
        ]
        channels, height, width = filters, (height + 1) // 2, (width + 1) // 2
    return [*layers, nn.ReLU()], channels * height * width, _IMPALA_FEATURES


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = orthogonal(nn.Conv2d(channels, channels, 3, padding=1))
        self.second = orthogonal(nn.Conv2d(channels, channels, 3, padding=1), _RESIDUAL_GAIN)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.second(self.first(images.relu()).relu())


class _DefaultEncoder(nn.Module):
    """Runs a network on each image, and joins the results to the vectors, as ``[B, features]``."""

    def __init__(self, shapes: Shapes, cnn: str, features: int | None, layer_norm: bool) -> None:
        super().__init__()
        self._names = list(shapes)
        self.networks = nn.ModuleList(
            _image_network(shape, cnn, features, layer_norm) if len(shape) == 3 else nn.Identity()
            for shape in shapes.values()
        )

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        features = [net(inputs[name]) for name, net in zip(self._names, self.networks, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


def build_encoder(
    shapes: Shapes,
    cnn: str,
    reference: str | None = None,
    cnn_features: int | None = None,
    layer_norm: bool = False,
    parts: Sequence[ObservationPart] = (),
) -> tuple[nn.Module, int]:
    """Return the encoder, ours or the user's, and the width of its output.

    The user's is tried on zeros, with ``inputs.raw`` made from ``parts``.
    """
    if reference is None:
        encoder: nn.Module = _DefaultEncoder(shapes, cnn, cnn_features, layer_norm)
        return encoder, _try_out(encoder, shapes, parts).shape[1]
    kind = load_reference(reference, "--encoder")
    contract = (
        f"It is built from the shapes {dict(shapes)}, is called with a dict of those tensors, "
        "and returns one of shape [batch, features]."
    )
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UsageError(f"--encoder {reference} must be a torch.nn.Module class. {contract}")
    try:
        encoder = kind(dict(shapes))
        features = _try_out(encoder, shapes, parts)
    except Exception as error:
        raise UsageError(
            f"--encoder {reference} failed. {contract}\n{user_traceback(error)}"
        ) from None
    if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != 2:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UsageError(f"--encoder {reference} returned {found} for a batch of 2. {contract}")
    return encoder, features.shape[1]


@torch.no_grad()
def _try_out(encoder: nn.Module, shapes: Shapes, parts: Sequence[ObservationPart]) -> Tensor:
    scaled = {name: torch.zeros(2, *shape) for name, shape in shapes.items()}
    stacks = {part.name: torch.zeros(2, 1, *part.shape) for part in parts}
    return encoder.eval()(Observations(scaled, parts, stacks))
