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

STEP = 4
"""Pixels between the shifts that are tried."""
CELL = 16
"""Pixels between the points at which the field is estimated."""


def _smooth(x: Tensor, size: int) -> Tensor:
    return F.avg_pool2d(x, size, 1, size // 2, count_include_pad=False)


def _contrast(image: Tensor) -> Tensor:
    """Local contrast of brightness: nuclei are dark and glass is bright under every stain."""
    grey = _smooth(F.avg_pool2d(image.float().mean(1, keepdim=True), 2), 3)[..., ::2, ::2]
    detail = grey - _smooth(grey, 7)
    return detail * (_smooth(detail.square(), 7) + 1e-3).rsqrt()


@torch.no_grad()
def block_match(moving: Tensor, fixed: Tensor, reach: int) -> Tensor:
    """The field (B, 2, H / CELL, W / CELL), in full-size pixels, within `reach` pixels of zero."""
    radius = math.ceil(reach / STEP)
    with full_precision(fixed):
        moving, fixed = _contrast(moving), _contrast(fixed)
        height, width = fixed.shape[2:]
        shifted = F.pad(moving, [radius] * 4).unfold(2, height, 1).unfold(3, width, 1)
        products = rearrange(shifted * fixed[:, :, None, None], "b 1 y x h w -> b (y x) h w")
        cells = F.avg_pool2d(products, CELL // STEP, ceil_mode=True)
        cells = cells.contiguous(memory_format=torch.channels_last)
        # The wide window rules out chance matches, and carries the field across empty glass.
        near = _smooth(cells, 3)
        scores = near + _smooth(_smooth(near, 5), 5)
        steps = STEP * torch.arange(-radius, radius + 1.0, device=fixed.device)
        shifts = torch.cartesian_prod(steps, steps).flip(1)
        field = torch.einsum("bshw,sc->bchw", (20 * scores).softmax(1), shifts)
        return _smooth(field, 3)
