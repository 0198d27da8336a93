"""Following vessels, ducts and edges from one section into the next.

Structures run obliquely through a block, so each moves its own way between sections. A flexible
field follows them, by gradient descent on the correlation with a diffusion penalty. It stretches
the tissue between them, and so is not used for training pairs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from vstain.align.features import blur, shrink
from vstain.align.smoothing import spread, trend, unfold
from vstain.warps import inside, warp

_STEPS, _RATE, _STIFFNESS, _NODE = 70, 0.4, 1.5, 8 / 3


def follow(
    fixed: Tensor, moving: Tensor, valid: Tensor, nodes: Tensor, size: tuple[int, int]
) -> Tensor:
    """Refine (1, 2, h, w) `nodes` onto a finer grid, comparing the images at `size`.

    `fixed` and `moving` are densities of one shape, and `valid` is 1 where `moving` has content.
    """
    height, width = fixed.shape[2:]
    # Coarse matches follow outlines that change between sections, so only their trend is kept.
    start = trend(nodes, 4.0)
    field = spread(start, (height, width))
    ours, theirs = _outlines(fixed, size), _outlines(warp(moving, field, "bicubic"), size)
    covered = shrink(warp(valid, field) * inside(field), size)
    rows, columns = (int(side / _NODE) + 2 for side in size)

    def cost(free: Tensor) -> Tensor:
        change = blur(free, 1.0)
        warped = warp(theirs, spread(change, size))
        down, across = (change.diff(dim=axis).square().sum(dim=1).mean() for axis in (2, 3))
        # The square term keeps the field from gaining by magnifying strong structures.
        agreement = (covered * warped * (ours - warped / 10)).sum(dim=1).mean()
        return _STIFFNESS * (down + across) / _NODE**2 - agreement

    free = _descend(cost, fixed.new_zeros(1, 2, rows, columns))
    spacing = (height - 1) / (rows - 1), (width - 1) / (columns - 1)
    change = blur(free, 1.0) * nodes.new_tensor([width / size[1], height / size[0]]).view(
        1, 2, 1, 1
    )
    in_nodes = change / nodes.new_tensor(spacing[::-1]).view(1, 2, 1, 1)
    return unfold(change + warp(spread(start, (rows, columns)), in_nodes), spacing)


def _descend(cost: Callable[[Tensor], Tensor], free: Tensor) -> Tensor:
    """Adam. `torch.optim` imports the compiler first, which takes longer than all of this."""
    mean, square = torch.zeros_like(free), torch.zeros_like(free)
    for step in range(1, _STEPS + 1):
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(cost(free.requires_grad_()), free)
        mean, square = mean.lerp(slope, 0.2), square.lerp(slope.square(), 0.01)
        typical = (square / (1 - 0.99**step)).sqrt() + 1e-8
        free = free.detach() - _RATE * mean / (1 - 0.8**step) / typical
    return free


def _outlines(densities: Tensor, size: tuple[int, int]) -> Tensor:
    """(1, 4, *size): lumens, the x and y slopes of the density, and edges of either sign."""
    grey = densities.mean(dim=1, keepdim=True)
    grey = (grey - grey.flatten()[::7].quantile(0.1)).clamp(min=0)
    grey = shrink(grey / (grey.mean() + 1e-3), size)
    lumens = (blur(grey, 1.0) + 0.2).log()
    slopes = torch.cat(torch.gradient(blur(grey, 1.5), dim=(3, 2)), dim=1)
    edges = torch.hypot(*torch.gradient(blur(grey, 1.2), dim=(3, 2)))
    bands = (
        (blur(lumens, 0.7) - blur(lumens, 2.5), 0.5),
        (slopes, 0.3),
        (edges - blur(edges, 2.5), 0.3),
    )
    maps = []
    for band, weight in bands:
        energy = blur(band.square().sum(dim=1, keepdim=True), 2.5)
        maps.append(band * (2 * weight / (energy + energy.mean() + 1e-9)).sqrt())
    return torch.cat(maps, dim=1)
