"""The distributions of ``--distribution``. Each is a ``Continuous``, over ``[B, C]`` values."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from a2c_ppo_acktr.maths.distributions import LOG_SQRT_TWO_PI

_TANH_EDGE = 1 - 1e-5  # nearer to 1, float32 no longer tells what went into a tanh
_BETA_EDGE = 1e-6
_GAMMA_TRIES = 4  # each is accepted 95 times in 100, or more
_SDE_VARIANCE_FLOOR = 1e-6


class Normal:
    """Normal distributions with a ``[B, C]`` mean, and a ``log_std`` of ``[C]`` or ``[B, C]``."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + self.log_std.exp() * noise

    def log_prob(self, values: Tensor) -> Tensor:
        scores = (values - self.mean) / self.log_std.exp()
        return -0.5 * scores.square() - self.log_std - LOG_SQRT_TWO_PI

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + LOG_SQRT_TWO_PI).expand_as(self.mean)

    def kl(self, other: "Normal") -> Tensor:
        """Return ``log(s'/s) + (s² + (m - m')²) / 2s'² - 1/2``."""
        log_ratio = self.log_std - other.log_std
        scores = (self.mean - other.mean) / other.log_std.exp()
        return 0.5 * ((2 * log_ratio).expm1() + scores.square()) - log_ratio


class StateDependentNoise(Normal):
    """gSDE (Raffin et al. 2021): the mean, plus ``[B, F]`` features times a random matrix.

    ``log_scales`` is ``[F, C]``: the log standard deviation of each entry of the matrix.
    """

    def __init__(self, mean: Tensor, features: Tensor, log_scales: Tensor) -> None:
        self._features, self._scales = features.detach(), log_scales.exp()
        variance = self._features.square() @ self._scales.square() + _SDE_VARIANCE_FLOOR
        super().__init__(mean, 0.5 * variance.log())

    def sample(self, noise: Tensor) -> Tensor:
        """Return ``[B, C]`` values, from ``[B, F * C]`` standard normal numbers."""
        matrices = noise.unflatten(1, self._scales.shape) * self._scales
        return self.mean + (self._features[:, :, None] * matrices).sum(1)


class SquashedNormal(Normal):
    """``centre + radius * tanh(u)``, where ``u`` is normal (Haarnoja et al. 2018)."""

    def __init__(self, mean: Tensor, log_std: Tensor, centre: Tensor, radius: Tensor) -> None:
        super().__init__(mean, log_std)
        self._centre, self._radius = centre, radius

    def sample(self, noise: Tensor) -> Tensor:
        return self._centre + self._radius * super().sample(noise).tanh()

    def log_prob(self, values: Tensor) -> Tensor:
        """Return the ``[B, C]`` log densities.

        A value at a bound has the probability of all the ``u`` that give it. The density of one
        such ``u`` would pull on a mean that lies further out.
        """
        squashed = (values - self._centre) / self._radius
        at_edge = squashed.abs() >= _TANH_EDGE
        inner = squashed.clamp(-_TANH_EDGE, _TANH_EDGE).atanh()
        density = super().log_prob(inner) - _log_tanh_slope(inner) - self._radius.log()
        beyond = (self.mean - inner) * inner.sign() / self.log_std.exp()
        # Zeros where it is not used: far out, its gradient overflows.
        tail: Tensor = torch.special.log_ndtr(torch.where(at_edge, beyond, 0))
        return torch.where(at_edge, tail, density)

    def entropy(self) -> Tensor:
        """Return the normal's entropy plus the squashing's mean log slope, on a grid of points."""
        scores = torch.linspace(-5, 5, 21, device=self.mean.device)
        inner = self.mean[..., None] + self.log_std.exp()[..., None] * scores
        slope = (_log_tanh_slope(inner) * (-0.5 * scores.square()).softmax(0)).sum(2)
        return super().entropy() + slope + self._radius.log()


def _log_tanh_slope(inner: Tensor) -> Tensor:
    """Return ``log(1 - tanh²)``, in a form that stays exact for large arguments."""
    return 2 * (math.log(2) - inner - softplus(-2 * inner))


class Beta:
    """Beta distributions over ``centre ± radius`` (Chou et al. 2017).

    ``alpha`` and ``beta`` are ``[B, C]``, and must be at least 1.
    """

    NORMALS = 4 * _GAMMA_TRIES  # for each value: two gammas, and two numbers for each try

    def __init__(self, alpha: Tensor, beta: Tensor, centre: Tensor, radius: Tensor) -> None:
        self.alpha, self.beta, self._centre, self._radius = alpha, beta, centre, radius

    def sample(self, noise: Tensor) -> Tensor:
        """Draw values. Zero noise gives ``(a - 1/3) / (a + b - 2/3)``, near the median."""
        shapes = torch.stack([self.alpha, self.beta], 1)
        upper, lower = _gamma(shapes, noise.unflatten(1, (_GAMMA_TRIES, 2, 2, -1))).unbind(1)
        return self._centre + self._radius * (upper - lower) / (upper + lower)

    def log_prob(self, values: Tensor) -> Tensor:
        share = (0.5 + 0.5 * (values - self._centre) / self._radius).clamp(
            _BETA_EDGE, 1 - _BETA_EDGE
        )
        powers = (self.alpha - 1) * share.log() + (self.beta - 1) * (-share).log1p()
        return powers - self._log_normaliser()

    def entropy(self) -> Tensor:
        log_share, log_rest = self._mean_logs()
        return self._log_normaliser() - (self.alpha - 1) * log_share - (self.beta - 1) * log_rest

    def kl(self, other: "Beta") -> Tensor:
        log_share, log_rest = self._mean_logs()
        powers = (self.alpha - other.alpha) * log_share + (self.beta - other.beta) * log_rest
        return powers + other._log_normaliser() - self._log_normaliser()

    def _log_normaliser(self) -> Tensor:
        log_beta = self.alpha.lgamma() + self.beta.lgamma() - (self.alpha + self.beta).lgamma()
        return log_beta + (2 * self._radius).log()

    def _mean_logs(self) -> tuple[Tensor, Tensor]:
        """Return ``E log x`` and ``E log(1 - x)``."""
        both = (self.alpha + self.beta).digamma()
        return self.alpha.digamma() - both, self.beta.digamma() - both


def _gamma(shapes: Tensor, noise: Tensor) -> Tensor:
    """Draw a gamma variate for each of ``[B, ...]`` shapes (Marsaglia and Tsang 2000).

    ``noise`` is ``[B, tries, 2, ...]`` standard normal numbers, for their rejection method.
    All four tries fail less than 6 times in a million; the result is then ``shape - 1/3``.
    """
    middle = shapes[:, None] - 1 / 3
    normals, uniforms = noise[:, :, 0], 0.5 + 0.5 * (noise[:, :, 1] / math.sqrt(2)).erf()
    roots = 1 + normals / (9 * middle).sqrt()
    cubes = roots.clamp(min=1e-10) ** 3
    limits = 0.5 * normals.square() + middle * (1 - cubes + cubes.log())
    accepted = (roots > 0) & (uniforms.log() < limits)
    chosen = torch.ones_like(shapes)
    for is_accepted, cube in zip(accepted.unbind(1), cubes.unbind(1), strict=True):
        chosen = torch.where(is_accepted, cube, chosen)
    return middle[:, 0] * chosen
