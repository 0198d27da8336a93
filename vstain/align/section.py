"""The part of a slide that holds tissue, small enough to register and without pen marks."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from torch import Tensor

from vstain.align.dense import SMALLEST
from vstain.align.features import density
from vstain.align.pixels import to_batch
from vstain.align.transform import Floats
from vstain.errors import VstainError
from vstain.images import Pixels
from vstain.slide.reader import Slide
from vstain.slide.tissue import Mask, ink_mask, tissue_mask

SIDE = 1200
"""The side of a square with the most pixels that a section has."""


@dataclass(frozen=True)
class Section:
    pixels: Pixels
    tissue: Mask
    densities: Tensor
    """(1, 2, H, W)."""
    x: int
    y: int
    downsample: float

    @property
    def to_slide(self) -> Floats:
        """The 3 x 3 matrix from this image's pixels to the slide's."""
        step = self.downsample
        return np.array([[step, 0, step * self.x], [0, step, step * self.y], [0, 0, 1]])


def pen(pixels: Pixels) -> Mask:
    """Strokes of ink. The darkest DAB is nearly black too, but stays brown and is never solid."""
    ink = ink_mask(pixels) & (pixels[..., 0].astype(np.int16) - pixels[..., 2] < 8)
    return (
        ndimage.maximum_filter(ndimage.minimum_filter(ink, 4), 4, origin=-1) if ink.any() else ink
    )


def read_section(slide: Slide) -> Section:
    if min(slide.width, slide.height) < 2 * SMALLEST:
        raise VstainError(f"{slide.path} is under {2 * SMALLEST} px a side, too small to register.")
    coarse = _downsample(slide.width, slide.height)
    pixels = slide.overview(coarse)
    tissue, _ = _tissue(pixels)
    if tissue.sum() < 100:
        raise VstainError(f"{slide.path} is blank: no tissue was found in it.")
    (left, right), (top, bottom) = (_extent(tissue.sum(axis=axis)) for axis in (0, 1))
    step = _downsample((right - left) * coarse, (bottom - top) * coarse)
    if step > coarse / 1.5:
        pixels, step = pixels[top:bottom, left:right], coarse
    else:
        left, top, right, bottom = (int(at * coarse / step) for at in (left, top, right, bottom))
        pixels = slide.read(left, top, right - left, bottom - top, step)
    tissue, ink = _tissue(pixels)
    clean = pixels
    if ink.any():
        nearest = ndimage.distance_transform_edt(ink, return_distances=False, return_indices=True)
        clean = pixels[tuple(nearest)]
    return Section(pixels, tissue, density(to_batch([clean])), left, top, step)


def _downsample(width: float, height: float) -> float:
    return max(1.0, (width * height) ** 0.5 / SIDE)


def _tissue(pixels: Pixels) -> tuple[Mask, Mask]:
    """Where there is tissue, and where there is ink or its fringe."""
    ink = ndimage.maximum_filter(pen(pixels), 7)
    return tissue_mask(pixels) & ~ink, ink


def _extent(counts: Floats) -> tuple[int, int]:
    """The span that holds the tissue but for specks, with a margin."""
    first, last = np.searchsorted(counts.cumsum(), counts.sum() * np.array([0.002, 0.998]))
    margin = max(SMALLEST, (last - first) // 12)
    return max(0, int(first - margin)), min(len(counts), int(last + margin))
