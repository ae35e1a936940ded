"""FeCAM's repairs to a covariance, and distances under many covariances at once."""

import logging

import torch
from torch import Tensor

from cilbench.methods.parts.doubles import in_float64
from cilbench.methods.parts.heads import wide_linear

log = logging.getLogger(__name__)

_VALUES_AT_ONCE = 2**21
_BAND = 128


def shrink(covariance: Tensor, gamma1: float, gamma2: float, skip_zeros: bool = True) -> Tensor:
    """Add the mean variance to the diagonal, and the mean covariance to everything else."""
    identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    off_diagonal = covariance * (1 - identity)
    entries = (off_diagonal if skip_zeros else 1 - identity).count_nonzero().clamp(min=1)
    variance, cross = covariance.diagonal().mean(), off_diagonal.sum() / entries
    return covariance + gamma1 * variance * identity + gamma2 * cross * (1 - identity)


def whitener(points: Tensor, gamma1: float, gamma2: float, passes: int) -> Tensor:
    """W with W W^T = the inverse of the points' shrunken correlation matrix: a distance is then |delta W|^2."""
    points = in_float64(points)
    identity = torch.eye(points.shape[1], dtype=points.dtype, device=points.device)
    if (points == points[0]).all():
        return identity
    # With many dead features, skipping the zeros inflates the mean covariance until the matrix is indefinite.
    for skip_zeros in (True, False):
        matrix = points.T.cov()
        for _ in range(passes):
            matrix = shrink(matrix, gamma1, gamma2, skip_zeros)
        deviations = matrix.diagonal().sqrt()
        factor, failed = torch.linalg.cholesky_ex(matrix / deviations.outer(deviations))
        if not failed:
            return torch.linalg.solve_triangular(factor, identity, upper=False).T
        remedy = "counting its zeros too" if skip_zeros else "using the identity"
        log.warning("FeCAM: a class's shrunken covariance is indefinite; %s", remedy)
    return identity


def squared_distances(points: Tensor, centres: Tensor, whiteners: Tensor) -> Tensor:
    """Points x classes. A whitener is upper triangular, so each band of its columns reads only the features before."""
    dim, distances = points.shape[1], points.new_zeros(len(points), len(centres))
    together = max(1, _VALUES_AT_ONCE // (len(points) * min(dim, _BAND)))
    for start in range(0, dim, _BAND):
        end = start + _BAND
        leading = points[:, :end].contiguous()
        for first in range(0, len(centres), together):
            block = slice(first, first + together)
            rows = whiteners[block, :end, start:end].mT
            whitened = wide_linear(leading, rows.flatten(0, 1), -(rows @ centres[block, :end, None]).flatten())
            distances[:, block] += torch.linalg.vector_norm(whitened.unflatten(1, rows.shape[:2]), dim=2).square()
    return distances
