"""Block matching that says how sure it is.

Nodes are spread evenly from corner to corner of the image, about `CELL` pixels apart.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from vstain.align.features import bell

CELL = 8


@dataclass(frozen=True)
class Matches:
    shift: Tensor
    """(B, 2, h, w): where each node's surroundings lie in the moving image, in pixels."""
    precision: Tensor
    """(B, 2, 2, h, w): the inverse covariance of `shift`. An edge fixes one direction only."""
    confidence: Tensor
    """(B, 1, h, w): from 0 for a match that chance explains, to 1."""
    texture: Tensor
    """(B, 1, h, w): how much there is to match in the fixed image."""


def node_shape(height: int, width: int) -> tuple[int, int]:
    return -(-height // CELL) + 1, -(-width // CELL) + 1


def chance_variance(fixed: Tensor, moving: Tensor) -> Tensor:
    """(B, 1, 1, 1): the variance of a sum of products by chance, per unit of `fixed`'s energy.

    Neighbouring pixels are not independent, least of all along fibres and edges, so this is
    measured: over every circular shift of one image against the other, by Parseval's theorem.
    """
    cross = (torch.fft.fft2(fixed, norm="ortho") * torch.fft.fft2(moving, norm="ortho").conj()).sum(
        1
    )
    variance = torch.view_as_real(cross).square().sum(dim=(1, 2, 3))
    energy = _cell_sums(moving.square()).flatten(1)
    covered = (energy.mean(dim=1).square() + 1e-6) / (energy.square().mean(dim=1) + 1e-6)
    variance = variance / (fixed.square().sum(dim=(1, 2, 3)) * covered + 1e-6)
    return variance.clamp(min=2).view(-1, 1, 1, 1)


def match(fixed: Tensor, moving: Tensor, chance: Tensor, radius: int, window: float) -> Matches:
    """Try every shift up to `radius`, in a Gaussian `window` around each node."""
    height, width = fixed.shape[2:]
    sums = _products(fixed, moving, radius)
    rows, columns = (_window(side, window, fixed.device) for side in (height, width))
    texture = rows.square() @ _cell_sums(fixed.square()) @ columns.square().T
    scores = (rows @ sums @ columns.T * torch.rsqrt(chance * (texture + CELL**2))).clamp(min=0)
    best = scores.amax(dim=1, keepdim=True)
    # The likelihood is exp(score² / 2). Tempering it keeps a peak wide enough to interpolate.
    sharpness = (best.square() / 2).clamp(max=10)
    odds = torch.softmax(sharpness * (scores / (best + 1e-6)).square(), dim=1)
    steps = torch.arange(-radius, radius + 1.0, device=fixed.device)
    shifts = torch.cartesian_prod(steps, steps).flip(1)
    mean = torch.einsum("bdhw,di->bihw", odds, shifts)
    second = torch.einsum("bdhw,dij->bijhw", odds, shifts[:, :, None] * shifts[:, None])
    (xx, xy), (_, yy) = (second - mean[:, :, None] * mean[:, None]).permute(1, 2, 0, 3, 4)
    xx, yy = xx + 0.05, yy + 0.05
    precision = torch.stack([yy, -xy, -xy, xx], dim=1) / (xx * yy - xy.square())[:, None]
    luck = math.sqrt(2 * math.log(len(shifts))) - 0.3  # The best of so many tries, by chance.
    confidence = ((best - luck) / 1.5).clamp(0, 1).square()
    # Windows overlap, and each pixel's evidence must count once.
    precision = precision * confidence * (CELL / window) ** 2
    return Matches(mean, precision.unflatten(1, (2, 2)), confidence, texture)


def _products(fixed: Tensor, moving: Tensor, radius: int) -> Tensor:
    """`_cell_sums` of `fixed` times `moving` at every shift, as (B, shifts, H / CELL, W / CELL).

    Each cell is the kernel of a depthwise convolution over its own surroundings.
    """
    rest = (0, -fixed.shape[3] % CELL, 0, -fixed.shape[2] % CELL)
    side = CELL + 2 * radius
    cells = F.pad(fixed, rest).unfold(2, CELL, CELL).unfold(3, CELL, CELL)
    around = (
        F.pad(moving, [edge + radius for edge in rest]).unfold(2, side, CELL).unfold(3, side, CELL)
    )
    around = around.permute(4, 5, 0, 1, 2, 3).reshape(1, side, side, -1).permute(0, 3, 1, 2)
    sums = F.conv2d(around, cells.reshape(-1, 1, CELL, CELL), groups=around.shape[1])
    sums = sums.permute(0, 2, 3, 1).reshape(-1, *cells.shape[:4])
    return sums.sum(dim=2).transpose(0, 1).contiguous()


def _cell_sums(images: Tensor) -> Tensor:
    """Sums over channels and over cells: (B, C, H, W) -> (B, 1, H / CELL, W / CELL)."""
    return F.avg_pool2d(images.sum(dim=1, keepdim=True), CELL, ceil_mode=True, divisor_override=1)


def _window(side: int, sigma: float, device: torch.device) -> Tensor:
    cells = -(-side // CELL)
    centres = torch.arange(cells, device=device) * CELL + (CELL - 1) / 2
    return bell(torch.linspace(0, side - 1, cells + 1, device=device), centres, sigma)
