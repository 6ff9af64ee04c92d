"""Networks that turn the scaled parts of an observation into one row of features."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from a2c_ppo_acktr.core.errors import UsageError
from a2c_ppo_acktr.core.plugins import load_reference, user_traceback
from a2c_ppo_acktr.core.types import SMALLEST_SCREEN
from a2c_ppo_acktr.policy.layers import orthogonal

Shapes = Mapping[str, tuple[int, ...]]

# Channels, kernel and stride of each convolution; then the width of the linear layer.
_SCREEN_NETWORKS = {
    "upstream": ([(32, 8, 4), (64, 4, 2), (32, 3, 1)], 512),
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512),
}
_GRID_NETWORK = ([(16, 3, 1), (32, 3, 1)], 128)
_LARGEST_FINE_GRID = 16


def _image_network(shape: tuple[int, ...], cnn: str) -> nn.Sequential:
    """For a ``(channels, height, width)`` image. Small grids keep every cell."""
    channels, height, width = shape
    convolutions, features = _SCREEN_NETWORKS[cnn]
    if min(height, width) < SMALLEST_SCREEN:
        convolutions, features = _GRID_NETWORK
        if min(height, width) > _LARGEST_FINE_GRID:
            convolutions = [*convolutions, (32, 3, 2)]
    layers: list[nn.Module] = []
    for filters, kernel, stride in convolutions:
        layers += [orthogonal(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU(inplace=True)]
        channels = filters
        height, width = ((side - kernel) // stride + 1 for side in (height, width))
    linear = orthogonal(nn.Linear(channels * height * width, features))
    network = nn.Sequential(*layers, nn.Flatten(), linear, nn.ReLU(inplace=True))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class _DefaultEncoder(nn.Module):
    """A network for each image; vectors pass through."""

    def __init__(self, shapes: Shapes, cnn: str) -> None:
        super().__init__()
        self._names = list(shapes)
        self.networks = nn.ModuleList(
            _image_network(shape, cnn) if len(shape) == 3 else nn.Identity()
            for shape in shapes.values()
        )

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        features = [net(inputs[name]) for name, net in zip(self._names, self.networks, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


def build_encoder(shapes: Shapes, cnn: str, reference: str | None = None) -> tuple[nn.Module, int]:
    """Return the encoder, ours or the user's, and the width of its output."""
    if reference is None:
        encoder: nn.Module = _DefaultEncoder(shapes, cnn)
        return encoder, _try_out(encoder, shapes).shape[1]
    kind = load_reference(reference, "--encoder")
    contract = (
        f"It is built from the shapes {dict(shapes)}, is called with a dict of those tensors, "
        "and returns one of shape [batch, features]."
    )
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UsageError(f"--encoder {reference} must be a torch.nn.Module class. {contract}")
    try:
        encoder = kind(dict(shapes))
        features = _try_out(encoder, shapes)
    except Exception as error:
        raise UsageError(
            f"--encoder {reference} failed. {contract}\n{user_traceback(error)}"
        ) from None
    if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != 2:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UsageError(f"--encoder {reference} returned {found} for a batch of 2. {contract}")
    return encoder, features.shape[1]


@torch.no_grad()
def _try_out(encoder: nn.Module, shapes: Shapes) -> Tensor:
    return encoder.eval()({name: torch.zeros(2, *shape) for name, shape in shapes.items()})
