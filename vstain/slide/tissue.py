"""Telling tissue from glass in an overview of a slide, for H&E and IHC alike.

The cut is a fixed distance from the slide's own glass colour. One fitted to the histogram, such as
Otsu's, loses pale tissue as soon as something dark is on the slide.
"""

from functools import reduce

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

from vstain.images import Pixels

Mask = NDArray[np.bool_]
CONTRAST = 10
"""How much darker than glass, in any channel and out of 255, tissue is."""
_BLACK_FILL = 8


def glass_colour(pixels: Pixels) -> tuple[int, int, int]:
    """The colour of the bright, flat, nearly grey or tinted part of an image, or else white."""
    stride = max(1, int((pixels.shape[0] * pixels.shape[1]) ** 0.5 / 256))
    here, beside = (
        part[::stride, ::stride].reshape(-1, 3).astype(np.int16)
        for part in (pixels[:-1, :-1], pixels[1:, 1:])
    )
    darkest, tint = here.min(axis=1), np.ptp(here, axis=1)
    flat = np.abs(here - beside).max(axis=1) <= 4
    glass = flat & (darkest >= 170) & (tint <= 14)
    # A tinted colour is glass if it is even, widespread, and has no brighter grey glass beside it.
    # Pale tissue varies more, and is darker than the glass round it.
    pale = flat & (darkest >= 215) & (tint <= 30)
    if pale.any():
        typical = np.median(here[pale], axis=0)
        even = pale & (np.abs(here - typical).max(axis=1) <= 4)
        brighter = glass & (darkest > typical.min() + 6)
        if np.ptp(typical) > 10 and even.mean() > 0.25 and brighter.mean() <= 0.01:
            glass = even
    # Scanners fill what they skipped with pure white. Any real glass beside that is what counts.
    white = glass & (darkest >= 253)
    if white.sum() > glass.sum() / 10:
        scanned = glass & ~white & (darkest >= 228) & (tint <= 8)
        glass = scanned if scanned.sum() > len(here) / 50 else white
    if glass.sum() <= len(here) / 100:
        return 255, 255, 255
    red, green, blue = (int(value) for value in np.median(here[glass], axis=0))
    return red, green, blue


def tissue_mask(pixels: Pixels, glass: tuple[int, int, int] | None = None) -> Mask:
    """Where an image is neither glass nor a scanner's black fill, pixel by pixel.

    Give it 2 µm/px or coarser, where sensor noise has averaged out. At 4 µm/px it still finds one
    pale nucleus. Dust and ink count as tissue: see `ink_mask`.
    """
    mask, lit = np.zeros((2, *pixels.shape[:2]), bool)
    for channel, level in enumerate(glass or glass_colour(pixels)):
        mask |= pixels[..., channel] < level - CONTRAST
        lit |= pixels[..., channel] > _BLACK_FILL
    return mask & lit


def holds_tissue(pixels: Pixels) -> bool:
    """Whether a full-resolution image shows anything but glass."""
    return bool(tissue_mask(np.asarray(Image.fromarray(pixels).reduce(4))).any())


def tissue_opacity(pixels: Pixels, glass: tuple[int, int, int]) -> Image.Image:
    """A soft mask for full-resolution pixels, from 0 on glass to 255 on tissue."""
    smooth = Image.fromarray(pixels).filter(ImageFilter.BoxBlur(2))
    ramps = (np.array(glass)[:, None] - np.arange(256)) / CONTRAST - 0.5
    channels = smooth.point((ramps.clip(0, 1) * 255).astype(int).ravel().tolist()).split()
    return reduce(ImageChops.lighter, channels)


def ink_mask(pixels: Pixels) -> Mask:
    """Black, green and blue pen: colours that haematoxylin, eosin and DAB do not make."""
    red, green, blue = (pixels[..., channel].astype(np.int16) for channel in range(3))
    brightest = np.maximum(np.maximum(red, green), blue)
    black = (brightest < 80) & (brightest - np.minimum(np.minimum(red, green), blue) < 20)
    return black | ((green > red + 25) & (green > blue - 15)) | (blue > red + 110)
