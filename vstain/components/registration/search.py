"""A first guess at the field, by block matching.

A convolutional net learns shifts larger than a nucleus very slowly, because no loss has a gradient
towards a match that far away. Trying every shift on a coarse grid gives it a start within reach.
"""

import math

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from vstain.hardware import full_precision
from vstain.warps import warp

_CELL = 16
"""Pixels between the points at which the field is estimated."""


def _smooth(x: Tensor, size: int) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    return F.avg_pool2d(x, size, 1, size // 2, count_include_pad=False)


def _match(greys: Tensor, step: int, radius: int, wide: bool) -> Tensor:
    """Try shifts `step` pixels apart, and weigh each by how well local contrast agrees under it.

    Contrast holds across stains, since nuclei are dark and glass is bright under all of them.
    """
    greys = _smooth(F.avg_pool2d(greys, step // 2, ceil_mode=True), 3)[..., ::2, ::2]
    detail = greys - _smooth(greys, 7)
    moving, fixed = (detail * (_smooth(detail.square(), 7) + 1e-3).rsqrt()).contiguous().unbind(1)
    side = 2 * radius + 1
    shifted = F.pad(moving, [radius] * 4).unfold(1, side, 1).unfold(2, side, 1)
    products = rearrange(shifted * fixed[..., None, None], "b h w y x -> b (y x) h w")
    scores = _smooth(F.avg_pool2d(products, _CELL // step, ceil_mode=True), 3)
    if wide:
        # The wide window rules out chance matches, and carries the field across empty glass.
        scores = scores + _smooth(_smooth(scores, 5), 5)
    steps = step * torch.arange(-radius, radius + 1.0, device=greys.device)
    shifts = torch.cartesian_prod(steps, steps).flip(1)
    return torch.einsum("bshw,sc->bchw", (20 * scores).softmax(1), shifts)


@torch.no_grad()
def block_match(moving: Tensor, fixed: Tensor, reach: int) -> Tensor:
    """A smooth field (B, 2, H, W) within about `reach` pixels of zero: a coarse and a fine pass."""
    size = fixed.shape[2:]
    with full_precision(fixed):
        moving, fixed = (image.float().mean(1, keepdim=True) for image in (moving, fixed))
        cells = _smooth(_match(torch.cat([moving, fixed], 1), 4, math.ceil(reach / 4), True), 3)
        moved = warp(moving, F.interpolate(cells, size, mode="bilinear"))
        cells = cells + _match(torch.cat([moved, fixed], 1), 2, 2, False)
        return F.interpolate(cells, size, mode="bilinear")
