"""Kronecker-factored curvature (Martens and Grosse 2015; Grosse and Martens 2016).

A layer's Fisher matrix is taken to be ``G ⊗ A``: A is the second moment of its inputs, with a 1
appended for the bias, and G that of the log-likelihood's gradient at its outputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_JITTER = 1e-6  # of the mean eigenvalue


class Spectrum(NamedTuple):
    values: Tensor
    vectors: Tensor


def second_moment(rows: Tensor, weights: Tensor) -> Tensor:
    """Return the ``[D, D]`` sum of ``weights[b] x[b,t] x[b,t]ᵀ`` over ``[B, places, D]`` rows."""
    flat = (rows * weights.sqrt()[:, None, None]).flatten(0, 1)
    return flat.T @ flat


def decompose(factor: Tensor) -> Spectrum | None:
    """Eigendecompose a ``[D, D]`` factor. Return None if even float64 with jitter fails."""

    def steadied() -> Tensor:
        exact = factor.double().clone()
        exact.diagonal().add_(_JITTER * exact.diagonal().mean().clamp(min=_JITTER))
        return exact

    for matrix in (lambda: factor, steadied):
        try:
            values, vectors = torch.linalg.eigh(matrix())
        except torch.linalg.LinAlgError:
            continue
        if values.is_meta or (values.isfinite().all() and vectors.isfinite().all()):
            return Spectrum(values.clamp(min=0).to(factor.dtype), vectors.to(factor.dtype))
    return None


def precondition(gradient: Tensor, inputs: Spectrum, outputs: Spectrum, damping: float) -> Tensor:
    """Apply ``(G ⊗ A + damping I)⁻¹`` to an ``[outputs, inputs]`` gradient.

    The eigenvectors of a Kronecker product are those of its factors, so this is exact.
    """
    rotated = outputs.vectors.T @ gradient @ inputs.vectors
    rotated = rotated / (outputs.values[:, None] * inputs.values + damping)
    return outputs.vectors @ rotated @ inputs.vectors.T
