"""One coarse pass over a slide: where its tissue is, and which tiles stand for it."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from vstain.errors import VstainError
from vstain.images import Pixels, resize
from vstain.slide.reader import Slide
from vstain.slide.regions import Polygon, region_mask
from vstain.slide.tissue import Mask, glass_colour, tissue_mask

SURVEY_MPP = 4.0
"""Fine enough for a single nucleus."""
_LARGEST_SURVEY = 2**27
PREVIEW = 1024


@dataclass(frozen=True)
class Survey:
    downsample: float
    """Of the masks."""
    tissue: Mask
    cover: Mask
    """What gets stained: the tissue inside the region, its narrow gaps and a rim of one pixel."""
    interior: Mask
    """The tissue and its narrow gaps, without the outermost pixel, which may be part glass."""
    glass: tuple[int, int, int]
    preview: Pixels

    def centres(self, count: int) -> list[tuple[float, float]]:
        """Full-resolution x and y of points spread evenly over the tissue, the same each time."""
        above = np.cumsum(np.count_nonzero(self.tissue, axis=1))
        points = []
        for index in range(count):
            row = int(np.searchsorted(above, (index + 0.5) / count * above[-1]))
            columns = np.flatnonzero(self.tissue[row])
            # Steps of the golden ratio never bunch.
            column = columns[int((0.5 + index * 0.618034) % 1 * len(columns))]
            points.append(((column + 0.5) * self.downsample, (row + 0.5) * self.downsample))
        return points

    def covered(self, x: int, y: int, side: int) -> int:
        """How many pixels of the cover touch a full-resolution square."""
        left, top = (max(0, int(start / self.downsample) - 1) for start in (x, y))
        right, bottom = (math.ceil((start + side) / self.downsample) + 1 for start in (x, y))
        return int(np.count_nonzero(self.cover[top:bottom, left:right]))

    def enlarged(
        self, mask: Mask, x: int, y: int, width: int, height: int, downsample: float
    ) -> Image.Image:
        """A mask over a region that `Slide.read` would give, with a soft edge, from 0 to 255."""
        ratio = downsample / self.downsample
        reach = math.ceil(ratio) + 1
        columns, rows = (
            np.arange(math.floor(start * ratio) - reach, math.ceil((start + size) * ratio) + reach)
            for start, size in ((x, width), (y, height))
        )
        tall, wide = mask.shape
        part = mask[np.ix_(rows.clip(0, tall - 1), columns.clip(0, wide - 1))]
        left, top = x * ratio - columns[0], y * ratio - rows[0]
        box = left, top, left + width * ratio, top + height * ratio
        image = Image.fromarray(part * np.uint8(255))
        return image.resize((width, height), Image.Resampling.BILINEAR, box)


def survey(slide: Slide, region: list[Polygon] | None = None) -> Survey:
    # A power of two is likely to be one of the file's own levels.
    downsample = max(1, 2 ** round(math.log2(SURVEY_MPP / slide.require_mpp())))
    while math.prod(slide.size_at(downsample)) > _LARGEST_SURVEY:
        downsample *= 2
    pixels = slide.overview(downsample)
    height, width = pixels.shape[:2]
    glass = glass_colour(pixels)
    tissue = tissue_mask(pixels, glass)
    shrink = max(1, max(slide.width, slide.height) / PREVIEW)
    size = slide.size_at(shrink)
    preview = (
        resize(pixels, *size[::-1]) if shrink >= downsample else slide.read(0, 0, *size, shrink)
    )
    del pixels
    cover = ndimage.minimum_filter(ndimage.maximum_filter(tissue, 7), 5)
    interior = ndimage.minimum_filter(cover, 5)
    if region is not None:
        cover &= ndimage.maximum_filter(region_mask(region, width, height, downsample), 3)
        if not cover.any():
            raise VstainError(
                f"The region holds no tissue of {slide.path}. Check that it was drawn on this "
                f"slide, in its pixels ({slide.width} x {slide.height})."
            )
    return Survey(downsample, tissue, cover, interior, glass, preview)
