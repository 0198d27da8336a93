"""Dense registration of images that already roughly overlie each other, in batches.

From coarse to fine, blocks are matched by local cross-correlation and a smooth field is fitted to
the matches that beat chance. Where two sections share no detail at some scale, that scale moves
nothing: tissue is aligned without forcing one section's cells onto the other's.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vstain.align.features import correlation, density, shrink, structure
from vstain.align.matching import chance_variance, match, node_shape
from vstain.align.smoothing import fit, spread, unfold
from vstain.errors import VstainError
from vstain.hardware import full_precision
from vstain.warps import inside, warp

SMALLEST = 32
"""The shortest side that can be registered, in pixels."""
_COARSEST = 48
_COARSE_LEVELS = 3
# Each pass is a search radius and a window, in the level's pixels, and how freely the field bends.
_FIRST_PASSES = ((8, 32.0, 0.0), (5, 16.0, 1.0), (3, 10.0, 1.0), (2, 8.0, 1.0))
_PASSES = ((5, 20.0, 1.0), (3, 12.0, 1.0), (2, 8.0, 1.0))


@dataclass(frozen=True)
class Alignment:
    nodes: Tensor
    """(B, 2, h, w): displacements in pixels, on a grid from corner to corner of the image."""
    size: tuple[int, int]
    quality: Tensor
    """(B,): the aligned images' correlation, averaged over scales. Chance gives under 0.1."""
    matched: Tensor
    """(B,): the share of the overlap that matches beyond chance, at the scale where most does."""

    @property
    def field(self) -> Tensor:
        """(B, 2, H, W), for `vstain.warps.warp(moving, field)`."""
        return spread(self.nodes, self.size)


@torch.no_grad()
def align(fixed: Tensor, moving: Tensor, finest: int = 512) -> Alignment:
    """Register `moving` onto `fixed`, both (B, 3, H, W) in [-1, 1], each pair on its own.

    Shifts of up to about an eighth of the image are found, and a pair that nothing improves is
    left as it is. `finest` is the longest side at
    which the images are compared.
    """
    if fixed.shape != moving.shape or fixed.ndim != 4 or min(fixed.shape[2:]) < SMALLEST:
        raise VstainError(
            f"Expected two batches of one shape (B, 3, H, W), at least {SMALLEST} px a side, "
            f"got {tuple(fixed.shape)} and {tuple(moving.shape)}."
        )
    with full_precision(fixed):
        ours, theirs = pyramid(density(fixed), finest), pyramid(density(moving), finest)
        found = align_pyramids(ours, theirs, (fixed.shape[2], fixed.shape[3]))
        unmoved = _quality(ours, theirs, torch.zeros_like(found.nodes), found.size)
    better = (found.quality > (unmoved + 0.02).clamp(min=0.1)) | (found.matched > 0.3)
    nodes = found.nodes * better.view(-1, 1, 1, 1)
    return replace(found, nodes=nodes, quality=torch.where(better, found.quality, unmoved))


def align_pyramids(fixed: list[Tensor], moving: list[Tensor], size: tuple[int, int]) -> Alignment:
    """Register two batches of images of `size`, given as the output of `pyramid`."""
    nodes = fixed[0].new_zeros(len(fixed[0]), 2, 2, 2)
    shares = nodes.new_zeros(len(fixed), len(nodes))
    for level, (ours, theirs) in enumerate(zip(fixed, moving, strict=True)):
        nodes = spread(nodes, node_shape(*ours.shape[2:]))
        # The costly levels can only match where the one before did.
        go_on = (shares[level - 1] > 0.1) | (level < _COARSE_LEVELS)
        if go_on.any():
            nodes[go_on], shares[level, go_on] = refine(
                ours[go_on], theirs[go_on], nodes[go_on], size, first=level == 0
            )
    return Alignment(nodes, size, _quality(fixed, moving, nodes, size), shares.amax(dim=0))


def quality(fixed: Tensor, moving: Tensor) -> Tensor:
    """(B,): `Alignment.quality` of two batches of images as they lie."""
    ours, theirs = (pyramid(density(images), 256) for images in (fixed, moving))
    return _quality(ours, theirs, fixed.new_zeros(len(fixed), 2, 2, 2), (1, 1))


def similarity(fixed: Tensor, moving: Tensor, nodes: Tensor, size: tuple[int, int]) -> Tensor:
    """(B,): the correlation of one level of the pyramids, under `nodes`."""
    return correlation(*_overlap(fixed, moving, nodes / _scale(fixed, size)))


def _quality(
    fixed: list[Tensor], moving: list[Tensor], nodes: Tensor, size: tuple[int, int]
) -> Tensor:
    levels = zip(fixed[:_COARSE_LEVELS], moving, strict=False)
    return torch.stack([similarity(*level, nodes, size) for level in levels]).mean(dim=0).clamp(0)


def pyramid(densities: Tensor, finest: int) -> list[Tensor]:
    """Structure maps from about 64 px up to `finest`, each twice as fine as the last."""
    height, width = densities.shape[2:]
    factor = min(1.0, finest / max(height, width))
    levels: list[Tensor] = []
    while not levels or factor * (height * width) ** 0.5 >= _COARSEST:
        densities = shrink(
            densities, (max(2, round(height * factor)), max(2, round(width * factor)))
        )
        levels.append(structure(densities))
        factor /= 2
    return levels[::-1]


def refine(
    fixed: Tensor, moving: Tensor, nodes: Tensor, size: tuple[int, int], first: bool = False
) -> tuple[Tensor, Tensor]:
    """Better nodes from one level of the pyramids, and the share of each image that matched."""
    (rows, columns), scale = node_shape(*fixed.shape[2:]), _scale(fixed, size)
    start = spread(nodes, (rows, columns)) / scale
    chance, change = chance_variance(fixed, moving), torch.zeros_like(start)
    passes = []
    for radius, window, bend in _FIRST_PASSES if first else _PASSES:
        found = match(*_overlap(fixed, moving, start + change), chance, radius, window)
        change = fit(change + found.shift, found.precision, change, 4.0 if first else 1.0, bend)
        passes.append(found)
    wide = passes[-len(_PASSES)]
    matched, total = ((wide.texture * part).sum(dim=(1, 2, 3)) for part in (wide.confidence, 1))
    spacing = (size[0] - 1) / (rows - 1), (size[1] - 1) / (columns - 1)
    return unfold((start + change) * scale, spacing), matched / (total + 1e-6)


def _overlap(fixed: Tensor, moving: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Both maps on the fixed grid, and blank where the moving image does not reach."""
    field = spread(nodes, (fixed.shape[2], fixed.shape[3]))
    valid = inside(field)
    return fixed * valid, warp(moving, field) * valid


def _scale(level: Tensor, size: tuple[int, int]) -> Tensor:
    return level.new_tensor([size[1] / level.shape[3], size[0] / level.shape[2]]).view(1, 2, 1, 1)
