"""From scattered matches to a smooth field without folds. Fields are (B, 2, h, w), on nodes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from vstain.align.features import bell, blur

_BENDS = ((2.0, 0.4), (4.0, 1.0), (8.0, 1.5))
"""The prior's length scales, in nodes, each with its typical displacement, in pixels."""
_MOST_STRAIN = 0.4


def spread(nodes: Tensor, size: tuple[int, int]) -> Tensor:
    """The same displacements on another grid between the same corners, such as every pixel."""
    return F.interpolate(nodes, size, mode="bilinear", align_corners=True)


def trend(nodes: Tensor, sigma: float) -> Tensor:
    """The field blurred over `sigma` nodes, with its affine part kept to the very edge."""
    planes = _planes(nodes)
    affine = (nodes.flatten(2) @ torch.linalg.pinv(planes.T) @ planes.T).view_as(nodes)
    return affine + blur(nodes - affine, sigma)


def _planes(like: Tensor) -> Tensor:
    """(h * w, 3): the basis of affine fields."""
    y, x = (torch.arange(side, device=like.device) - (side - 1) / 2 for side in like.shape[2:])
    return F.pad(torch.cartesian_prod(y, x) / max(like.shape[2:]), (0, 1), value=1.0)


def fit(target: Tensor, precision: Tensor, start: Tensor, affine: float, bend: float) -> Tensor:
    """The likeliest field under a Gaussian-process prior: an affine part plus smooth bends.

    `affine` is the typical size of the former in pixels, and `bend` scales the latter. Matches
    that disagree with their neighbours lose their weight (Cauchy's loss).
    """
    covariance = _prior(target, affine, bend)
    field = start
    for tolerance in (4.0, 1.5):
        error = (target - field).square().sum(dim=1)[:, None, None]
        field = _solve(target, precision / (1 + error / tolerance**2), covariance)
    return field


def _prior(like: Tensor, affine: float, bend: float) -> Callable[[Tensor], Tensor]:
    y, x = (torch.arange(float(side), device=like.device) for side in like.shape[2:])
    kernels = [
        (bell(y, y, length) * (bend * size) ** 2, bell(x, x, length)) for length, size in _BENDS
    ]
    planes = affine * _planes(like)

    def covariance(values: Tensor) -> Tensor:
        result = (values.flatten(2) @ planes @ planes.T).view_as(values)
        for rows, columns in kernels:
            result += rows @ values @ columns
        return result

    return covariance


def _solve(target: Tensor, precision: Tensor, covariance: Callable[[Tensor], Tensor]) -> Tensor:
    """Conjugate gradients on (precision + covariance⁻¹) u = precision · target.

    With the covariance as preconditioner its inverse is never needed: `dual` tracks it.
    """

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum(dim=(1, 2, 3), keepdim=True)

    field = torch.zeros_like(target)
    dual = residual = (precision * target[:, None]).sum(dim=2)
    direction = covariance(residual)
    size = dot(residual, direction)
    for _ in range(20):
        change = (precision * direction[:, None]).sum(dim=2) + dual
        step = size / (dot(direction, change) + 1e-12)
        field, residual = field + step * direction, residual - step * change
        smoothed, before = covariance(residual), size
        size = dot(residual, smoothed)
        turn = size / (before + 1e-12)
        direction, dual = smoothed + turn * direction, residual + turn * dual
    return field


def unfold(field: Tensor, spacing: tuple[float, float]) -> Tensor:
    """Smooth the field where it is strained too far. `spacing` is the nodes' (y, x) distance.

    No edge between nodes then changes by more than 40 % of its length, so the Jacobian of the
    bilinear field has a determinant of at least 0.2 everywhere.
    """
    for _ in range(30):
        excess = _strain(field, spacing) > _MOST_STRAIN
        if not excess.any():
            return field
        field = field.lerp(blur(field, 1.0), (3 * blur(excess.float(), 1.0)).clamp(max=1))
    worst = _strain(field, spacing).amax(dim=(2, 3), keepdim=True)
    shift = field.mean(dim=(2, 3), keepdim=True)
    return shift + (field - shift) * (_MOST_STRAIN / worst).clamp(max=1)


def _strain(field: Tensor, spacing: tuple[float, float]) -> Tensor:
    down, across = (
        field.diff(dim=axis).square().sum(dim=1, keepdim=True).sqrt() for axis in (2, 3)
    )
    return torch.maximum(F.pad(down / spacing[0], (0, 0, 0, 1)), F.pad(across / spacing[1], (0, 1)))
